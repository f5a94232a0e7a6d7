"""Spreads long-lived connections over the workers."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_INTERVAL_SECONDS = 0.25


class BalancingMiddleware:
    """A connection stays with the worker that accepted it, even while other workers are idle.

    So a worker with several requests under way now and then ends a connection after its reply.
    The client connects again, and an idle worker is the first to accept it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._under_way, self._not_before = app, 0, 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_or_hand_over(message: Message) -> None:
            crowded = self._under_way > 1 and message.get("status") == 200
            if crowded and time.monotonic() > self._not_before:
                self._not_before = time.monotonic() + _INTERVAL_SECONDS
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        is_request = scope["type"] == "http"
        self._under_way += is_request
        try:
            await self._app(scope, receive, send_or_hand_over)
        finally:
            self._under_way -= is_request

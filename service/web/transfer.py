"""Wraps ASGI's `receive` and `send` to enforce deadlines, count bytes and add the request id."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Message, Receive, Scope, Send

from service.core.engine import Engine
from service.core.request import LrnRequest
from service.errors import UploadTimeoutError
from service.web.connection import CONNECTION_EXTENSION, Connection

T = TypeVar("T")

TRANSFER_KEY = "lrn.transfer"  # in the scope, while the app runs
_WATCH_SECONDS = 0.25


class ClientGoneError(Exception):
    """The client left, or was cut off. There is nobody to answer."""


class Pace:
    """A transfer's deadlines. A client may not stall for `timeout`, or be too slow on average."""

    def __init__(self, timeout: float, bytes_per_second: int) -> None:
        self.timeout, self.bytes_per_second = timeout, bytes_per_second
        self.moved = 0
        self.waited = 0.0  # only the seconds spent waiting for the client count against it
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, step: Awaitable[T], backlog: Callable[[], int] | None = None) -> T:
        """Await `step` under the deadlines. A change in `backlog` (bytes unsent) is progress."""
        # The client has earned this many seconds, by being faster than the minimum rate.
        credit = self.moved / self.bytes_per_second - self.waited
        start, loop = time.perf_counter(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self.timeout + min(credit, 0)) as deadline:
                if backlog:
                    self._watch(backlog, -1, deadline, loop.time() + self.timeout + credit)
                return await step
        finally:
            self.waited += time.perf_counter() - start
            if self._timer:
                self._timer.cancel()

    def _watch(
        self, backlog: Callable[[], int], before: int, deadline: asyncio.Timeout, latest: float
    ) -> None:
        loop = asyncio.get_running_loop()
        if (now := backlog()) != before and not deadline.expired():
            deadline.reschedule(min(loop.time() + self.timeout, latest))
        self._timer = loop.call_later(_WATCH_SECONDS, self._watch, backlog, now, deadline, latest)


class Transfer:
    """One request's headers, and the progress of its upload and its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, engine: Engine) -> None:
        self._receive, self._send, self.engine, settings = receive, send, engine, engine.settings
        self.header_list: list[tuple[bytes, bytes]] = scope["headers"]
        # A dict is faster than Starlette's Headers. Reversing keeps the first of repeated names.
        self.headers = dict(reversed(self.header_list))
        self.request_id = engine.request_log.request_id(self.headers)
        extension = (scope.get("extensions") or {}).get(CONNECTION_EXTENSION)
        self.connection: Connection | None = extension["connection"] if extension else None
        self.upload = Pace(settings.upload_timeout_seconds, settings.min_bytes_per_second)
        self.download = Pace(settings.download_timeout_seconds, settings.min_bytes_per_second)
        self.upload_started = self.upload_finished = False
        self.request: LrnRequest | None = None  # set by a route that computes
        self.backend: str | None = None  # the back end's name, once the request is closed
        self.status: int | None = None  # once the reply has begun

    def close_request(self) -> None:
        """Close the request, and break the reference cycle that would keep its body in memory."""
        if request := self.request:
            self.backend, self.request = request.backend, None
            request.close()

    async def receive(self) -> Message:
        self.upload_started, connection, pace = True, self.connection, self.upload
        try:
            ready = connection and connection.can_receive  # if so, it needs no deadline
            message = await (self._receive() if ready else pace.wait(self._receive()))
        except TimeoutError:
            raise UploadTimeoutError(
                f"the upload stalled for {pace.timeout:g} s, or averaged under "
                f"{pace.bytes_per_second:d} bytes a second, after {pace.moved} bytes"
            ) from None
        if message["type"] != "http.request":
            raise ClientGoneError
        self.upload_finished = not message.get("more_body", False)
        size = len(message.get("body", b""))
        pace.moved = connection.body_bytes if connection else pace.moved + size
        return message

    async def discard_upload(self) -> None:
        """Read on, so that a client which is still sending gets our answer and not a reset."""
        while not self.upload_finished:
            await self.receive()
            if self.upload.moved > 2 * self.engine.settings.max_body_bytes + (1 << 30):
                raise ClientGoneError

    async def send(self, message: Message) -> None:
        connection = self.connection
        if connection and connection.lost:
            raise ClientGoneError
        if "status" in message:
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id.encode())]
        elif not connection and "body" in message:
            message["body"] = bytes(message["body"])  # other ASGI servers accept no memoryview
        try:
            if connection and connection.can_send:
                await self._send(message)
            else:
                backlog = connection.unsent_bytes if connection else None
                await self.download.wait(self._send(message), backlog)
        except TimeoutError:
            raise ClientGoneError from None
        self.download.moved += len(message.get("body", b""))


def transfer_of(scope: Scope) -> Transfer:
    transfer: Transfer = scope[TRANSFER_KEY]
    return transfer

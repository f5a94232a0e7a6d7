"""A faster kind of route, for the endpoints that compute."""

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send


class DirectRoute(APIRoute):
    """A route whose endpoint takes only the request, and returns a finished response.

    FastAPI still matches and documents it. Its search for parameters and dependencies is skipped,
    since that takes longer than computing a small tensor does.
    """

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.methods and scope["method"] not in self.methods:
            await super().handle(scope, receive, send)  # this answers 405
            return
        response = await self.endpoint(Request(scope, receive, send))
        await response(scope, receive, send)

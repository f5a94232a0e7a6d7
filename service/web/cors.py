"""Cross-origin requests from the pages that LRN_CORS_ORIGINS names."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from service.web.openapi import REPLY_HEADERS


class CorsMiddleware(CORSMiddleware):
    """Passes a rejected preflight on to the app, so that its error takes the usual form."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=("GET", "HEAD", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=(*REPLY_HEADERS, "Retry-After", "Inference-Header-Content-Length"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = scope.get("method") == "OPTIONS" and not self._grants(Headers(scope=scope))
        await (self.app if refused else super().__call__)(scope, receive, send)

    def _grants(self, headers: Headers) -> bool:
        is_preflight = "origin" in headers and "access-control-request-method" in headers
        return is_preflight and self.preflight_response(headers).status_code == 200

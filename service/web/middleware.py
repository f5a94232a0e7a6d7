"""What surrounds every route: the API key, the request id, error replies, metrics and logs."""

import asyncio
import hashlib
import hmac
import logging
import re
import time
import traceback

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.core.engine import Engine
from service.errors import (
    LrnError,
    MethodNotAllowedError,
    NotFoundError,
    OverloadedError,
    UnauthorizedError,
    UploadTimeoutError,
    safe_repr,
)
from service.web.problems import error_response, is_v2_path
from service.web.request_log import Outcome, RequestLog
from service.web.transfer import ClientGoneError, Transfer

_HEALTH_PATHS = "(/v2)?/health/(live|ready)"
_PUBLIC_PATHS = {"docs": r"/|/docs(/[^/]+)?|/openapi\.json", "metrics": "/metrics"}
_CLIENT_GONE = 499  # nginx's convention

_logger = logging.getLogger("lrn")


class ServiceMiddleware:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware would copy every body."""

    def __init__(self, app: ASGIApp, engine: Engine) -> None:
        self._app, self._engine = app, engine
        settings = engine.settings
        key = settings.api_key
        self._key_digest = key and hashlib.sha256(key.get_secret_value().encode()).digest()
        open_paths = [_HEALTH_PATHS, *(_PUBLIC_PATHS[name] for name in settings.public)]
        self._open_paths = re.compile("|".join(open_paths))
        self._log = RequestLog(engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._engine.start()  # here, because an app that is mounted in another gets no lifespan
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, method, headers = time.perf_counter(), scope["method"], Headers(scope=scope)
        if method == "HEAD":  # the server leaves the body out
            scope = {**scope, "method": "GET"}
        request_id = self._log.request_id(headers.get("x-request-id", ""))
        head: Message = {}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                head.update(message)
            await send(message)

        transfer = Transfer(scope, receive, send_with_id, self._engine.settings)
        refusal = None
        try:
            try:
                self._check_key(scope, headers)
                await self._app(scope, transfer.receive, transfer.send)
            except ClientGoneError:
                raise
            except Exception as error:
                refusal, more_headers = _as_refusal(error, scope, request_id)
                # The frames hold the request's buffers, which must not outlive its reservation.
                traceback.clear_frames(error.__traceback__)
                if head:
                    raise ClientGoneError from None
            if refusal:
                await _refuse(transfer, scope, headers, refusal, more_headers)
        except (ClientGoneError, UploadTimeoutError, asyncio.CancelledError) as reason:
            traceback.clear_frames(reason.__traceback__)
            if transfer.connection:
                transfer.connection.hang_up()
            if refusal is None:
                head["status"] = _CLIENT_GONE
            if isinstance(reason, asyncio.CancelledError) and not self._engine.draining:
                raise
        finally:
            outcome = Outcome(
                request_id=request_id,
                method=method,
                route=_route_template(scope),
                status=head.get("status", _CLIENT_GONE),
                code=refusal.code if refusal else None,
                backend=dict(head.get("headers", ())).get(b"lrn-backend", b"").decode() or None,
                received_bytes=transfer.upload.moved,
                sent_bytes=0 if method == "HEAD" else transfer.download.moved,
                seconds=round(time.perf_counter() - start, 6),
            )
            self._log.record(outcome)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        if not self._key_digest or self._open_paths.fullmatch(_own_path(scope)):
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Comparing digests keeps the time from telling the key's length either.
        digest = hashlib.sha256(key.strip().encode()).digest()
        if not hmac.compare_digest(digest, self._key_digest) or scheme.lower() != "bearer":
            raise UnauthorizedError("Authorization: expected 'Bearer' and this server's API key")


def _own_path(scope: Scope) -> str:
    """The path within this app, which may be mounted under a prefix."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _route_template(scope: Scope) -> str:
    """A host app's router leaves its mount in the scope, which is none of our routes."""
    route = scope.get("route")
    return route.path if isinstance(route, Route) else "other"


def _as_refusal(error: Exception, scope: Scope, request_id: str) -> tuple[LrnError, dict[str, str]]:
    """The error to send, with no traceback, and any headers that go with it."""
    if isinstance(error, LrnError):
        return type(error)(error.detail), {}
    if isinstance(error, HTTPException) and error.status_code == 405:
        allowed = (error.headers or {})["Allow"].replace("HEAD", "").strip(", ")
        detail = f"method: expected {allowed}, found {scope['method']}"
        return MethodNotAllowedError(detail), {"allow": allowed.replace("GET", "GET, HEAD")}
    if isinstance(error, HTTPException):
        return NotFoundError(f"no route {safe_repr(scope['path'])}; /docs lists them"), {}
    if isinstance(error, MemoryError):
        return OverloadedError("the system has no memory for this request now"), {}
    _logger.error("request failed", exc_info=error, extra={"fields": {"request_id": request_id}})
    return LrnError(f"an internal error; the server's log has it under {request_id}"), {}


async def _refuse(
    transfer: Transfer, scope: Scope, headers: Headers, error: LrnError, more: dict[str, str]
) -> None:
    has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
    unread = has_body and not transfer.upload_finished
    awaits_permission = "expect" in headers and not transfer.upload_started
    still_sending = unread and not (awaits_permission or isinstance(error, UploadTimeoutError))
    if unread and not still_sending:
        more["connection"] = "close"
    response = error_response(error, is_v2_path(_own_path(scope)), more)
    status, body = response.status_code, {"type": "http.response.body", "body": response.body}
    await transfer.send(
        {"type": "http.response.start", "status": status, "headers": response.raw_headers}
    )
    await transfer.send(body | {"more_body": still_sending})
    if still_sending:
        await transfer.discard_upload()
        await transfer.send(body | {"body": b""})

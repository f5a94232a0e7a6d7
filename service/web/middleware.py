"""Wraps every route: checks the API key or origin, turns errors into replies, and logs requests."""

import asyncio
import hashlib
import hmac
import logging
import re
import time
import traceback

from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from service.core.engine import Engine
from service.core.metrics import Outcome
from service.errors import (
    BackendUnavailableError,
    LrnError,
    MethodNotAllowedError,
    NotFoundError,
    OverloadedError,
    UnauthorizedError,
    UploadTimeoutError,
    safe_repr,
)
from service.web.origins import check_origin
from service.web.problems import error_response, is_v2_path
from service.web.transfer import TRANSFER_KEY, ClientGoneError, Transfer

_HEALTH_PATHS = "(/v2)?/health/(live|ready)"
_PUBLIC_PATHS = {"docs": r"/|/docs(/[^/]+)?|/openapi\.json", "metrics": "/metrics"}
_CLIENT_GONE = 499  # nginx's convention

_logger = logging.getLogger("lrn")


class ServiceMiddleware:
    """Written as plain ASGI, because Starlette's BaseHTTPMiddleware would copy every body."""

    def __init__(self, app: ASGIApp, engine: Engine) -> None:
        self._app, self._engine = app, engine
        settings = engine.settings
        key = settings.api_key
        self._key_digest = key and hashlib.sha256(key.get_secret_value().encode()).digest()
        open_paths = [_HEALTH_PATHS, *(_PUBLIC_PATHS[name] for name in settings.public)]
        self._open_paths = re.compile("|".join(open_paths))
        # With an API key, origins go unchecked: a web page that knows the key may call anyway.
        self._any_origin = key is not None or "*" in settings.cors_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        self._engine.start()  # an app that is mounted in another gets no lifespan
        start, method = time.perf_counter(), scope["method"]
        if method == "HEAD":  # the server leaves the body out
            scope = {**scope, "method": "GET"}
        transfer = Transfer(scope, receive, send, self._engine)
        refusal, connection = None, transfer.connection
        try:
            try:
                await self._run_app(scope, transfer)
            except ClientGoneError:
                raise
            except Exception as error:
                refusal, more_headers = _as_refusal(error, scope, transfer.request_id)
                # The frames hold the request's buffers, which must not outlive its reservation.
                traceback.clear_frames(error.__traceback__)
                if transfer.status:
                    raise ClientGoneError from None
            if refusal:
                await _refuse(transfer, scope, refusal, more_headers)
        except (ClientGoneError, UploadTimeoutError, asyncio.CancelledError) as reason:
            traceback.clear_frames(reason.__traceback__)
            if connection:
                connection.hang_up()
            if refusal is None:
                transfer.status = _CLIENT_GONE
            if isinstance(reason, asyncio.CancelledError) and not self._engine.draining:
                raise
        finally:
            # If the connection refused this request before our reply began, it has logged it too.
            if not (connection and connection.refused and transfer.status in (None, _CLIENT_GONE)):
                self._engine.request_log.record(_outcome(transfer, scope, method, refusal, start))

    async def _run_app(self, scope: Scope, transfer: Transfer) -> None:
        if self._key_digest and not self._open_paths.fullmatch(_own_path(scope)):
            _check_key(transfer.headers.get(b"authorization", b""), self._key_digest)
        if scope["method"] == "POST" and not self._any_origin:
            check_origin(scope, transfer.headers, self._engine.settings.cors_origins)
        scope[TRANSFER_KEY] = transfer
        try:
            await self._app(scope, transfer.receive, transfer.send)
        except BackendUnavailableError as error:
            if transfer.request:  # the error is fatal only if it comes from a computation
                self._engine.fail(error)
            raise
        finally:
            del scope[TRANSFER_KEY]  # or an idle connection's scope would keep the buffers alive
            transfer.close_request()


def _check_key(authorization: bytes, expected_digest: bytes) -> None:
    scheme, _, key = authorization.decode("latin-1").partition(" ")
    # Compare digests, so that the time taken does not even reveal the key's length.
    digest = hashlib.sha256(key.strip().encode()).digest()
    if not hmac.compare_digest(digest, expected_digest) or scheme.lower() != "bearer":
        raise UnauthorizedError("Authorization: expected 'Bearer' and this server's API key")


def _outcome(
    transfer: Transfer, scope: Scope, method: str, refusal: LrnError | None, start: float
) -> Outcome:
    route = scope.get("route")  # under a host app, this may be its Mount
    return Outcome(
        transfer.request_id,
        method,
        route.path if isinstance(route, Route) else "other",
        transfer.status or _CLIENT_GONE,
        refusal.code if refusal else None,
        transfer.backend,
        transfer.upload.moved,
        0 if method == "HEAD" else transfer.download.moved,
        time.perf_counter() - start,
    )


def _own_path(scope: Scope) -> str:
    """The path within this app, which may be mounted under a prefix."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _as_refusal(error: Exception, scope: Scope, request_id: str) -> tuple[LrnError, dict[str, str]]:
    """Return the error to send and its headers. It is a new object, so it holds no traceback."""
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


async def _refuse(transfer: Transfer, scope: Scope, error: LrnError, more: dict[str, str]) -> None:
    """Send the error. Then discard the rest of any upload, so that the client gets no TCP reset."""
    headers = transfer.headers
    has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
    unread = has_body and not transfer.upload_finished
    awaits_permission = b"expect" in headers and not transfer.upload_started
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

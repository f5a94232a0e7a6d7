"""What surrounds every route: the API key, errors as replies, metrics and the access log."""

import asyncio
import hashlib
import hmac
import logging
import time
import traceback

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from service.errors import LrnError, OverloadedError, UnauthorizedError, UploadTimeoutError
from service.server.engine import Engine
from service.server.exchange import END, Exchange, Reply
from service.server.metrics import Metrics
from service.server.problems import problem
from service.server.transfer import ClientGoneError
from service.wire import JSON, PROBLEM

EXCHANGE = "lrn.exchange"
ALLOWED_METHODS = "lrn.allowed"
OPEN_PATHS = ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
_CLIENT_GONE = 499  # nginx's convention

_logger = logging.getLogger("lrn")


class Gate:
    def __init__(self, app: ASGIApp, engine: Engine, metrics: Metrics) -> None:
        self.app, self.engine, self.metrics = app, engine, metrics
        key = engine.settings.api_key
        self._key_digest = key and hashlib.sha256(key.get_secret_value().encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start = time.perf_counter()
        scope[EXCHANGE] = exchange = Exchange(self.engine, scope, receive, send)
        error = None
        try:
            if error := await self._serve(exchange, receive):
                await _refuse(exchange, error)
        except (ClientGoneError, UploadTimeoutError, asyncio.CancelledError) as reason:
            exchange.hang_up()
            if error is None:
                exchange.status = _CLIENT_GONE
            if isinstance(reason, asyncio.CancelledError) and not self.engine.draining:
                raise
        finally:
            del scope[EXCHANGE]
            self._record(exchange, error, time.perf_counter() - start)

    async def _serve(self, exchange: Exchange, receive: Receive) -> LrnError | None:
        try:
            self._check_key(exchange)
            await self.app(exchange.scope, receive, exchange.send)
        except Exception as error:
            refusal = _as_refusal(error, exchange)
            # The frames hold the request's buffers, which must not outlive its reservation.
            traceback.clear_frames(error.__traceback__)
        else:
            return None
        finally:
            exchange.reservation.release()
        if refusal is None or exchange.status is not None:
            raise ClientGoneError
        return refusal

    def _check_key(self, exchange: Exchange) -> None:
        if not self._key_digest or exchange.scope["path"] in OPEN_PATHS:
            return
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        # Digests, so that the time does not tell the key's length either.
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._key_digest)
        if not matches or scheme.lower() != b"bearer":
            raise UnauthorizedError("Authorization: expected 'Bearer' and this server's API key")

    def _record(self, exchange: Exchange, error: LrnError | None, seconds: float) -> None:
        route = getattr(exchange.scope.get("route"), "path", "other")
        status, code = exchange.status or _CLIENT_GONE, error.code if error else None
        self.metrics.record(exchange, route, status, code)
        if self.engine.settings.access_log:
            fields = {
                "request_id": exchange.request_id.decode(),
                "method": exchange.scope["method"],
                "route": route,
                "status": status,
                "code": code,
                "backend": exchange.backend,
                "received_bytes": exchange.upload.pace.moved,
                "sent_bytes": exchange.sent_bytes,
                "seconds": round(seconds, 6),
            }
            _logger.info("request", extra={"fields": fields})


def _as_refusal(error: Exception, exchange: Exchange) -> LrnError | None:
    """A copy with no traceback, or None if nobody is left to tell."""
    if isinstance(error, ClientGoneError):
        return None
    if isinstance(error, LrnError):
        return type(error)(error.detail)
    if isinstance(error, MemoryError):
        return OverloadedError("the system has no memory for this request now")
    request_id = exchange.request_id.decode()
    _logger.error("request failed", exc_info=error, extra={"fields": {"request_id": request_id}})
    return LrnError(f"an internal error; the server's log has it under {request_id}")


async def _refuse(exchange: Exchange, error: LrnError) -> None:
    status, upload = error.status, exchange.upload
    if (exchange.scope["path"] + "/").startswith("/v2/"):
        media_type, body = JSON, orjson.dumps({"error": error.detail})
        status = 400 if status == 422 else status
    else:
        media_type, body = PROBLEM, orjson.dumps(problem(error))
    headers = {
        401: [(b"www-authenticate", b"Bearer")],
        405: [(b"allow", exchange.scope.get(ALLOWED_METHODS, "").encode())],
        503: [(b"retry-after", b"1")],
    }.get(status, [])
    awaits_permission = b"expect" in exchange.headers and not upload.started
    will_send_more = not (upload.finished or awaits_permission or status == 408)
    if not (upload.finished or will_send_more):
        headers.append((b"connection", b"close"))
    await exchange.reply(Reply(media_type, [body], len(body), headers), status, not will_send_more)
    if will_send_more:
        await upload.discard()
        await exchange.send(END)

"""Request ids, and the metrics and access log of finished requests."""

import itertools
import logging
import re
import secrets
from typing import NamedTuple

from service.core.engine import Engine

_SAFE_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

_logger = logging.getLogger("lrn")


class Outcome(NamedTuple):
    """How a request ended. These are the access log's fields."""

    request_id: str
    method: str | None
    route: str  # a route's template or "other", never the caller's own text
    status: int
    code: str | None = None  # the error's, if the request was refused
    backend: str | None = None
    received_bytes: int = 0
    sent_bytes: int = 0
    seconds: float = 0.0


class RequestLog:
    """Used by the middleware, and by connections for what they refuse before the app runs."""

    def __init__(self, engine: Engine) -> None:
        self._metrics, self._access_log = engine.metrics, engine.settings.access_log
        self._id_prefix, self._numbers = secrets.token_hex(6), itertools.count(1)

    def request_id(self, given: str = "") -> str:
        """The caller's id if it is safe to repeat in headers and logs, or else a new one."""
        if given and _SAFE_REQUEST_ID.fullmatch(given):
            return given
        return f"{self._id_prefix}-{next(self._numbers):x}"

    def record(self, outcome: Outcome) -> None:
        _, _, route, status, code, _, received_bytes, sent_bytes, seconds = outcome
        self._metrics.count_request(route, status, code, received_bytes, sent_bytes, seconds)
        if self._access_log:
            fields = outcome._replace(seconds=round(seconds, 6))._asdict()
            _logger.info("request", extra={"fields": fields})

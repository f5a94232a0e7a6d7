"""Request ids, and the metrics and access log of finished requests."""

import itertools
import logging
import re
import secrets

from service.core.engine import Engine
from service.core.metrics import Outcome

_SAFE_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

_logger = logging.getLogger("lrn")


class RequestLog:
    """Used by the middleware, and by connections for what they refuse before the app runs."""

    def __init__(self, engine: Engine) -> None:
        self._metrics, self._access_log = engine.metrics, engine.settings.access_log
        self._id_prefix, self._numbers = secrets.token_hex(6), itertools.count(1)

    def request_id(self, given: str) -> str:
        """The caller's id if it is safe to repeat in headers and logs, or else a new one."""
        if given and _SAFE_REQUEST_ID.fullmatch(given):
            return given
        return f"{self._id_prefix}-{next(self._numbers):x}"

    def record(self, outcome: Outcome) -> None:
        self._metrics.count_request(outcome)
        if self._access_log:
            fields = outcome._replace(seconds=round(outcome.seconds, 6))._asdict()
            _logger.info("request", extra={"fields": fields})

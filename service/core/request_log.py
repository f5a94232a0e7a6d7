"""Request ids, and the metrics and access log of finished requests."""

import itertools
import logging
import re
import secrets
from collections.abc import Mapping

from service.core.metrics import Metrics, Outcome

_SAFE_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")

_logger = logging.getLogger("lrn")


class RequestLog:
    def __init__(self, metrics: Metrics, access_log: bool) -> None:
        self._metrics, self._access_log = metrics, access_log
        self._numbers = itertools.count(1)
        self._id_prefix = secrets.token_hex(6)

    def request_id(self, headers: Mapping[bytes, bytes]) -> str:
        """The caller's id if it is safe to repeat in headers and logs, or else a new one."""
        if (given := headers.get(b"x-request-id")) and _SAFE_REQUEST_ID.fullmatch(given):
            return given.decode()
        return f"{self._id_prefix}-{next(self._numbers):x}"

    def record(self, outcome: Outcome) -> None:
        self._metrics.count_request(outcome)
        if self._access_log:
            fields = outcome._replace(seconds=round(outcome.seconds, 6))._asdict()
            _logger.info("request", extra={"fields": fields})

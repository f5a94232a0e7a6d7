"""Turns failed exchanges into this package's errors, and decides when to try again."""

import random
import ssl
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from ..errors import SERVER_ERRORS, ConnectionFailedError, LrnError, OverloadedError
from ..wire import PROBLEM
from .endpoint import Endpoint

_BY_CODE = {error.code: error for error in SERVER_ERRORS}
_BY_STATUS: dict[int, type[LrnError]] = {error.status: error for error in reversed(SERVER_ERRORS)}
# Only a proxy sends these statuses, when it limits the rate or has lost the server behind it.
_BY_STATUS |= {429: OverloadedError, 502: ConnectionFailedError, 504: ConnectionFailedError}
_LONGEST_BACKOFF = 5.0
_LONGEST_RETRY_AFTER = 120.0


def error_in(response: httpx.Response, endpoint: Endpoint[Any]) -> LrnError:
    """The exception for an error reply, which may come from the service or from a proxy."""
    fallback = _BY_STATUS.get(response.status_code, LrnError)
    try:
        problem = response.json()
        if response.url.path.endswith("register"):  # the routes under /v2 have their own form
            return fallback(str(problem["error"]))
        return _BY_CODE.get(problem["code"], fallback)(str(problem["detail"]))
    except (ValueError, KeyError, TypeError):
        status = f"{response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
        return fallback(f"{response.url.path} answered {status.strip()}{endpoint.proxy_note}")


def error_for(cause: httpx.RequestError, endpoint: Endpoint[Any]) -> LrnError:
    """The exception for an exchange that httpx could not complete."""
    kind = ConnectionFailedError if isinstance(cause, httpx.TransportError) else LrnError
    reason = str(cause) or type(cause).__name__
    return kind(f"no reply from {endpoint.address}{endpoint.proxy_note}: {reason}")


def proves_work_stopped(response: httpx.Response) -> bool:
    """Whether the server is done with the request. A proxy's 5xx says nothing about that."""
    return response.status_code < 500 or response.headers.get("content-type") == PROBLEM


def is_timeout(error: BaseException, response: httpx.Response | None) -> bool:
    gateway_gave_up = response is not None and response.status_code == 504
    return gateway_gave_up or isinstance(error.__cause__, httpx.TimeoutException)


def pause_before_retry(
    retried: int, error: LrnError, response: httpx.Response | None
) -> float | None:
    """Seconds to wait before the next attempt, or None if another would be of no use."""
    transient = isinstance(error, ConnectionFailedError) or error.status == 503
    asked = _retry_after(response) if response is not None else 0.0
    if not transient or _is_final(error.__cause__) or asked > _LONGEST_RETRY_AFTER:
        return None
    backoff: float = min(0.1 * 2 ** min(retried, 10), _LONGEST_BACKOFF)
    return asked + backoff * random.uniform(0.5, 1.5)


def _retry_after(response: httpx.Response) -> float:
    text = response.headers.get("retry-after", "0")
    try:
        if text.isdigit():
            return float(text)
        date = parsedate_to_datetime(text)
        # HTTP's dates are in GMT, even those in the one form that does not say so.
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0


def _is_final(cause: BaseException | None) -> bool:
    """Whether another attempt is sure to fail in the same way."""
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError | httpx.LocalProtocolError):
            return True
        cause = cause.__cause__ or cause.__context__
    return False

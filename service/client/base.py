"""What the two clients share: their settings, their errors and when they try again."""

import os
import random
import ssl
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Generic, TypeVar

import httpcore
import httpx
import orjson

from service.client.calls import Call
from service.client.shared import SharedArrays
from service.errors import SERVER_ERRORS, ConnectionFailedError, LrnError, safe_repr
from service.version import __version__

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

UNREGISTER_SECONDS = 5.0

_BY_CODE = {error.code: error for error in SERVER_ERRORS}
_BY_STATUS: dict[int, type[LrnError]] = {error.status: error for error in reversed(SERVER_ERRORS)}
# What a proxy answers when the replica behind it has gone.
_BY_STATUS |= {502: ConnectionFailedError, 504: ConnectionFailedError}
_LONGEST_BACKOFF = 5.0
_LONGEST_RETRY_AFTER = 120.0
_READ_BYTES = 1 << 18
# httpx passes these on only to a transport that it makes itself.
_TRANSPORT_OPTIONS = {"verify", "cert", "trust_env", "limits"}


class BaseClient(Generic[Http]):
    _http_class: type[Http]
    _transport_class: type[httpx.HTTPTransport | httpx.AsyncHTTPTransport]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        uds: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        timeout: float | httpx.Timeout = 120.0,
        retries: int = 5,
        concurrency: int = 4,
        **httpx_options: Any,
    ) -> None:
        """Connect lazily to the service at `url`, or on the Unix socket `uds`.

        `timeout` bounds each wait for the server, not a whole call, so it suits any tensor size.
        A 503 or a failed connection is tried again up to `retries` times. A batch that is split
        has `concurrency` parts in flight. Other keywords, such as `verify`, go to httpx.
        """
        if retries < 0 or concurrency < 1:
            raise ValueError("expected retries of at least 0 and concurrency of at least 1")
        headers = httpx.Headers(
            {"User-Agent": f"lrn-service/{__version__}", "Accept-Encoding": "identity"}
        )
        headers.update(httpx_options.pop("headers", None))
        if api_key is not None:
            if not (api_key.isascii() and api_key.strip().isprintable()):
                raise ValueError("api_key: expected printable ASCII")
            headers["Authorization"] = f"Bearer {api_key.strip()}".strip()
        if not isinstance(timeout, httpx.Timeout):
            timeout = httpx.Timeout(timeout, connect=min(timeout, 5.0))
        if uds is not None:
            own = {name: httpx_options[name] for name in _TRANSPORT_OPTIONS & set(httpx_options)}
            httpx_options["transport"] = self._transport_class(uds=os.fspath(uds), **own)
        self._http: Http = self._http_class(
            base_url=_checked_url(url), headers=headers, timeout=timeout, **httpx_options
        )
        self._retries, self._concurrency = retries, concurrency
        self._uds, self._shared = uds, SharedArrays()
        self._cleaners: list[Any] = []  # threads or tasks that unregister the arrays that die
        self._limits: Mapping[str, int] | None = None
        self.last_backend: str | None = None
        """The back end that computed the latest reply."""

    def _begin(self, call: Call, response: httpx.Response) -> None:
        call.begin(response)
        _enlarge_reads(response)
        self.last_backend = response.headers.get("lrn-backend", self.last_backend)

    def _pause(self, attempt: int, cause: Exception, response: httpx.Response | None) -> float:
        """Seconds to wait before the next attempt. Raises the error if there is to be none."""
        error = cause if isinstance(cause, LrnError) else self._connection_error(cause)
        transient = isinstance(error, ConnectionFailedError) or error.status == 503
        asked = _retry_after(response) if response is not None else 0.0
        if (
            not transient
            or _is_final(cause)
            or attempt >= self._retries
            or asked > _LONGEST_RETRY_AFTER
        ):
            raise error from (None if error is cause else cause)
        return asked + min(0.1 * 2 ** min(attempt, 10), _LONGEST_BACKOFF) * random.uniform(0.5, 1.5)

    def _connection_error(self, cause: Exception) -> LrnError:
        address = self._uds or self._http.base_url.copy_with(userinfo=b"")
        return ConnectionFailedError(
            f"no reply from {address}: {str(cause) or type(cause).__name__}"
        )


def _enlarge_reads(response: httpx.Response) -> None:
    """httpx has no setting for its 64 KiB reads, whose overhead is a tenth of a large call."""
    stream = response.extensions.get("network_stream")
    if isinstance(stream, httpcore.NetworkStream | httpcore.AsyncNetworkStream):
        read: Any = type(stream).read
        vars(stream)["read"] = lambda max_bytes, timeout=None: read(stream, _READ_BYTES, timeout)


def _checked_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    except httpx.InvalidURL:
        pass
    raise ValueError(f"url: expected http://host:port or https://host:port, found {safe_repr(url)}")


def validation_call(descriptor: Mapping[str, Any]) -> Call:
    return Call("POST", "lrn/validate", orjson.dumps(descriptor, option=orjson.OPT_SERIALIZE_NUMPY))


def error_in(response: httpx.Response) -> LrnError:
    """The exception that a reply stands for, be it the service's or a proxy's."""
    fallback = _BY_STATUS.get(response.status_code, LrnError)
    try:
        problem = response.json()
        if response.url.path.endswith("register"):  # the routes under /v2 have their own form
            return fallback(str(problem["error"]))
        return _BY_CODE.get(problem["code"], fallback)(str(problem["detail"]))
    except (ValueError, KeyError, TypeError):
        return fallback(
            f"{response.url.path} answered {response.status_code} {response.reason_phrase}"
        )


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

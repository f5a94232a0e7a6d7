"""Where the server is and how to reach it: the URL, the key, TLS and proxies."""

import ipaddress
import os
import socket
import urllib.request
from typing import Any, Generic, TypeVar

import httpx

from ..errors import InvalidSettingError, safe_repr
from ..version import __version__
from . import internals

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

_CONNECT_SECONDS = 5.0
_CONNECTIONS = 32
_BAD_PROXY = (ValueError, ImportError, httpx.InvalidURL)


class Endpoint(Generic[Http]):
    """Checks a client's settings, and makes httpx clients with them."""

    def __init__(
        self,
        http_class: type[Http],
        url: str,
        uds: str | os.PathLike[str] | None,
        api_key: str | None,
        timeout: float | httpx.Timeout | None,
        **options: Any,
    ) -> None:
        self._http_class: type[Http] = http_class
        if "base_url" in options:
            raise InvalidSettingError("base_url: give the server as `url`")
        self._url, self._uds = _checked_url(url), uds
        if not isinstance(timeout, httpx.Timeout):
            timeout = httpx.Timeout(
                timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
            )
        self.timeout = timeout
        limits = options.get("limits")
        self.max_connections = _CONNECTIONS if limits is None else limits.max_connections
        self.transport_is_given = bool(options.get("transport") or options.get("mounts"))
        self.cookies: httpx.Cookies | None = None  # with those that replies have set

        trust_env = options.get("trust_env", True)
        # Loading certificates takes milliseconds, so all connections share one context.
        tls = httpx.create_ssl_context(
            options.get("verify", True), options.pop("cert", None), trust_env
        )
        # With the context made, all that httpx still reads from the environment is the proxies.
        self._reads_proxies = (
            trust_env
            and not (uds or options.get("transport") or options.get("proxy"))
            and not _is_this_machine(self._url.host)
        )
        self._options: dict[str, Any] = options | {
            "base_url": self._url,
            "headers": _headers(api_key, options.get("headers")),
            "timeout": timeout,
            "verify": tls,
            "trust_env": self._reads_proxies,
        }
        # httpx would join the path to the base in each call, which is a tenth of a small one.
        base = self.connect().base_url
        self.urls = {path: _joined(base, path) for path in ("lrn", "lrn/grad")}

    def connect(self) -> Http:
        """A new httpx client. It opens its socket at its first request."""
        options = self._options
        if self._uds is not None:
            sync = self._http_class is httpx.Client
            transport_class = httpx.HTTPTransport if sync else httpx.AsyncHTTPTransport
            own = {name: options[name] for name in ("verify", "limits") if name in options}
            options = options | {"transport": transport_class(uds=os.fspath(self._uds), **own)}
        try:
            http = self._http_class(**options)
        except _BAD_PROXY as error:
            options = options.copy()
            options["trust_env"] = False
            self._http_class(**options)  # raises if an option is at fault, and not a variable
            raise InvalidSettingError(
                f"{_unusable_variable()}: httpx cannot use this variable: {error}"
            ) from None
        if self._http_class is httpx.Client and not self.transport_is_given:
            internals.make_interruptible(http)
        return http

    def remember_cookies(self, http: Http, response: httpx.Response) -> None:
        """Keep a copy for other connections. A shared jar has a lock that Ctrl-C can leave held."""
        if any("set-cookie" in each.headers for each in (*response.history, response)):
            self.cookies = httpx.Cookies(http.cookies)

    @property
    def address(self) -> str:
        """The server, for a message."""
        return str(self._uds or self._url.copy_with(userinfo=b""))

    @property
    def route(self) -> str:
        """Words that name the proxy in a message, or none if there is no proxy."""
        proxy = self._options.get("proxy")
        if self._reads_proxies:
            named = urllib.request.getproxies()
            if not urllib.request.proxy_bypass(self._url.netloc.decode()):
                proxy = named.get(self._url.scheme, named.get("all"))
        if not proxy:
            return ""
        # A password stands before the last @, and must stay out of messages.
        host = str(getattr(proxy, "url", proxy)).rpartition("@")[2]
        return f" through the proxy {host}"


def _checked_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    except httpx.InvalidURL:
        pass
    raise InvalidSettingError(
        f"url: expected http://host:port or https://host:port, found {safe_repr(url)}"
    )


def _joined(base: httpx.URL, path: str) -> httpx.URL:
    return base.copy_with(raw_path=base.raw_path + path.encode())


def _headers(api_key: str | None, given: Any) -> httpx.Headers:
    headers = httpx.Headers(
        {"User-Agent": f"lrn-service/{__version__}", "Accept-Encoding": "identity"}
    )
    headers.update(given)
    if api_key is not None:
        if not (api_key.isascii() and api_key.strip().isprintable()):
            raise InvalidSettingError("api_key: expected printable ASCII")
        headers["Authorization"] = f"Bearer {api_key.strip()}".strip()
    return headers


def _is_this_machine(host: str) -> bool:
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        return True
    try:  # the system reads spellings such as 127.1, and this flag keeps it from asking DNS
        found = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
        address = ipaddress.ip_address(found[0][4][0])
    except (OSError, ValueError):
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _unusable_variable() -> str:
    """The name of the proxy variable that httpx has refused."""
    named, culprit = urllib.request.getproxies(), "no"
    for scheme in named.keys() & {"http", "https", "all"}:
        url = named[scheme]
        try:
            httpx.HTTPTransport(proxy=url if "://" in url else f"http://{url}", verify=False)
        except _BAD_PROXY:
            culprit = scheme
    name = f"{culprit}_proxy"
    return name if name in os.environ else name.upper()

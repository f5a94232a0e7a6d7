"""Where the server is and how to reach it: the URL, the key, TLS and proxies."""

import ipaddress
import os
import re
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
        parsed = _checked_url(url)
        # httpx logs each request's URL, so a password is taken out of it and given separately.
        self._url, self._uds = parsed.copy_with(userinfo=b""), uds
        if parsed.userinfo and not options.get("auth"):
            options["auth"] = (parsed.username, parsed.password)
        if api_key is not None and isinstance(options.get("auth"), tuple | httpx.BasicAuth):
            raise InvalidSettingError(
                "api_key: it cannot be sent together with a user name and password, "
                "because both need the Authorization header"
            )
        if not isinstance(timeout, httpx.Timeout):
            timeout = httpx.Timeout(
                timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
            )
        self.timeout = timeout
        limits = options.get("limits")
        self.max_connections = _CONNECTIONS if limits is None else limits.max_connections
        self.transport_is_given = bool(options.get("transport") or options.get("mounts"))
        self.cookies: httpx.Cookies | None = None  # None until a reply sets a cookie

        trust_env = options.get("trust_env", True)
        # Loading certificates is slow, so all connections share one context.
        tls = httpx.create_ssl_context(
            options.get("verify", True), options.pop("cert", None), trust_env
        )
        # Since we pass httpx a ready TLS context, its `trust_env` affects only the proxy variables.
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
        # Join these URLs once. httpx would do it in each call, which slows a small one.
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
            # Try without the proxy. If that raises too, some other option is at fault.
            without_proxy: dict[str, Any] = options | {"trust_env": False, "proxy": None}
            self._http_class(**without_proxy)
            name = "proxy" if options.get("proxy") else _unusable_variable()
            # httpx's message about a bad URL can quote part of its password.
            reason = error if isinstance(error, ImportError) else "it has a bad URL or scheme"
            raise InvalidSettingError(f"{name}: httpx cannot use this setting: {reason}") from None
        if self._http_class is httpx.Client and not self.transport_is_given:
            internals.make_interruptible(http)
        return http

    def remember_cookies(self, http: Http, response: httpx.Response) -> None:
        """Copy new cookies for the other connections. Ctrl-C could leave a shared jar locked."""
        if any("set-cookie" in each.headers for each in (*response.history, response)):
            self.cookies = httpx.Cookies(http.cookies)

    @property
    def address(self) -> str:
        """The server's address as an error message shows it."""
        return str(self._uds) if self._uds else _without_password(self._url)

    @property
    def proxy_note(self) -> str:
        """The phrase " through the proxy URL" for an error message, or "" if there is no proxy."""
        proxy = self._options.get("proxy")
        if self._reads_proxies:
            named = urllib.request.getproxies()
            if not urllib.request.proxy_bypass(self._url.netloc.decode()):
                proxy = named.get(self._url.scheme, named.get("all"))
        if not proxy:
            return ""
        return f" through the proxy {_without_password(getattr(proxy, 'url', proxy))}"


def _without_password(url: object) -> str:
    """Drop everything from the scheme to the last @. In a mistyped URL, any of it may be secret."""
    return re.sub(r"(?s)^(\w+://)?.*@", r"\1", str(url))


def _checked_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    except httpx.InvalidURL:
        pass
    found = safe_repr(_without_password(url))
    if "@" in str(url):
        found += " (its user name and password are not shown; percent-encode any / ? or # in them)"
    raise InvalidSettingError(f"url: expected http://host:port or https://host:port, found {found}")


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
    try:  # the system understands spellings such as 127.1, and the flag keeps it from asking DNS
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

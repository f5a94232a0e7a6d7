"""Which web pages may use the server. Any page can make a browser send a POST to any address."""

import ipaddress
from collections.abc import Collection, Mapping

from starlette.types import Scope

from service.errors import ForbiddenError, safe_repr

Headers = Mapping[bytes, bytes]


def check_origin(scope: Scope, headers: Headers, allowed: Collection[str]) -> None:
    """Raise ForbiddenError if the request's Origin is neither in `allowed` nor this server."""
    origin = headers.get(b"origin", b"").decode("latin-1")
    if not origin or origin in allowed or headers.get(b"sec-fetch-site") == b"same-origin":
        return
    host = headers.get(b"host", b"").decode("latin-1")
    is_own = host and origin.partition("://")[2] == host
    if not is_own or (_is_local(scope) and _could_be_rebound(host)):
        raise ForbiddenError(
            "Origin: expected this server's own, or one that --cors-origins names; "
            f"found {safe_repr(origin)}"
        )


def check_host(scope: Scope, headers: Headers) -> None:
    """Raise ForbiddenError if Host is a DNS name. A page's GET may have no Origin to check."""
    host = headers.get(b"host", b"").decode("latin-1")
    if host and _own_address(scope) and _could_be_rebound(host):
        raise ForbiddenError(
            "Host: with no API key, shared memory is only at localhost or an IP address; "
            f"found {safe_repr(host)}"
        )


def _could_be_rebound(host: str) -> bool:
    """Whether this is a DNS name, whose owner could point it at us later (DNS rebinding)."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower() != "localhost" and _ip_address(name) is None


def _is_local(scope: Scope) -> bool:
    """Whether the request came over loopback or a Unix socket."""
    if not (name := _own_address(scope)):
        return True
    address = _ip_address(name.removeprefix("::ffff:"))  # IPv4, through an IPv6 socket
    return address is not None and address.is_loopback


def _own_address(scope: Scope) -> str | None:
    """The address that the request came to, or None for a Unix socket, which has no port."""
    address, port = scope.get("server") or (None, None)
    return None if port is None else address


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

"""Finds the local user at the other end of a connection. It needs Linux, as shared memory does."""

import ipaddress
import os
import socket
import struct
from functools import cache
from pathlib import Path
from typing import Any

from starlette.types import Scope

from service.errors import ForbiddenError
from service.web.connection import CONNECTION_EXTENSION, Connection

Address = tuple[Any, ...]  # a host and a port, and for IPv6 perhaps more

_FORWARDING_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")

# These are from sock_diag(7) and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN = 4, 20, 1, 10
_ANY_STATE, _ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8
# nlmsghdr, and then inet_diag_req_v2.
_QUERY = struct.Struct("=IHH8x BB2xI 36sI8s")
# The type from nlmsghdr, and then the state, user and inode from inet_diag_msg.
_ANSWER = struct.Struct("=4xH10x xB62xII")


def check_own_user(scope: Scope) -> None:
    """Raise ForbiddenError unless a request comes straight from this process's user or root."""
    user = _user_of_request(scope)
    if user not in (0, os.geteuid()):
        found = "a caller whose user cannot be told" if user is None else f"user {user}"
        raise ForbiddenError(
            "with no API key, shared memory is only for the server's own user and root, on this "
            f"machine and through no proxy; found {found}. Start the server with LRN_API_KEY"
        )


def user_of_socket(connection: socket.socket) -> int | None:
    """The user who made the other end of an accepted socket, or None if that cannot be told."""
    try:
        if connection.family != socket.AF_UNIX:
            return _user_of_tcp(connection.getpeername(), connection.getsockname())
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except OSError:
        return None
    _process, user, _group = struct.unpack("=iII", credentials)
    return _unless_unmapped(user)


def _user_of_request(scope: Scope) -> int | None:
    # Behind a proxy we would find the proxy's user, not the caller's. Other ASGI servers also copy
    # these headers' address into the scope, which lets a caller name somebody else's connection.
    if any(name.startswith(_FORWARDING_HEADERS) for name, _ in scope["headers"]):
        return None
    if extension := (scope.get("extensions") or {}).get(CONNECTION_EXTENSION):
        connection: Connection = extension["connection"]
        return connection.peer_user
    # Under another ASGI server, only the two addresses are known.
    client, server = scope.get("client"), scope.get("server")
    return _user_of_tcp(client, server) if client and server else None


def _user_of_tcp(client: Address, server: Address) -> int | None:
    """Ask the kernel who owns the client's socket. Netlink finds it without listing all sockets."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_query(client, server))
            kind, state, user, inode = _ANSWER.unpack_from(kernel.recv(1024, socket.MSG_DONTWAIT))
    except (OSError, ValueError, struct.error):
        return None
    # With no such connection, the kernel returns an error, or a listener on the client's port.
    # A closed socket has no inode. It can report uid 0, so it must not be trusted.
    if kind != _SOCK_DIAG_BY_FAMILY or state == _TCP_LISTEN or not inode:
        return None
    return _unless_unmapped(user)


def _query(client: Address, server: Address) -> bytes:
    source, target = (ipaddress.ip_address(end[0]) for end in (client, server))
    ends = struct.pack("!HH16s16s", client[1], server[1], source.packed, target.packed)
    # The kernel itself looks an IPv4-mapped address up as IPv4.
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    interface = client[3] if len(client) > 3 else 0  # the scope id of a link-local IPv6 address
    header = (_QUERY.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    return _QUERY.pack(
        *header, family, socket.IPPROTO_TCP, _ANY_STATE, ends, interface, _ANY_COOKIE
    )


def _unless_unmapped(user: int) -> int | None:
    return None if user == _unmapped_user() else user


@cache
def _unmapped_user() -> int | None:
    """The uid that our user namespace shows for every unmapped user. It may equal our own uid."""
    try:
        if Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]:
            return None
        return int(Path("/proc/sys/kernel/overflowuid").read_text())
    except OSError:
        return 65534  # the kernel's default

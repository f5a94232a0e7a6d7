"""Binds the sockets that the server listens on."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from service.core.settings import Settings

# A name such as localhost may have an IPv6 address on a machine that has IPv6 turned off.
_NOT_ON_THIS_MACHINE = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


@contextmanager
def bound_sockets(settings: Settings) -> Iterator[list[socket.socket]]:
    """Bind the sockets without listening, so that clients are refused until a worker can serve."""
    with ExitStack() as cleanup:
        try:
            sockets = (
                [_bind_unix(settings.uds, cleanup)]
                if settings.uds
                else _bind_tcp(settings.host, settings.port, cleanup)
            )
        except (OSError, UnicodeError) as error:
            place = settings.uds or f"{settings.host} port {settings.port}"
            reason = getattr(error, "strerror", None) or error
            raise OSError(f"cannot listen on {place}: {reason}") from None
        yield sockets


def url_of(listener: socket.socket, tls: bool) -> str:
    address = listener.getsockname()
    if isinstance(address, str):
        return f"the Unix socket {address}"
    host = f"[{address[0]}]" if listener.family == socket.AF_INET6 else address[0]
    return f"{'https' if tls else 'http'}://{host}:{address[1]}"


def _bind_unix(path: Path, cleanup: ExitStack) -> socket.socket:
    """Bind a Unix socket. Its mode comes from the umask, and decides who may connect."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) == errno.ECONNREFUSED and path.is_socket():
            path.unlink()  # left by a server that was killed
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    cleanup.callback(_unlink_unless_replaced, path, path.stat().st_mtime_ns)
    return listener


def _unlink_unless_replaced(path: Path, made_at: int) -> None:
    """Remove the socket's file, unless a new server took the path while this one drained."""
    with suppress(OSError):
        if path.stat().st_mtime_ns == made_at:  # a new file could have the same inode number
            path.unlink()


def _bind_tcp(name: str, port: int, cleanup: ExitStack) -> list[socket.socket]:
    """Bind every address of the host's name, all to one port."""
    found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    sockets: list[socket.socket] = []
    for family, _, _, _, (host, _, *more) in dict.fromkeys(found):
        try:
            # asyncio sets TCP_NODELAY only on sockets that were created with IPPROTO_TCP.
            listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            cleanup.enter_context(listener)
            if os.name == "posix":  # on Windows this would let two servers have one port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:  # so that :: means all addresses on every system
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            listener.bind((host, sockets[0].getsockname()[1] if sockets else port, *more))
            sockets.append(listener)
        except OSError as error:
            if error.errno not in _NOT_ON_THIS_MACHINE:
                raise
    if not sockets:
        raise OSError("this machine has no such address")
    return sockets

"""The two places where the SDK reaches inside httpx and httpcore. It is right without either."""

import threading
from typing import Any

import httpcore
import httpx

_READ_BYTES = 1 << 18


def make_interruptible(http: Any) -> bool:
    """Let an httpx client survive Ctrl-C at any moment. Returns whether that could be done.

    httpcore takes its pool's lock in Python code, so Ctrl-C can leave it held, and the clean-up
    then waits for it for ever. A `with` on a lock that is written in C cannot be split that way.
    """
    try:
        for transport in filter(None, (http._transport, *http._mounts.values())):
            del transport._pool._optional_thread_lock  # fails if the name has gone
            transport._pool._optional_thread_lock = threading.RLock()
    except AttributeError:
        return False
    return True


def enlarge_reads(response: httpx.Response) -> None:
    """httpx has no setting for its 64 KiB reads, whose overhead is a tenth of a large call."""
    stream = response.extensions.get("network_stream")
    if isinstance(stream, httpcore.NetworkStream | httpcore.AsyncNetworkStream):
        read: Any = type(stream).read
        vars(stream)["read"] = lambda max_bytes, timeout=None: read(stream, _READ_BYTES, timeout)

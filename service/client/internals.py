"""The SDK's two uses of private parts of httpx and httpcore, whose minor versions are pinned."""

import threading
from typing import Any

import httpcore
import httpx

_READ_BYTES = 1 << 18


def make_interruptible(http: Any) -> None:
    """Let a blocking httpx client survive Ctrl-C at any moment.

    httpcore takes its pool's lock in Python code, so Ctrl-C can leave it held, and the clean-up
    then waits for it for ever. A `with` on a lock that is written in C cannot be split that way.
    """
    for transport in filter(None, (http._transport, *http._mounts.values())):
        transport._pool._optional_thread_lock = threading.RLock()


def enlarge_reads(response: httpx.Response) -> None:
    """Read the socket in larger pieces. httpcore's 64 KiB slow a large call, and cannot be set."""
    stream = response.extensions.get("network_stream")
    if isinstance(stream, httpcore.NetworkStream | httpcore.AsyncNetworkStream):
        read: Any = type(stream).read
        vars(stream)["read"] = lambda max_bytes, timeout=None: read(stream, _READ_BYTES, timeout)

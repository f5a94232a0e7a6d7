"""The SDK. Start with `base`, which runs a call. The two clients add blocking or async I/O."""

# A call must not import anything, because a child that is forked during an import deadlocks on the
# import lock. These imports and the two calls below preload what our libraries would load lazily.
import concurrent.futures.thread  # noqa: F401
import encodings.idna  # noqa: F401

import anyio
import certifi

from .asynchronous import AsyncClient
from .synchronous import Client

__all__ = ["AsyncClient", "Client"]

anyio.get_available_backends()
certifi.where()

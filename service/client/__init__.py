"""The SDK. Start with `base`, which has the life of a call. The two clients add how they wait."""

# A call must import nothing: a child that is forked during an import waits for ever for its lock.
# So the modules that these libraries would load at their first use are loaded here.
import concurrent.futures.thread  # noqa: F401
import encodings.idna  # noqa: F401

import anyio
import certifi

from .asynchronous import AsyncClient
from .synchronous import Client

__all__ = ["AsyncClient", "Client"]

anyio.get_available_backends()
certifi.where()

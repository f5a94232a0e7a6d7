"""The SDK. `base` has the life of a call, and the two clients add only their way of waiting."""

from .asynchronous import AsyncClient
from .synchronous import Client

__all__ = ["AsyncClient", "Client"]

"""The SDK: a synchronous and an asynchronous shell over the same calls."""

from service.client.asynchronous import AsyncClient
from service.client.synchronous import Client

__all__ = ["AsyncClient", "Client"]

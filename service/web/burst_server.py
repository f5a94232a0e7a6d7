"""uvicorn's server, made to accept several connections in each turn of the event loop.

uvloop accepts one a turn from each descriptor. Under load a turn is slow, so with one descriptor a
probe would wait long behind a burst of connections.
"""

import asyncio
import logging
import os
import socket

import uvicorn

_COPIES = 0 if os.name == "nt" else 15  # Windows has no uvloop


class BurstServer(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        config = self.config
        bound = sockets or await _bind_every_address(config)
        await super().startup(bound + [each.dup() for each in bound for _ in range(_COPIES)])
        if not sockets:  # uvicorn logs this only when it has bound the port itself
            host = f"[{config.host}]" if ":" in config.host else config.host
            url = f"{'https' if config.is_ssl else 'http'}://{host}:{bound[0].getsockname()[1]}"
            logging.getLogger("lrn").info("Uvicorn running on %s (Press CTRL+C to quit)", url)


async def _bind_every_address(config: uvicorn.Config) -> list[socket.socket]:
    """uvicorn's `bind_socket` would take only the first address of a name such as localhost."""
    async with await asyncio.get_running_loop().create_server(
        asyncio.Protocol, config.host, config.port, start_serving=False
    ) as server:
        return [each.dup() for each in server.sockets]

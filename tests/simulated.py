"""A server and its clients on one event loop whose clock jumps, so that deadlines are exact."""

import asyncio
import os
import selectors
import socket
import sys
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from uvicorn.server import ServerState

from service.api import Settings
from service.core.engine import Engine
from service.core.workers import WorkerGroup
from service.server import serve

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs sockets that deliver at once")

_TIMED_PACKAGES = ("service.web.", "service.server.connections.", "uvicorn.protocols.")


class _Clock(selectors.DefaultSelector):
    """When no socket is ready, it goes straight to the loop's next timer."""

    now = 0.0

    def select(self, timeout=None):
        if not (events := super().select(0)):
            assert timeout is not None, "the client and the server would wait for ever"
            self.now += timeout
        return events


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(clock := _Clock())
        self.time = lambda: clock.now

    def run_in_executor(self, _, work, *arguments):
        """Work takes no time, since the clock would jump while a thread did it."""

        async def run():
            return work(*arguments)

        return self.create_task(run())


class Connection:
    def __init__(self, end):
        self._end, self._loop = end, asyncio.get_running_loop()

    async def send(self, data):
        with suppress(ConnectionError):
            await self._loop.sock_sendall(self._end, data)

    async def read(self, most=1 << 16):
        """What comes next, or nothing once the server has hung up."""
        with suppress(ConnectionError):
            return await self._loop.sock_recv(self._end, most)
        return b""

    async def status(self):
        """The status of a short reply, or None if the server hangs up instead."""
        reply = await self.read()
        return int(reply[9:12]) if reply else None


class Simulation:
    """`lrn serve` with these settings, as one of its workers."""

    def __init__(self, **settings):
        group = WorkerGroup()
        group.size = settings.get("workers", 1)
        self.engine = Engine(Settings(backend="numpy", **settings), group)
        self._config, self._state = serve._config(self.engine), ServerState()
        self._ends = []

    @property
    def now(self):
        return asyncio.get_running_loop().time()

    async def connect(self):
        ours, theirs = socket.socketpair()
        self._ends.append(ours)
        ours.setblocking(False)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)
        protocol = self._config.http(config=self._config, server_state=self._state, app_state={})
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, theirs)
        return Connection(ours)

    def run(self, client):
        """Return what the coroutine function `client` returns. The clock starts at 0."""

        async def run_and_hang_up():
            try:
                return await client()
            finally:
                for end in self._ends:
                    end.close()
                await asyncio.sleep(1000)

        with closing(self.engine), closing(_Loop()) as loop, pytest.MonkeyPatch.context() as patch:
            clock = SimpleNamespace(monotonic=loop.time, perf_counter=loop.time)
            for name, module in sys.modules.copy().items():
                if name.startswith(_TIMED_PACKAGES) and getattr(module, "time", None) is time:
                    patch.setattr(module, "time", clock)
            return loop.run_until_complete(run_and_hang_up())

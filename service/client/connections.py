"""A client's connections. Each is an httpx client of its own, lent to one request at a time.

httpx's own pool takes time quadratic in the number of waiting requests, and an interruption in it
can lose a connection or leave a lock held. A connection with one user can simply be thrown away.
"""

import asyncio
import os
import sys
from typing import Any, Generic

from ..errors import InvalidSettingError
from .endpoint import Endpoint, Http

# A forked child keeps its parent's pools alive here. Closing their connections, even by garbage
# collection, could break them for the parent.
_inherited: list[Any] = []


class Pool(Generic[Http]):
    """The connections of one process, or of one event loop in it."""

    def __init__(self, endpoint: Endpoint[Http], semaphore_class: Any) -> None:
        self._endpoint: Endpoint[Http] = endpoint
        self._idle: list[Http] = []
        self.slots = semaphore_class(endpoint.max_connections or sys.maxsize)
        self.tasks: dict[asyncio.Task[None], Any] = {}  # maps each running task to its cancel scope
        # A caller's transport has its own pool, so one httpx client serves all requests.
        self._shared_http: Http | None = endpoint.connect() if endpoint.transport_is_given else None

    def take(self) -> Http:
        if self._shared_http:
            return self._shared_http
        try:
            http = self._idle.pop()
        except IndexError:
            http = self._endpoint.connect()
        if self._endpoint.cookies is not None:
            http.cookies = self._endpoint.cookies
        return http

    def give_back(self, http: Http, reusable: bool) -> bool:
        """Returns whether the pool has kept the connection. If not, the caller must close it."""
        if reusable and http is not self._shared_http:
            self._idle.append(http)
        return reusable or http is self._shared_http

    def drain(self) -> list[Http]:
        """The connections that no request holds, for the caller to close."""
        idle, self._idle = self._idle, []
        return [self._shared_http] if self._shared_http else idle


class Pools(Generic[Http]):
    """Finds the pool of the process and the event loop that a call runs in."""

    def __init__(self, endpoint: Endpoint[Http], semaphore_class: Any) -> None:
        self._endpoint: Endpoint[Http] = endpoint
        self._semaphore_class = semaphore_class
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop | None], Pool[Http]] = {}

    def find(self, loop: asyncio.AbstractEventLoop | None) -> Pool[Http] | None:
        return self._pools.get((os.getpid(), loop))

    def get(self, loop: asyncio.AbstractEventLoop | None) -> Pool[Http]:
        if pool := self.find(loop):
            return pool
        for pid, other_loop in list(self._pools):
            if pid != os.getpid():
                self._leave_parents_transport()
                _inherited.append(self._pools.pop((pid, other_loop), None))
        self.forget_closed_loops()
        pool = Pool(self._endpoint, self._semaphore_class)
        return self._pools.setdefault((os.getpid(), loop), pool)

    def forget_closed_loops(self) -> None:
        """Drop the pools of closed loops. Only the garbage collector can close their sockets."""
        for pid, loop in list(self._pools):
            if pid == os.getpid() and loop and loop.is_closed():
                self._pools.pop((pid, loop), None)

    def _leave_parents_transport(self) -> None:
        """Keep a forked child off the sockets inside a transport that the caller gave."""
        if not self._endpoint.transport_is_given:
            return
        http = self._endpoint.connect()
        if not hasattr(http, "close"):  # closing an asyncio socket shuts it down for the parent too
            raise InvalidSettingError(
                "transport: its connections belong to the parent process; make a new client here"
            )
        http.close()

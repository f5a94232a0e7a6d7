"""Limits on a worker's connections, and on their memory, which the memory budget does not count."""

import sys
from typing import Protocol

from service.core.settings import Settings
from service.machine import file_limit

_MIN_HELD_BYTES = 8 << 20
# On Windows a worker's event loop uses select(), which fails beyond 512 sockets.
_MAX_WINDOWS_CONNECTIONS = 400


class Evictable(Protocol):
    def evict(self) -> None: ...


class ConnectionLimits:
    """Tracks the connections that are idle or whose request is unfinished, oldest first.

    When a limit is reached, the oldest are closed, so that a new client always gets in.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Leave file descriptors for temporary files, and 3/8 of the limit for shared memory.
        files = file_limit() // 2 if settings.shared_memory else file_limit() * 3 // 4
        if sys.platform == "win32" and settings.workers > 1:
            files = _MAX_WINDOWS_CONNECTIONS
        self.max_connections = min(settings.max_connections, files)
        self._max_held = max(settings.memory_budget_bytes // settings.workers // 8, _MIN_HELD_BYTES)
        self._evictable: dict[Evictable, int] = {}
        self._held = 0

    def track(self, connection: Evictable, held_bytes: int) -> None:
        """Count a connection as evictable, and as holding this many bytes."""
        self._held += held_bytes - self._evictable.get(connection, 0)
        self._evictable[connection] = held_bytes
        while self._held > self._max_held:
            self._evict(next(each for each, held in self._evictable.items() if held))

    def forget(self, connection: Evictable) -> None:
        self._held -= self._evictable.pop(connection, 0)

    def make_room(self, open_connections: int) -> None:
        for _ in range(min(open_connections - self.max_connections, len(self._evictable))):
            self._evict(next(iter(self._evictable)))

    def _evict(self, connection: Evictable) -> None:
        self.forget(connection)
        connection.evict()

"""State that a server's workers share. The parent process keeps it, and they query it over a pipe.

No file is involved, so a temporary folder that is cleaned or full cannot disturb them.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from prometheus_client import Metric

Collect = Callable[[], list[Metric]]

_LOCK_RETRY_SECONDS = 0.05


class WorkerGroup:
    """A worker's proxy for the supervisor. A single-process server has no `parent` to ask."""

    def __init__(self, size: int = 1, parent: Connection | None = None) -> None:
        self.size, self._parent = size, parent
        self._asking = threading.RLock()
        self._all_warm = parent is None

    def mark_warm(self) -> None:
        """Record that this worker's back end is ready."""
        self._ask("mark_warm")

    def all_warm(self) -> bool:
        """Whether all workers have warmed up. It stays true, as replacements warm up first."""
        self._all_warm = self._all_warm or self._ask("all_warm")
        return self._all_warm

    def agree(self, name: str, proposal: int) -> int:
        """Return the first value that any worker proposed under this name."""
        return int(self._ask("agree", name, proposal, if_alone=proposal))

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Keep the other workers out of the block. The lock is released if its holder dies."""
        # Poll, because waiting in the parent would block the pipe for this worker's other threads.
        while not self._ask("try_lock", name, if_alone=True):
            time.sleep(_LOCK_RETRY_SECONDS)
        try:
            yield
        finally:
            self._ask("unlock", name)

    def total_metrics(self, collect: Collect) -> list[Metric]:
        """Return this worker's metrics with the other workers' added."""
        with self._asking:  # so that older counts never arrive after newer ones
            own = collect()
            return list(self._ask("total_metrics", own, if_alone=own))

    def heartbeat(self, responsive: bool, collect: Collect) -> bool:
        """Report to the parent, and return whether it wants this worker to stop."""
        with self._asking:
            return bool(self._ask("heartbeat", responsive, collect()))

    def _ask(self, question: str, *arguments: Any, if_alone: Any = None) -> Any:
        if self._parent is None:
            return if_alone
        with self._asking:
            try:
                self._parent.send((question, arguments))
                return self._parent.recv()
            except (EOFError, OSError):  # the parent was killed, and no worker may outlive it
                os._exit(1)

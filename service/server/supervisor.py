"""The workers' parent process. It keeps their shared state, and replaces any that dies or hangs.

uvicorn's own supervisor would wait for ever for a hung worker to stop, and would not notice a hung
event loop.
"""

import logging
import multiprocessing
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection

from prometheus_client import Metric

from service.core.metrics import add_up

HUNG_SECONDS = 30
# A worker exits with this status if it cannot start. A replacement would fail too, so we stop.
STARTUP_FAILURE = 3
_START_ATTEMPTS = 3  # for each worker. A crash skips STARTUP_FAILURE, so we count failed starts
_IMPORT_SECONDS = 120  # a worker sends no heartbeat until its imports are done
_POLL_SECONDS = 0.1

_logger = logging.getLogger("lrn")


class Supervisor:
    """Runs `work` in `count` processes, and passes each one a pipe to this process."""

    def __init__(self, count: int, work: Callable[[Connection], None]) -> None:
        self.count, self.work = count, work
        self.stopping = False
        self.workers: list[_Worker] = []
        self.failed_starts = 0  # since a worker last became warm
        # The workers' shared state. Each worker has a thread here, which takes the mutex to use it.
        self.mutex = threading.Lock()
        self.warm: set[_Worker] = set()  # once full, it stays full, so the server stays ready
        self.agreed: dict[str, int] = {}
        self.lock_holders: dict[str, _Worker] = {}
        self.metrics: dict[_Worker | None, list[Metric]] = {}  # key None sums the dead workers

    def stop(self) -> None:
        """Make `run` return. A signal handler may call this."""
        self.stopping = True

    def run(self) -> int:
        """Keep the workers running until `stop` is called, and return the exit status."""
        while not self.stopping:
            while len(self.workers) < self.count:
                self.workers.append(_Worker(self))
            time.sleep(_POLL_SECONDS)
            for worker in self.workers.copy():
                worker.kill_if_hung()
                if (status := worker.process.exitcode) == STARTUP_FAILURE:
                    return 1
                if status is not None and not self.stopping:
                    self.failed_starts += not worker.is_warm
                    if self.failed_starts == _START_ATTEMPTS * self.count:
                        _logger.error("the workers keep ending as they start, last with %d", status)
                        return 1
                    _logger.warning("worker %d ended with %d; replacing it", worker.pid, status)
                    self.workers.remove(worker)
        return 0

    def drain(self, seconds: float) -> None:
        """Tell the workers to stop, and kill any that is still there after `seconds`."""
        self.stop()
        deadline = time.monotonic() + seconds
        for worker in self.workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            if worker.process.is_alive():
                _logger.error("worker %d did not stop in time; killing it", worker.pid)
                worker.process.kill()
                worker.process.join(1)


class _Worker:
    """The parent's side of one worker process. It answers that worker's `WorkerGroup`."""

    def __init__(self, parent: Supervisor) -> None:
        self._parent, self.is_warm = parent, False
        self._seconds_left: float = _IMPORT_SECONDS
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with theirs:
            self.process = context.Process(target=parent.work, args=(theirs,))
            self.process.start()
        self.pid = self.process.pid
        threading.Thread(target=self._answer, args=(ours,), daemon=True).start()

    def kill_if_hung(self) -> None:
        # Count polls, not clock time. Otherwise pausing the container would make workers look hung.
        self._seconds_left -= _POLL_SECONDS
        if self._seconds_left < 0:
            _logger.error("worker %d does not respond; killing it", self.pid)
            self._seconds_left = HUNG_SECONDS
            self.process.kill()

    def _answer(self, pipe: Connection) -> None:
        with pipe, suppress(EOFError, OSError):
            while True:
                question, arguments = pipe.recv()
                with self._parent.mutex:
                    answer = getattr(self, question)(*arguments)
                pipe.send(answer)
        with self._parent.mutex:
            self._retire()

    def _retire(self) -> None:
        """Release a dead worker's locks. Keep its counters, so that the totals never go down."""
        parent = self._parent
        parent.lock_holders = {name: it for name, it in parent.lock_holders.items() if it != self}
        if not self.all_warm():
            parent.warm.discard(self)
        counts = [each for each in parent.metrics.pop(self, []) if each.type != "gauge"]
        parent.metrics[None] = add_up(parent.metrics.get(None, []) + counts)

    # The methods that a worker calls by name, through its pipe

    def heartbeat(self, responsive: bool, metrics: list[Metric]) -> bool:
        if responsive:
            self._seconds_left = HUNG_SECONDS
        self._parent.metrics[self] = metrics
        return self._parent.stopping

    def total_metrics(self, metrics: list[Metric]) -> list[Metric]:
        self._parent.metrics[self] = metrics
        return add_up(chain(*self._parent.metrics.values()))

    def mark_warm(self) -> None:
        self.is_warm, self._parent.failed_starts = True, 0
        if not self.all_warm():
            self._parent.warm.add(self)

    def all_warm(self) -> bool:
        return len(self._parent.warm) == self._parent.count

    def agree(self, name: str, proposal: int) -> int:
        return self._parent.agreed.setdefault(name, proposal)

    def try_lock(self, name: str) -> bool:
        free = name not in self._parent.lock_holders
        if free:
            self._parent.lock_holders[name] = self
        return free

    def unlock(self, name: str) -> None:
        del self._parent.lock_holders[name]

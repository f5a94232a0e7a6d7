"""Compiles kernels side by side, without holding up requests."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor

from service.core.workers import WorkerGroup
from service.kernels.backend import Backend
from service.kernels.plan import Plan
from service.machine import usable_cores


class CompileQueue:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._threads = ThreadPoolExecutor(min(max(usable_cores(), 2), 8), "lrn-compiler")
        self._running: dict[Hashable, Future[None]] = {}
        self._lock = threading.Lock()

    def submit(self, backend: Backend, plan: Plan) -> Future[None]:
        """Start on a plan's kernel. All who want the same kernel share one future."""
        key = (backend.name, backend.kernel_key(plan))
        with self._lock:
            self._running = {each: it for each, it in self._running.items() if not it.done()}
            if key not in self._running:
                self._running[key] = self._threads.submit(self.compile, backend, plan)
            return self._running[key]

    def compile(self, backend: Backend, plan: Plan, background: bool = False) -> None:
        # One worker compiles a kernel, and the others then find it in the disk cache.
        # Background work has a lock of its own, so that no request waits behind it.
        with self._workers.lock("background" if background else repr(backend.kernel_key(plan))):
            backend.compile(plan, background)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

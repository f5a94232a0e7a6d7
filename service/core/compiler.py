"""Compiles kernels side by side, without holding up requests."""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from service.core.workers import WorkerGroup
from service.kernels.plan import Plan
from service.machine import usable_cores

_logger = logging.getLogger("lrn")


class Compiler:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._threads = ThreadPoolExecutor(min(max(usable_cores(), 2), 8), "lrn-compiler")
        self._started: dict[Hashable, Future[None]] = {}
        self._lock = threading.Lock()

    def submit(self, backend: Any, plan: Plan) -> Future[None]:
        """Start on a plan's kernel. All who want the same kernel share one future."""
        key = (backend.name, backend.kernel_key(plan))
        with self._lock:
            future = self._started.get(key)
            if future is None or (future.done() and future.exception()):
                future = self._started[key] = self._threads.submit(self.compile, backend, plan)
        return future

    def compile(self, backend: Any, plan: Plan, background: bool = False) -> None:
        # One worker compiles a kernel, and the others then find it in the disk cache.
        # Background work has a lock of its own, so that no request waits behind it.
        with self._workers.lock("background" if background else repr(backend.kernel_key(plan))):
            # Numba's compiler holds the GIL for seconds, so a child process fills its disk cache.
            if backend.name == "numba" and not backend.load(plan):
                _compile_in_child(plan, background)
            backend.compile(plan)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _compile_in_child(plan: Plan, background: bool) -> None:
    """If the child fails, the caller's own compile either succeeds or reports the reason."""
    program = f"import sys; sys.path[:] = {sys.path!a}; import {__name__} as it; it.child_main()"
    try:
        with subprocess.Popen(
            [sys.executable, "-c", program], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            assert child.stdin
            pickle.dump((plan, background), child.stdin)
            child.stdin.flush()
            child.wait()
    except OSError as error:
        _logger.debug("cannot compile in a child process: %s", error)


def child_main() -> None:
    plan, background = pickle.load(sys.stdin.buffer)
    if background and hasattr(os, "nice"):
        os.nice(19)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from service.kernels.numba.backend import NumbaBackend

    NumbaBackend().compile(plan)
    os._exit(0)  # tearing the compiler down takes a further half second


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)

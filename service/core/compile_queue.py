"""Compiles kernels on threads, so that other requests go on. Common ones are compiled early."""

import logging
import threading
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from itertools import product

from tqdm import tqdm

from service.core.workers import WorkerGroup
from service.kernels import registry
from service.kernels.backend import Backend
from service.kernels.plan import Plan, make_plan
from service.machine import usable_cores
from service.spec.data_types import DIRECTML_TYPES, DataType
from service.spec.parameters import Parameters

_logger = logging.getLogger("lrn")


class _Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar with no side effects on the process.

    A plain tqdm starts a thread that never ends, and its lock sets multiprocessing's start method.
    """

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class CompileQueue:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._threads = ThreadPoolExecutor(min(max(usable_cores(), 2), 8), "lrn-compiler")
        self._running: dict[Hashable, Future[None]] = {}
        self._lock = threading.Lock()

    def submit(self, backend: Backend, plan: Plan) -> Future[None]:
        """Start compiling a plan's kernel. Callers that need the same kernel share one future."""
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

    def choose_warm(self, name: str, candidates: Iterable[str]) -> registry.Choice:
        """Choose a back end and compile its FLOAT32 forward kernels. Log any that cannot run."""
        choice = registry.choose(name, candidates, self._compile_float32_forward)
        for passed, reason in choice.passed_over.items():
            level = logging.INFO if registry.lacks_device(passed) else logging.WARNING
            _logger.log(level, "passed over the %s back end: %s", passed, reason)
        return choice

    def _compile_float32_forward(self, backend: Backend) -> None:
        plans = [plan for plan in _plans(DataType.FLOAT32, False) if not backend.is_warm(plan)]
        futures = {self.submit(backend, plan) for plan in plans}
        finished = as_completed(futures)
        # The bar shows only on a terminal, and only when the kernels are not in the cache.
        list(_Bar(finished, "compiling", len(futures), leave=False, disable=None, delay=1))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def common_plans() -> Iterator[Plan]:
    """Yield all common plans. FLOAT16 and the gradients are compiled once the server is ready."""
    for gradient, data_type in product((False, True), DIRECTML_TYPES):
        yield from _plans(data_type, gradient)


def _plans(data_type: DataType, gradient: bool) -> Iterator[Plan]:
    """Yield plans for LocalSize 3 and 5, in both modes and layouts, on odd and even image sizes."""
    for side, size, across, order in product(
        (12, 7, 13, 27, 55), (3, 5), (True, False), ((0, 1, 2, 3), (0, 2, 3, 1))
    ):
        shape = tuple((1, 96, side, side)[axis] for axis in order)
        yield make_plan(Parameters(size, cross_channel=across), shape, order, data_type, gradient)

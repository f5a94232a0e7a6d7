"""What all requests share: back ends, admission, buffers, threads and health."""

import asyncio
import logging
import math
import os
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from queue import Empty, SimpleQueue
from typing import TypeVar

from service.core.admission import Admission
from service.core.buffers import BufferPool
from service.core.compile_queue import CompileQueue, common_plans
from service.core.jobs import Job, make_job
from service.core.metrics import Metrics
from service.core.regions import Region, Regions, SharedTensor
from service.core.request_log import RequestLog
from service.core.settings import Settings
from service.core.spool import Spool
from service.core.workers import WorkerGroup
from service.errors import BackendUnavailableError
from service.kernels import registry
from service.kernels.backend import Backend
from service.kernels.threads import default_thread_count, set_thread_count, thread_count
from service.machine import usable_cores
from service.spec.descriptor import Descriptor

T = TypeVar("T")
_Chores = SimpleQueue[Callable[[], object] | None]

# Under `auto`, smaller tensors stay on the CPU, because the trip to the GPU would take longer.
MIN_GPU_ELEMENTS, MIN_SHARED_GPU_ELEMENTS = 200_000, 1_000_000
# Each size class has its own thread pool, so that short work never waits behind long work.
_POOL_BYTES = (256 << 10, 16 << 20, math.inf)
_IDLE_BUFFER_SECONDS = 10
_CHECK_SECONDS = 1
_FORKED_GPU = (
    "a GPU cannot be used after a fork, so create the app in each worker "
    "(under gunicorn, leave out --preload)"
)

_logger = logging.getLogger("lrn")


class Engine:
    """One worker's shared state. Requests use the fallback back end until `warm_up` finishes."""

    def __init__(self, settings: Settings, workers: WorkerGroup | None = None) -> None:
        self.settings = settings
        self.workers = workers = workers or WorkerGroup()
        if settings.threads or workers.size > 1:
            total = settings.threads or default_thread_count()
            set_thread_count(max(total // workers.size, 1))
        self.threads = thread_count()  # CPU threads for one call
        self.backend = self.small_backend = registry.choose(registry.FALLBACK).backend
        self.passed_over: dict[str, str] = {}
        self.gpu_memory_bytes: int | None = None
        self.failure: str | None = None
        self.warm = self.draining = False
        self.metrics = Metrics()
        self._compiling_ahead = threading.Thread()
        self._reset()

    def _reset(self) -> None:
        """Create the parts that must be replaced after `close`, and in a forked child."""
        settings, workers = self.settings, self.workers
        self._pid, self._started = os.getpid(), False
        self._chores: _Chores = SimpleQueue()
        self.buffers = BufferPool(self._chores.put)
        self.regions = Regions(settings, self._chores.put, self.backend if self.warm else None)
        self.spool = Spool(settings.spool_bytes // workers.size)
        self.admission = Admission(
            settings.memory_budget_bytes // workers.size,
            settings.queue_size,
            settings.queue_timeout_seconds,
            self._on_admission_change,
        )
        self.request_log = RequestLog(self.metrics, settings.access_log)
        self.compiler = CompileQueue(workers)
        threads = min(max(usable_cores() // workers.size, 2), 8)
        # Work that holds the GIL gets one thread. More would only take time from the event loop.
        self._pools = {
            (index, holds_gil): ThreadPoolExecutor(1 if holds_gil else threads, "lrn")
            for index, holds_gil in product(range(len(_POOL_BYTES)), (False, True))
        }

    def warm_up(self) -> None:
        """Choose the back end, and block until its first kernels are compiled."""
        name = self.settings.backend
        backend, self.passed_over = self.compiler.choose_warm(name, registry.BACKENDS)
        if limit := backend.limit_memory(self.settings.gpu_memory_bytes):
            total = self.workers.agree("gpu", limit)
            self.gpu_memory_bytes = backend.limit_memory(max(total // self.workers.size, 1))
        self.backend = backend
        # With a GPU under `auto`, NumPy computes small tensors until a faster CPU back end is warm.
        if not (backend.on_gpu and name == "auto"):
            self.small_backend = backend
        self.regions.set_backend(backend)
        self.warm = True
        self.workers.mark_warm()
        _logger.info(
            "ready, with the %s back end on %s; CPU threads for a call: %d",
            backend.name,
            backend.device,
            self.threads,
        )

    def start(self) -> None:
        """Start the background threads, unless they are running in this process already."""
        if self._pid != os.getpid():
            self._reset()
            if self.backend.on_gpu:
                self.fail(BackendUnavailableError(_FORKED_GPU))
        if not (self._started or self.failure):
            self._started = True
            _start_thread(self._housekeeping, self._chores)
            if not self._compiling_ahead.is_alive():  # it may still run from before a `close`
                self._compiling_ahead = _start_thread(self._compile_ahead)

    def close(self) -> None:
        """End the threads, and let go of the buffers and regions. `start` may follow again."""
        self.compiler.close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        chores = self._chores
        self._reset()  # this drops the regions, which queue their cleanup before the None below
        chores.put(None)

    def job(self, descriptor: Descriptor, shared: Mapping[str, SharedTensor] = {}) -> Job:
        backend = self.backend
        if backend is not self.small_backend:
            backend = self._backend_for(descriptor, [each.region for each in shared.values()])
        return make_job(descriptor, shared, backend, self.settings.max_tensor_bytes)

    def _backend_for(self, descriptor: Descriptor, regions: Sequence[Region]) -> Backend:
        if any(region.on_gpu for region in regions):
            return self.backend
        min_elements = MIN_SHARED_GPU_ELEMENTS if regions else MIN_GPU_ELEMENTS
        is_large = math.prod(descriptor.output.sizes) >= min_elements
        is_pinned = all(region.pinned for region in regions)
        return self.backend if is_large and is_pinned else self.small_backend

    async def in_thread(self, work: Callable[[], T], size: int, holds_gil: bool) -> T:
        """Run `work` in the thread pool for its `size`, which is about how many bytes it reads."""
        pool = self._pools[bisect_left(_POOL_BYTES, size), holds_gil]
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    def check_alive(self) -> None:
        if self.failure:
            raise BackendUnavailableError(f"{self.failure}; the process must be restarted")

    def check_ready(self) -> None:
        self.check_alive()
        if self.draining:
            raise BackendUnavailableError("the server is shutting down")
        if not (self.warm and self.workers.all_warm()):
            raise BackendUnavailableError("kernels are compiling; NumPy answers meanwhile")

    def fail(self, error: BackendUnavailableError) -> None:
        if self.failure is None:
            self.failure = error.detail
            _logger.critical("%s; failing the health checks", error.detail)

    def _on_admission_change(self) -> None:
        admission = self.admission
        # Idle buffers may use the part of the budget that is not reserved, and a little more.
        self.buffers.trim(admission.budget - admission.used + admission.budget // 16)

    def _compile_ahead(self) -> None:
        if not self.warm:
            self.warm_up()
        if self.small_backend is not self.backend:
            self.small_backend = self.compiler.choose_warm("auto", registry.CPU_BACKENDS).backend
        for plan, backend in product(common_plans(), {self.backend, self.small_backend}):
            if self._started and not backend.is_warm(plan):
                with suppress(Exception):  # a request that needs this kernel will report it
                    self.compiler.compile(backend, plan, background=True)
        if self._started:
            _logger.info("the common kernels are all compiled")

    def _housekeeping(self, chores: _Chores) -> None:
        """Run queued chores, and check the back end once a second. A None in the queue ends it."""
        due = time.monotonic() + _CHECK_SECONDS
        while True:
            try:
                if (left := due - time.monotonic()) <= 0:
                    due = time.monotonic() + _CHECK_SECONDS
                    self.buffers.trim(math.inf, _IDLE_BUFFER_SECONDS)
                    self.backend.check_health()  # a GPU can fail while it is idle
                    self.regions.remove_abandoned()
                elif chore := chores.get(timeout=left):
                    chore()
                else:
                    return
            except Empty:
                pass
            except BackendUnavailableError as error:
                self.fail(error)
            except Exception:  # one failed chore must not end the health checks
                _logger.exception("housekeeping failed")


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="lrn-background", daemon=True)
    thread.start()
    return thread

"""What all requests share: back ends, admission, buffers, threads and health."""

import asyncio
import logging
import math
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import product
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from service.core import warmup
from service.core.admission import Admission
from service.core.buffers import BufferPool
from service.core.compiler import Compiler
from service.core.jobs import Job, make_job
from service.core.metrics import Metrics
from service.core.settings import Settings
from service.core.spool import Spool
from service.errors import BackendUnavailableError
from service.kernels.registry import choose
from service.machine import usable_cores
from service.spec import jsontext
from service.spec.arrays import Array, is_dense
from service.spec.descriptor import Descriptor

T = TypeVar("T")

# Under `auto`, smaller tensors stay on the CPU, where a whole request measures faster.
MIN_GPU_ELEMENTS = 200_000
# Work is sorted by these sizes into thread pools, so that short work never waits behind long work.
_POOL_BYTES = (256 << 10, 16 << 20, math.inf)
_IDLE_BUFFER_SECONDS = 10

_logger = logging.getLogger("lrn")


class Engine:
    """NumPy answers until `warm_up` has finished."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.backend = self.small_backend = choose("numpy").backend
        self.passed_over: dict[str, str] = {}
        self.gpu_memory_bytes: int | None = None
        self.failure: str | None = None
        self.warm = self.draining = False

        self._chores: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.buffers = BufferPool(self._chores.put)
        self.spool = Spool(settings.spool_bytes)
        self.admission = Admission(
            settings.memory_budget_bytes,
            settings.queue_size,
            settings.queue_timeout_seconds,
            self._on_admission_change,
        )
        self.metrics = Metrics()
        self.metrics.budget.set(self.admission.budget)
        self.compiler = Compiler()
        threads = min(max(usable_cores(), 2), 8)
        # More threads for work that holds the GIL would only take turns from the event loop.
        self._pools = {
            (index, holds_gil): ThreadPoolExecutor(1 if holds_gil else threads, "lrn")
            for index, holds_gil in product(range(len(_POOL_BYTES)), (False, True))
        }
        self._remembered_job = lru_cache(maxsize=256)(self._job_from_text)
        self._started = self._closed = False

    def warm_up(self) -> None:
        """Choose the back ends and compile their common kernels. It blocks for seconds."""
        (backend, passed_over), small = warmup.choose_backends(self.settings.backend, self.compiler)
        if backend.name == "cuda":
            self.gpu_memory_bytes = cast(Any, backend).limit_memory(self.settings.gpu_memory_bytes)
        self.backend, self.small_backend, self.passed_over = backend, small, passed_over
        self.warm = True
        _logger.info("ready, with the %s back end on %s", backend.name, backend.device)

    def start(self) -> None:
        """Start the background threads, once. A host program may fork before this."""
        if not self._started:
            self._started = True
            for work in (self._compile_ahead, self._keep_house):
                threading.Thread(target=work, name="lrn-background", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self.compiler.close()
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def job(self, descriptor: Descriptor) -> Job:
        small = math.prod(descriptor.output.sizes) < MIN_GPU_ELEMENTS
        backend = self.small_backend if small else self.backend
        return make_job(descriptor, backend, self.settings.max_tensor_bytes)

    def job_from_text(self, kind: type[Descriptor], text: bytes, what: str) -> Job:
        """Cached, since most callers send the same descriptor again and again."""
        cached = self.warm and len(text) < 2048
        return (self._remembered_job if cached else self._job_from_text)(kind, text, what)

    def _job_from_text(self, kind: type[Descriptor], text: bytes, what: str) -> Job:
        return self.job(kind.parse(jsontext.parse_bytes(text, what)))

    def compute(self, job: Job, inputs: Sequence[Array], out: Array) -> None:
        if job.packed and job.plan.beta and all(map(is_dense, inputs)):  # Beta 0 needs no kernel
            job.backend.run(job.plan, inputs, out)
        else:
            job.backend.compute(job.descriptor.parameters, inputs, out)

    async def in_thread(self, work: Callable[[], T], size: int, holds_gil: bool) -> T:
        """Run work on about `size` bytes."""
        pool = self._pools[bisect_left(_POOL_BYTES, size), holds_gil]
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    def check_alive(self) -> None:
        if self.failure:
            raise BackendUnavailableError(f"{self.failure}; the process must be restarted")

    def check_ready(self) -> None:
        self.check_alive()
        if self.draining:
            raise BackendUnavailableError("the server is shutting down")
        if not self.warm:
            raise BackendUnavailableError("kernels are compiling; NumPy answers meanwhile")

    def fail(self, error: BackendUnavailableError) -> None:
        if self.failure is None:
            self.failure = error.detail
            _logger.critical("%s; failing the health checks", error.detail)

    def _on_admission_change(self) -> None:
        admission = self.admission
        self.metrics.budget_used.set(admission.used)
        self.metrics.queue_length.set(admission.waiting)
        # Idle buffers fill only what no request has reserved, and a little more.
        self.buffers.trim(admission.budget - admission.used + admission.budget // 16)

    def _compile_ahead(self) -> None:
        if not self.warm:
            self.warm_up()
        for plan, backend in product(warmup.later_plans(), {self.backend, self.small_backend}):
            if not (self._closed or backend.is_warm(plan)):
                with suppress(Exception):  # a request that needs this kernel will report it
                    self.compiler.compile(backend, plan, background=True)
        _logger.info("the common kernels are all compiled")

    def _keep_house(self) -> None:
        """Free idle memory, and notice a dead GPU even when no request reaches it."""
        while not self._closed:
            next_round = time.monotonic() + 1
            while (seconds := next_round - time.monotonic()) > 0:
                with suppress(Empty):
                    self._chores.get(timeout=seconds)()
            self.buffers.trim(math.inf, _IDLE_BUFFER_SECONDS)
            self.metrics.idle_buffers.set(self.buffers.idle_bytes)
            try:
                self.backend.check_health()
            except BackendUnavailableError as error:
                self.fail(error)

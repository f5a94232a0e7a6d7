"""The core behind every route: back ends, limits, memory and workers. It knows no HTTP."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from service.errors import BackendUnavailableError, LimitExceededError
from service.kernels.backend import Backend
from service.kernels.plan import Plan
from service.kernels.registry import CPU_BACKENDS, choose
from service.machine import usable_cores
from service.server.admission import Admission
from service.server.buffers import Allocator, BufferPool, capacity, pageable
from service.server.settings import Settings
from service.spec import jsontext
from service.spec.arrays import Array, is_dense
from service.spec.descriptor import Descriptor
from service.spec.parameters import Parameters
from service.version import __version__

if TYPE_CHECKING:
    from service.kernels.cuda.backend import CudaBackend

T = TypeVar("T")

# Under `auto`, smaller tensors stay on the CPU, where a whole request measures faster.
_MIN_GPU_ELEMENTS = 200_000
# Handing this little to a thread would hold the event loop longer than computing it does.
_MAX_INLINE_ELEMENTS = 2048
_IDLE_BUFFER_SECONDS = 10

_logger = logging.getLogger("lrn")


class Job(NamedTuple):
    """A descriptor that is within the limits, and what running it takes."""

    descriptor: Descriptor
    backend: Backend
    allocator: Allocator
    working_bytes: int  # the output and the scratch
    instant: bool
    packed_plan: Plan | None  # set if the back end can run on the tensors as they lie


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.backend, self.passed_over = choose(settings.backend)
        self.small_backend = self.backend
        self.gpu_memory_bytes: int | None = None
        self._gpu = cast("CudaBackend", self.backend) if self.backend.name == "cuda" else None
        if self._gpu:
            self.gpu_memory_bytes = self._gpu.limit_memory(settings.gpu_memory_bytes)
            if settings.backend == "auto":
                self.small_backend = choose("auto", CPU_BACKENDS).backend
        self.failure: str | None = None
        self.draining = False
        self.buffers = BufferPool()
        self.admission = Admission(
            settings.memory_budget_bytes,
            settings.queue_size,
            settings.queue_timeout_seconds,
            # Idle buffers fill only what no request has reserved, and a little more.
            lambda free: self.buffers.trim(free + settings.memory_budget_bytes // 16),
        )
        # A pool for each lane, so that a small request never waits behind large ones.
        threads = min(max(usable_cores(), 2), 8)
        self._workers = {large: ThreadPoolExecutor(threads, "lrn") for large in (False, True)}
        self._remembered_job = lru_cache(maxsize=256)(self._job_from_text)

        for name, reason in self.passed_over.items():
            _logger.warning("passed over the %s back end: %s", name, reason)
        _logger.info("warming up the %s back end on %s", self.backend.name, self.backend.device)
        for backend in {self.backend, self.small_backend}:
            _warm_up(backend)

    def job_from_text(self, kind: type[Descriptor], text: bytes, what: str) -> Job:
        """Most callers send the same descriptor again and again."""
        return (self._remembered_job if len(text) < 2048 else self._job_from_text)(kind, text, what)

    def _job_from_text(self, kind: type[Descriptor], text: bytes, what: str) -> Job:
        return self.job(kind.parse(jsontext.parse_bytes(text, what)))

    def job(self, descriptor: Descriptor) -> Job:
        limit = self.settings.max_tensor_bytes
        for name, tensor in zip(descriptor.tensor_names, descriptor.tensors, strict=True):
            if (size := max(tensor.length, tensor.packed_bytes)) > limit:
                raise LimitExceededError(
                    f"{name}: expected at most {limit:d} bytes (LRN_MAX_TENSOR_BYTES), "
                    f"found {size}; send a smaller batch"
                )
        elements = math.prod(descriptor.output.sizes)
        backend = self.small_backend if elements < _MIN_GPU_ELEMENTS else self.backend
        outlines = [tensor.outline() for tensor in descriptor.tensors]
        plan, scratch = backend.forecast(descriptor.parameters, outlines)
        packed = not any(tensor.strides for tensor in descriptor.tensors)
        return Job(
            descriptor,
            backend,
            self._gpu.pinned if self._gpu and backend is self._gpu else pageable,
            capacity(descriptor.output.length) + scratch,
            elements <= _MAX_INLINE_ELEMENTS and backend.is_warm(plan),
            plan if packed and plan.beta else None,  # Beta 0 needs no kernel
        )

    def compute(self, job: Job, inputs: Sequence[Array]) -> Array:
        """The output's bytes."""
        output = job.descriptor.output
        memory = self.buffers.take(output.length, job.allocator)
        if output.length > output.packed_bytes:
            memory.fill(0)  # padding must not show an earlier request's data
        if job.packed_plan and all(map(is_dense, inputs)):
            job.backend.run(job.packed_plan, inputs, output.view(memory))
        else:
            job.backend.compute(job.descriptor.parameters, inputs, output.view(memory))
        return memory

    async def in_worker(self, work: Callable[[], T], large: bool) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers[large], work)
        except BackendUnavailableError as error:
            self._fail(error)
            raise

    def check_alive(self) -> None:
        if self.failure:
            raise BackendUnavailableError(f"{self.failure}; the process must be restarted")

    def check_ready(self) -> None:
        self.check_alive()
        if self.draining:
            raise BackendUnavailableError("the server is shutting down")

    def _fail(self, error: BackendUnavailableError) -> None:
        if self.failure is None:
            self.failure = error.detail
            _logger.critical("%s; failing the health checks", error.detail)

    async def keep_house(self) -> None:
        """Return idle memory, and notice a dead GPU even when no request reaches it."""
        while True:
            await asyncio.sleep(1)
            self.buffers.trim(math.inf, _IDLE_BUFFER_SECONDS)
            try:
                await self.in_worker(self.backend.check_health, large=False)
            except BackendUnavailableError:
                return

    def close(self) -> None:
        for workers in self._workers.values():
            workers.shutdown(wait=False, cancel_futures=True)

    def info(self) -> dict[str, Any]:
        settings = self.settings
        mixed = self.small_backend is not self.backend
        return {
            "version": __version__,
            "backend": self.backend.name,
            "device": self.backend.device,
            "passed_over": self.passed_over,
            "small_tensors": (
                {"backend": self.small_backend.name, "below_elements": _MIN_GPU_ELEMENTS}
                if mixed
                else None
            ),
            "limits": {
                "max_body_bytes": settings.max_body_bytes,
                "max_tensor_bytes": settings.max_tensor_bytes,
                "max_descriptor_bytes": jsontext.MAX_DESCRIPTOR_BYTES,
                "max_nesting": jsontext.MAX_NESTING,
                "memory_budget_bytes": settings.memory_budget_bytes,
                "max_request_memory_bytes": self.admission.largest,
                "gpu_memory_bytes": self.gpu_memory_bytes,
            },
        }


def _warm_up(backend: Backend) -> None:
    """Compile what networks use: sizes 3 and 5, both types and layouts, odd and even planes."""
    for dtype, side, size, across, channels_last in product(
        (np.float32, np.float16), (12, 13, 27), (3, 5), (True, False), (False, True)
    ):
        x = np.ones((1, side, side, 8) if channels_last else (1, 8, side, side), dtype)
        x = x.transpose(0, 3, 1, 2) if channels_last else x
        for inputs in ([x], [x, x]) if across and size == 5 else ([x],):
            backend.compute(Parameters(size, cross_channel=across), inputs, np.empty_like(x))

"""The CUDA back end. It manages the transfers, streams, memory and errors for the kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from service.errors import BackendUnavailableError, GpuOutOfMemoryError
from service.kernels.backend import Backend
from service.kernels.cuda import driver, sharing, transfers
from service.kernels.cuda.dispatch import run_on_device
from service.kernels.cuda.launches import variants_for
from service.kernels.cuda.programs import compile_variant
from service.kernels.cuda.variants import Variant
from service.kernels.plan import Plan
from service.spec.arrays import Array
from service.spec.parameters import Parameters

_OUT_OF_MEMORY = 2  # the same status in the runtime and the driver
_CUDA_ERRORS = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError, driver.DriverError)


class CudaBackend(Backend):
    name = "cuda"
    on_gpu = True
    slab_elements = 1 << 22
    pinned = staticmethod(sharing.pinned)
    import_memory = staticmethod(sharing.ImportedMemory)

    def __init__(self) -> None:
        self.device = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
        # Host arrays use a pool of their own, so its limit does not affect the caller's CuPy code.
        self.pool = cupy.cuda.MemoryPool()
        self._compiled: set[Variant] = set()

    def limit_memory(self, limit: int | None) -> int:
        """Limit the device memory used for host arrays, by default to 80% of what is free."""
        limit = limit or runtime.memGetInfo()[0] * 4 // 5
        self.pool.set_limit(size=limit)
        return int(limit)

    def allocate_host(self, size: int) -> Any:
        """Page-locked host memory. It bypasses CuPy's pinned pool, which has no limit."""
        with translated_errors():
            return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)

    def kernel_key(self, plan: Plan) -> tuple[Variant, ...]:
        return _variants_with_parts(plan)

    def is_warm(self, plan: Plan) -> bool:
        return self._compiled.issuperset(self.kernel_key(plan))

    def compile(self, plan: Plan, background: bool) -> None:
        with translated_errors():
            for variant in self.kernel_key(plan):
                compile_variant(variant)
                self._compiled.add(variant)

    def check_health(self) -> None:
        _check_context()

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        with translated_errors():
            if not isinstance(out, np.ndarray):
                run_on_device(plan, inputs, out)
                return
            with cupy.cuda.using_allocator(self.pool.malloc):
                with suppress(cupy.cuda.memory.OutOfMemoryError):
                    transfers.run_from_host(plan, inputs, out)
                    return
                # Empty the pool and retry. CuPy cannot free a block while an array uses part of it.
                self.pool.free_all_blocks()
                transfers.run_from_host(plan, inputs, out)

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Use this thread's stream and our pool within the block, and then wait for its work."""
        with (
            translated_errors(),
            cupy.cuda.using_allocator(self.pool.malloc),
            transfers.own_stream() as stream,
        ):
            try:
                yield
            finally:
                stream.synchronize()

    def compute(self, parameters: Parameters, inputs: Sequence[Array], out: Array) -> None:
        """If only some operands are on the GPU, the others are copied there and back whole."""
        if len({isinstance(each, np.ndarray) for each in (*inputs, out)}) == 1:
            super().compute(parameters, inputs, out)
            return
        result = cupy.empty(out.shape, out.dtype) if isinstance(out, np.ndarray) else out
        super().compute(parameters, list(map(transfers.upload, inputs)), result)
        if result is not out:
            transfers.download(result, out)


@lru_cache(maxsize=512)  # the server calls this on the event loop for every request
def _variants_with_parts(plan: Plan) -> tuple[Variant, ...]:
    plans = (plan, *transfers.parts_of(plan))
    return tuple(dict.fromkeys(it for each in plans for it in variants_for(each, True)))


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise GpuOutOfMemoryError(f"the GPU has no memory for this request: {error}") from None
    except _CUDA_ERRORS as error:
        if error.status == _OUT_OF_MEMORY:
            raise GpuOutOfMemoryError(f"CUDA has no memory for this request: {error}") from None
        _check_context()
        raise


def _check_context() -> None:
    """Raise if an earlier fault has corrupted the CUDA context. Only a restart can fix that."""
    try:
        # Waiting for the whole device would break a graph that the host program is capturing.
        with driver.outside_capture():
            transfers.own_stream().record().synchronize()
    except _CUDA_ERRORS as error:
        raise BackendUnavailableError(f"fatal CUDA error: {error}") from None

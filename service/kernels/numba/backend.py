"""The Numba back end: picks a kernel for a plan, and shares its tiles among threads."""

import math
import os
import platform
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_features

from service.errors import BackendUnavailableError
from service.kernels.backend import Backend
from service.kernels.numba import loops
from service.kernels.numba.cache import Kernel
from service.kernels.plan import Plan
from service.kernels.tiles import Cut, cut_into_tiles, largest_tile
from service.machine import usable_cores
from service.spec.arrays import Array
from service.spec.data_types import DataType

# Numba has no 16-bit floats, so the loops read their bits.
_STORED_AS = {
    DataType.FLOAT32: np.float32(0),
    DataType.FLOAT16: np.uint16(0),
    DataType.BFLOAT16: np.int16(0),
}
_TILE_ELEMENTS = 1 << 13
_MIN_STREAMED_PLANE = 128
_STREAM_ROWS, _STREAM_PIXELS = 32, 1 << 13  # a window of such rows stays in the L2 cache
_MIN_ELEMENTS_PER_THREAD = 1 << 19  # less is done sooner than another thread wakes
_MAX_SHARED_SCRATCH = 16 << 20  # many threads may not multiply a large tile past this


class _Work(NamedTuple):
    kernel: Kernel
    types: tuple[Any, Any]  # samples of the tensors' type and of the sums'
    geometry: Array
    constants: tuple[float, float, float, bool]
    tiles: int
    capacity: int  # elements in each buffer of a thread's scratch
    scratch_bytes: int  # of one thread
    useful_threads: int
    specialisation: tuple[Any, ...]  # what Numba compiles a kernel for


class NumbaBackend(Backend):
    name = "numba"
    device = "cpu"

    def __init__(self) -> None:
        if platform.machine() in ("x86_64", "AMD64") and not get_host_cpu_features().get("f16c"):
            raise BackendUnavailableError("this processor lacks the F16C instructions")
        self.threads = usable_cores()
        self._start_pool()
        if hasattr(os, "register_at_fork"):  # a forked child has the pool, but not its threads
            os.register_at_fork(after_in_child=self._start_pool)

    def _start_pool(self) -> None:
        # Numba's own parallel mode aborts the process when two threads enter it at once.
        self._pool = ThreadPoolExecutor(usable_cores(), "lrn-numba")

    def kernel_key(self, plan: Plan) -> Hashable:
        """Equal for two plans exactly when they run the same compiled code."""
        return _work(plan).specialisation

    def is_warm(self, plan: Plan) -> bool:
        return _work(plan).kernel.is_ready

    def load(self, plan: Plan) -> bool:
        """Warm the plan from the disk cache, and never compile. Returns whether it is warm."""
        return _work(plan).kernel.load()

    def compile(self, plan: Plan) -> None:
        """Warm the plan. What the disk cache lacks is compiled, and saved there."""
        if not self.is_warm(plan):
            _work(plan).kernel.compile()

    def scratch_bytes(self, plan: Plan) -> int:
        work = _work(plan)
        return work.scratch_bytes * min(self.threads, work.useful_threads)

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        self.compile(plan)
        work = _work(plan)
        threads = min(self.threads, work.useful_threads)
        share = partial(_run_share, work, (*inputs, out), threads)
        others = [self._pool.submit(share, thread) for thread in range(1, threads)]
        try:
            share(0)
        finally:
            for other in others:
                other.result()


def _run_share(work: _Work, operands: Sequence[Array], threads: int, thread: int) -> None:
    # Addresses are taken here, so that the arrays outlive the thread even if its caller is gone.
    addresses = [array.ctypes.data for array in operands]
    share = (work.tiles * thread // threads, work.tiles * (thread + 1) // threads, work.capacity)
    scratch = np.empty(work.scratch_bytes, np.uint8)
    three = (addresses[0], addresses[-2], addresses[-1])
    work.kernel(three, *work.types, work.geometry, work.constants, scratch, share)


def _streams(plan: Plan) -> bool:
    first, second, channels, pixels = plan.axes
    return (
        not (plan.gradient or plan.needs_float64)
        and first.window == second.window == pixels.window == 1
        and channels.window <= loops.MAX_DIRECT_WINDOW
        and pixels.length >= _MIN_STREAMED_PLANE
    )


@cache
def _kernel(function: Any, data_type: DataType, real: np.dtype[Any]) -> Kernel:
    types = _STORED_AS[data_type], real.type(0)
    geometry, scratch = np.empty((4, 6), np.int64), np.empty(0, np.uint8)
    samples = (0, 0, 0), *types, geometry, (0.0, 0.0, 0.0, False), scratch, (0, 0, 0)
    return Kernel(function, tuple(map(numba.typeof, samples)))


@lru_cache(maxsize=512)
def _work(plan: Plan) -> _Work:
    if _streams(plan):
        steps = (1, 1, _STREAM_ROWS, _STREAM_PIXELS)
        cuts = tuple(
            Cut(length, step, 0, 0) for length, step in zip(plan.shape, steps, strict=True)
        )
        kernel, capacity = loops.forward_stream, loops.STREAM_BLOCK
    else:
        cuts = cut_into_tiles(plan, _TILE_ELEMENTS)
        kernel = loops.gradient_tiles if plan.gradient else loops.forward_tiles
        capacity = (largest_tile(cuts) + 15) & -16
    # The gradient's terms can leave float32's range when the result does not.
    real = np.float64(0) if plan.needs_float64 or plan.gradient else np.float32(0)
    scratch = 64 + 8 * loops.LANES + (3 if plan.gradient else 2) * capacity * real.itemsize
    tiles = math.prod(cut.parts for cut in cuts)
    useful = min(tiles, plan.size // _MIN_ELEMENTS_PER_THREAD, _MAX_SHARED_SCRATCH // scratch)
    return _Work(
        _kernel(kernel, plan.data_type, real.dtype),
        (_STORED_AS[plan.data_type], real),
        np.array([(*cut, *axis[1:]) for cut, axis in zip(cuts, plan.axes, strict=True)], np.int64),
        (plan.scale, plan.beta, plan.bias, plan.needs_float64),
        tiles,
        capacity,
        scratch,
        max(1, useful),
        (kernel.__name__, plan.data_type.name, real.itemsize),
    )

"""Turns a plan into kernel calls: a pass in float32, and a float64 pass that repairs outliers."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np

from service.kernels.numba import processor, streaming, tiled
from service.kernels.numba.arithmetic import Constants
from service.kernels.numba.cache import Kernel
from service.kernels.numba.simd import LANES
from service.kernels.numba.sums import MAX_SHORT_PERIOD, MAX_SHORT_WINDOW, Window
from service.kernels.plan import Plan
from service.kernels.tiles import cut_into_tiles, largest_tile
from service.spec.arrays import Array
from service.spec.data_types import DataType

# Numba has no 16-bit floats, so the kernels read their bits.
_STORED_AS = {
    DataType.FLOAT32: np.float32(0),
    DataType.FLOAT16: np.uint16(0),
    DataType.BFLOAT16: np.int16(0),
}
_TILE_ELEMENTS = 1 << 13
_MIN_BYTES_PAST_CACHE = 16 << 20  # a smaller output may still be cached when it is next read
_MIN_ELEMENTS_PER_THREAD = 1 << 19  # with fewer, waking a thread takes longer than the work
_MAX_SHARED_SCRATCH = 16 << 20  # bytes for all threads together; large tiles get fewer threads
_MAX_RING = 1 << 20  # elements; a gradient that needs a longer ring buffer uses tiles
_CACHE_LINE = 64


class Pass(NamedTuple):
    """One kernel over the whole tensor."""

    kernel: Kernel
    arguments: tuple[Any, ...]  # those after the addresses and the thread's share
    units: int  # how many tiles or elements there are to share among threads
    scratch_bytes: int  # of one thread
    useful_threads: int

    def run(self, operands: Sequence[Array], thread: int, threads: int) -> bool:
        """Do one thread's share. Returns False if some result needs the next pass."""
        tensors, aligned = [array.ctypes.data for array in operands], 0
        if self.scratch_bytes:
            scratch = np.empty(self.scratch_bytes + _CACHE_LINE, np.uint8)
            aligned = (scratch.ctypes.data + _CACHE_LINE - 1) & -_CACHE_LINE
        share = self.units * thread // threads, self.units * (thread + 1) // threads
        done: bool = self.kernel((tensors[0], *tensors[-2:], aligned), share, *self.arguments)
        return done


@lru_cache(maxsize=512)
def passes_for(plan: Plan) -> tuple[Pass, ...]:
    """The passes in order. The second runs only if needed, and recomputes non-finite results.

    Returns no passes if the processor cannot convert float16. The back end then uses NumPy.
    """
    if plan.data_type is DataType.FLOAT16 and not processor.CONVERTS_FLOAT16:
        return ()
    if plan.needs_float64:
        return (_tiled(plan, np.float64, repair=False),)
    first = _streaming(plan) or _tiled(plan, np.float32, repair=False)
    return first, _tiled(plan, np.float64, repair=True)


def _streaming(plan: Plan) -> Pass | None:
    sweep, *others = plan.sweeps
    stride, period = sweep.inner, sweep.length * sweep.inner
    if others or sweep.window > MAX_SHORT_WINDOW or period >= MAX_SHORT_PERIOD:
        return None
    window = Window(plan.size, period, stride, sweep.behind * stride, sweep.ahead * stride)
    past_cache = plan.size * plan.data_type.itemsize >= _MIN_BYTES_PAST_CACHE
    if not plan.gradient:
        return _pass(plan, streaming.forward_stream, (window, past_cache), plan.size, 0)
    waiting = min(window.behind + window.ahead + streaming.GRADIENT_STEP, plan.size) + 2 * LANES
    ring = 1 << (waiting - 1).bit_length()
    if ring > _MAX_RING:
        return None
    arguments = window, past_cache, ring - 1
    scratch = 2 * (ring + LANES) * np.float32().itemsize
    return _pass(plan, streaming.gradient_stream, arguments, plan.size, scratch)


def _tiled(plan: Plan, real: type[np.floating], repair: bool) -> Pass:
    cuts = cut_into_tiles(plan, _TILE_ELEMENTS)
    geometry = tuple((*cut, *axis[1:]) for cut, axis in zip(cuts, plan.axes, strict=True))
    capacity = (largest_tile(cuts) + LANES - 1) & -LANES
    scratch = tiled.TILE_TABLE_BYTES + (3 if plan.gradient else 2) * capacity * real().itemsize
    arguments = real(), np.array(geometry), capacity, repair
    function = tiled.gradient_tiles if plan.gradient else tiled.forward_tiles
    return _pass(plan, function, arguments, math.prod(cut.parts for cut in cuts), scratch)


def _pass(plan: Plan, function: Any, extra: tuple[Any, ...], units: int, scratch: int) -> Pass:
    arguments = _STORED_AS[plan.data_type], Constants.of(plan), *extra
    signature = tuple(map(numba.typeof, ((0, 0, 0, 0), (0, 0), *arguments)))
    worthwhile = min(units, plan.size // _MIN_ELEMENTS_PER_THREAD)
    useful = min(worthwhile, _MAX_SHARED_SCRATCH // (scratch or 1))
    return Pass(_kernel(function, signature), arguments, units, scratch, max(1, useful))


_kernel = cache(Kernel)

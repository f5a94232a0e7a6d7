"""The float32 kernels for a short window along one axis. They make one pass over memory.

Each computes a range of elements, and returns False if some of them need a repair in float64.
"""

from typing import Any

import numpy as np

from service.kernels.numba.arithmetic import (
    Constants,
    gradient_result,
    gradient_term,
    inverse_power,
)
from service.kernels.numba.memory import (
    Addresses,
    Pointer,
    Share,
    finish_stores,
    item_size,
    load,
    pointer,
    prefetch,
    shifted,
    store,
    store_past_cache,
)
from service.kernels.numba.processor import IS_AVX_256
from service.kernels.numba.simd import LANES, Vector, entry_point, inlined
from service.kernels.numba.sums import NO_RING, Source, Window, for_each_sum

GRADIENT_STEP = 1024  # the gradient computes this many terms at a time, and then their results
_PREFETCH_DISTANCE = 1024  # elements past the newest one that a window reads
_COLUMNS = 1 << 13  # with rows of this length, all the rows of a window fit in the L2 cache


@inlined
def _write(y: Pointer, at: int, result: Vector, count: int, past_cache: bool) -> None:
    if past_cache and count == LANES:
        store_past_cache(y, at, result)
    else:
        store(y, at, result, count)


@inlined
def _normalise(at: int, sums: Vector, count: int, state: Any) -> Any:
    x, y, ahead, c, past_cache = state
    prefetch(x, at + ahead + _PREFETCH_DISTANCE)
    power, accurate = inverse_power(sums, count, c)
    _write(y, at, load(x, at, count) * power, count, past_cache)
    return accurate


@entry_point
def forward_stream(
    addresses: Addresses, share: Share, element: Any, c: Constants, window: Window, past_cache: bool
) -> bool:
    x, y = pointer(addresses[0], element), pointer(addresses[2], element)
    start, stop = share
    # One AVX thread cannot saturate the memory bus, so it gains nothing by bypassing the cache.
    # It can even lose, because loads stall behind such stores if their low 12 address bits match.
    past_cache &= not (IS_AVX_256 and stop - start == window.size)
    phase = addresses[2] // item_size(y)
    squares, state = Source(x, NO_RING, True), (x, y, window.ahead, c, past_cache)
    accurate = True
    # Long rows are done in strips, so that a row is still cached when the next one needs it.
    pitch, columns = (window.stride, _COLUMNS) if window.stride > 2 * _COLUMNS else (stop, stop)
    for column in range(0, pitch, columns):
        for first in range(start + column, stop, pitch):
            last = min(first + min(columns, pitch - column), stop)
            accurate &= for_each_sum(squares, window, first, last, phase, _normalise, state)
    finish_stores()
    return accurate


@inlined
def _store_in_ring(values: Pointer, ring: int, at: int, vector: Vector) -> None:
    """The first vector is repeated after the end, so that no load has to wrap round."""
    store(values, at & ring, vector, LANES)
    if at & ring == 0:
        store(values, ring + 1, vector, LANES)


@inlined
def _make_terms(at: int, sums: Vector, count: int, state: Any) -> bool:
    x, g, terms, leads, ring, ahead, c = state
    prefetch(x, at + ahead + _PREFETCH_DISTANCE)
    prefetch(g, at + _PREFETCH_DISTANCE)
    power, _ = inverse_power(sums, count, c)
    value, given = load(x, at, count), load(g, at, count)
    _store_in_ring(leads, ring, at, given * power)
    _store_in_ring(terms, ring, at, gradient_term(sums, power, value, given, c))
    return True


@inlined
def _combine(at: int, sums: Vector, count: int, state: Any) -> Any:
    x, y, leads, ring, past_cache = state
    lead = load(leads, at & ring, LANES)
    result, finite = gradient_result(sums, load(x, at, count), lead, count)
    _write(y, at, result, count, past_cache)
    return finite


@entry_point
def gradient_stream(
    addresses: Addresses,
    share: Share,
    element: Any,
    c: Constants,
    window: Window,
    past_cache: bool,
    ring: int,
) -> bool:
    """Compute each result as its lead, g / D^Beta, plus x times a window's sum of terms.

    A result needs the terms of later elements too. So the leads and terms are computed ahead of the
    results, and kept in two ring buffers.
    """
    x, g = pointer(addresses[0], element), pointer(addresses[1], element)
    y, terms = pointer(addresses[2], element), pointer(addresses[3], np.float32(0))
    leads = shifted(terms, ring + 1 + LANES)
    size, period, stride, behind, ahead = window
    mirrored = Window(size, period, stride, ahead, behind)
    at, stop = share
    phase = addresses[2] // item_size(y)
    made = max(at - ahead, 0) & -LANES
    squares, making = Source(x, NO_RING, True), (x, g, terms, leads, ring, ahead, c)
    waiting, combining = Source(terms, ring, False), (x, y, leads, ring, past_cache)
    accurate = True
    while at < stop:
        last = min(((at + phase + GRADIENT_STEP) & -LANES) - phase, stop)
        needed = min((last + behind + LANES - 1) & -LANES, size)
        for_each_sum(squares, window, made, needed, 0, _make_terms, making)
        accurate &= for_each_sum(waiting, mirrored, at, last, phase, _combine, combining)
        at, made = last, needed
    finish_stores()
    return accurate

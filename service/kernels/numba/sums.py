"""Window sums along the middle axis of a dense (outer, length, inner) array.

A running sum would lose small values after a large one, so no sum here ever subtracts.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from service.kernels.numba.memory import Pointer, load, load_lanes, store
from service.kernels.numba.simd import (
    LANES,
    Vector,
    compiled,
    convert,
    filled,
    fma,
    inlined,
    lane_numbers,
    select_by_types,
    where,
)

MAX_SHORT_WINDOW = 16
MAX_SHORT_PERIOD = 1 << 30  # positions are 32-bit lanes
NO_RING = -1
_MIN_LINES_PER_VECTOR = 6  # fewer lines than this are quicker to sum one at a time


class Window(NamedTuple):
    """A window over the flat array, measured in elements.

    The elements that it adds are its taps. They never cross the start or the end of a period.
    """

    size: int  # of the array
    period: int  # length * inner
    stride: int  # inner
    behind: int
    ahead: int


class Source(NamedTuple):
    """What a window sums."""

    values: Pointer
    ring: int  # the index mask of a ring buffer (its length minus 1), or NO_RING
    squared: bool


@inlined
def _add(total: Vector, tap: Vector, source: Source) -> Vector:
    return fma(tap, tap, total) if source.squared else total + tap


@inlined
def _sum_taps(source: Source, first: int, last: int, stride: int) -> Vector:
    """The sums of a vector whose lanes all have the same taps."""
    total = load(source.values, first & source.ring, LANES)
    if source.squared:
        total = total * total
    while first < last:
        first += stride
        total = _add(total, load(source.values, first & source.ring, LANES), source)
    return total


@inlined
def _sum_at_edge(source: Source, at: int, positions: Vector, window: Window) -> Vector:
    """The sums of any vector, given each lane's position in its period."""
    size, period, stride, behind, ahead = window
    total = convert(filled(0.0), load(source.values, 0, 0))  # zeros of the type that a load gives
    offset = -behind
    if behind <= at <= size - LANES - ahead:  # so whole vectors can be read
        # A tap can leave its period on one side only, so one comparison is enough.
        while offset < 0:
            tap = load(source.values, (at + offset) & source.ring, LANES)
            total = _add(total, where(positions > -1 - offset, tap, 0), source)
            offset += stride
        total = _add(total, load(source.values, at & source.ring, LANES), source)
        while offset < ahead:
            offset += stride
            tap = load(source.values, (at + offset) & source.ring, LANES)
            total = _add(total, where(positions < period - offset, tap, 0), source)
        return total
    while offset <= ahead:
        inside = (positions > -1 - offset) & (positions < period - offset)
        inside = inside & (lane_numbers() < min(size - at, LANES))
        total = _add(total, load_lanes(source.values, (at + offset) & source.ring, inside), source)
        offset += stride
    return total


@inlined
def for_each_sum(
    source: Source, window: Window, start: int, stop: int, phase: int, use: Any, state: Any
) -> Any:
    """Call `use(index, sums, count, state)` for each vector of a short window's sums.

    A vector may span several rows or periods. It is whole, and starts where `index + phase` is a
    multiple of LANES, except at the ends of the range. Returns whether every call gave True.
    """
    _, period, stride, behind, ahead = window
    lanes = lane_numbers()  # modulo the period, after this loop
    for _ in range((LANES - 1) // period):
        lanes = where(lanes < period, lanes, lanes - period)
    good, at, position = True, start, start % period
    count = min(LANES - (at + phase) % LANES, stop - at)
    while at < stop:
        # Find this element's taps, and count the following elements that have the same ones.
        before, after, same_taps = behind, ahead, period - ahead - position
        if position < behind or same_taps <= 0:
            same_taps = 0
            if stride > 2 * LANES:
                row = position - position % stride
                before, after = min(behind, row), min(ahead, period - stride - row)
                same_taps = row + stride - position
        if count == LANES <= same_taps:
            count = min(same_taps, stop - at) & -LANES
            index = at
            while index < at + count:
                sums = _sum_taps(source, index - before, index + after, stride)
                good &= use(index, sums, LANES, state)
                index += LANES
        else:
            positions = lanes + position
            positions = where(positions < period, positions, positions - period)
            good &= use(at, _sum_at_edge(source, at, positions, window), count, state)
        at, position = at + count, position + count
        while position >= period:
            position -= period
        count = min(LANES, stop - at)
    return good


@inlined
def _store_sums(at: int, sums: Vector, count: int, destination: Pointer) -> bool:
    store(destination, at, sums, count)
    return True


def _read_one(source: Pointer, at: int, lines: Any) -> Any:
    return np.float64(source[at])


def _read_many(source: Pointer, at: int, lines: Any) -> Any:
    return convert(load(source, at, lines), filled(0.0))


def _write_one(sums: Pointer, at: int, value: Any, lines: Any) -> None:
    sums[at] = value


def _write_many(sums: Pointer, at: int, value: Any, lines: Any) -> None:
    store(sums, at, convert(value, sums), lines)


# Long windows are summed in float64: several lines in a vector, or one line if `lines` is None.
_read = select_by_types(lambda *given: given[-1] == types.none, _read_one, _read_many)
_write = select_by_types(lambda *given: given[-1] == types.none, _write_one, _write_many)


@inlined
def _sum_long_lines(
    source: Pointer, sums: Pointer, start: int, window: Window, lines: int | None, zero: Any
) -> None:
    """Each window is a suffix of one window-sized block plus a prefix of the next."""
    _, period, stride, behind, ahead = window
    stop = start + period
    first = start
    while first < stop:
        last = min(first + behind + ahead, stop - stride)
        running, at = zero, max(last - behind + stride, start)
        while at < min(first + ahead + stride, stop):
            running = running + _read(source, at, lines)
            at += stride
        at = last
        while at >= max(first, start + behind):
            running = running + _read(source, at - behind, lines)
            _write(sums, at, running, lines)
            at -= stride
        while at >= first:
            _write(sums, at, running, lines)
            at -= stride
        running, at = zero, first + stride
        while at <= last and first + stride + ahead < stop:
            if at + ahead < stop:
                running = running + _read(source, at + ahead, lines)
            _write(sums, at, _read(sums, at, lines) + running, lines)
            at += stride
        first = last + stride


@compiled
def sum_axis(source: Pointer, sums: Pointer, window: Window) -> None:
    """Store the sums of a window of any length."""
    size, period, stride, behind, ahead = window
    if behind + ahead < MAX_SHORT_WINDOW * stride and period < MAX_SHORT_PERIOD:
        for_each_sum(Source(source, NO_RING, False), window, 0, size, 0, _store_sums, sums)
        return
    for start in range(0, size, period):
        if stride == 1:  # a constant stride lets LLVM unroll the loops
            _sum_long_lines(source, sums, start, Window(size, period, 1, behind, ahead), None, 0.0)
        elif stride < _MIN_LINES_PER_VECTOR:
            for line in range(stride):
                _sum_long_lines(source, sums, start + line, window, None, 0.0)
        else:
            for line in range(0, stride, LANES):
                _sum_long_lines(source, sums, start + line, window, stride - line, filled(0.0))

"""The kernels for any window. Each tile, with its halo, is summed in scratch memory.

The core is the part of the output that a tile writes, and the box is the core with its halo.
A kernel computes a range of tiles, and returns False if some results need a repair in float64.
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
    load,
    pointer,
    prefetch,
    shifted,
    store,
)
from service.kernels.numba.simd import (
    LANES,
    Vector,
    compiled,
    convert,
    entry_point,
    inlined,
    is_finite,
    magnitude,
    where,
)
from service.kernels.numba.sums import Window, sum_axis

# Columns of the geometry table, which has a row for each axis.
LENGTH, STEP, BEFORE, AFTER, BEHIND, AHEAD = range(6)
# Offsets into the table that describes one tile: four starts and four sizes for each part.
BOX, CORE, START, SIZE = 0, 8, 0, 4
TILE_TABLE_BYTES = 16 * 8  # this table is at the start of a thread's scratch memory


@compiled
def _place_tile(number: int, geometry: Any, tile: Pointer) -> None:
    for axis in range(3, -1, -1):
        length, step = geometry[axis, LENGTH], geometry[axis, STEP]
        parts = (length + step - 1) // step
        start = number % parts * step
        stop = min(start + step, length)
        low = max(start - geometry[axis, BEFORE], 0)
        tile[BOX + START + axis] = low
        tile[BOX + SIZE + axis] = min(stop + geometry[axis, AFTER], length) - low
        tile[CORE + START + axis] = start
        tile[CORE + SIZE + axis] = stop - start
        number //= parts


@compiled
def _runs(geometry: Any, tile: Pointer, part: int) -> Any:
    """The count and length of the contiguous runs in the box or the core, and their first axis."""
    axis, run, runs = 3, tile[part + SIZE + 3], 1
    while axis > 0 and tile[part + SIZE + axis] == geometry[axis, LENGTH]:
        axis -= 1
        run *= tile[part + SIZE + axis]
    for outer in range(axis):
        runs *= tile[part + SIZE + outer]
    return runs, run, axis


@compiled
def _run_start(geometry: Any, tile: Pointer, part: int, first_axis: int, number: int) -> Any:
    """Where a run starts in the tensor, and in the box."""
    in_tensor, in_box, tensor_stride, box_stride = 0, 0, 1, 1
    for axis in range(3, -1, -1):
        at = tile[part + START + axis]
        if axis < first_axis:
            at += number % tile[part + SIZE + axis]
            number //= tile[part + SIZE + axis]
        in_tensor += at * tensor_stride
        in_box += (at - tile[BOX + START + axis]) * box_stride
        tensor_stride *= geometry[axis, LENGTH]
        box_stride *= tile[BOX + SIZE + axis]
    return in_tensor, in_box


@compiled
def _sum_region(
    values: Pointer, spare: Pointer, geometry: Any, tile: Pointer, mirrored: bool
) -> Any:
    """Sum along each windowed axis. Returns the buffer with the sums, then the other one."""
    size = 1
    for axis in range(4):
        size *= tile[BOX + SIZE + axis]
    period = size
    for axis in range(4):
        stride = period // tile[BOX + SIZE + axis]
        behind = min(geometry[axis, AHEAD if mirrored else BEHIND] * stride, period - stride)
        ahead = min(geometry[axis, BEHIND if mirrored else AHEAD] * stride, period - stride)
        if behind + ahead:
            sum_axis(values, spare, Window(size, period, stride, behind, ahead))
            values, spare = spare, values
        period = stride
    return values, spare


@compiled
def _core_is_finite(y: Pointer, geometry: Any, tile: Pointer) -> bool:
    finite = True
    runs, run, axis = _runs(geometry, tile, CORE)
    for number in range(runs):
        at, _ = _run_start(geometry, tile, CORE, axis, number)
        for i in range(0, run, LANES):
            finite &= is_finite(load(y, at + i, run - i), LANES)
    return finite


@compiled
def _square_box(x: Pointer, squares: Pointer, geometry: Any, tile: Pointer) -> None:
    runs, run, axis = _runs(geometry, tile, BOX)
    for number in range(runs):
        at, in_box = _run_start(geometry, tile, BOX, axis, number)
        for i in range(0, run, LANES):
            value = convert(load(x, at + i, run - i), squares)
            store(squares, in_box + i, value * value, run - i)


@inlined
def _write(y: Pointer, at: int, result: Vector, count: int, repair: bool) -> None:
    """Store results. A repair pass overwrites only the values that are not finite."""
    if repair:
        old = convert(load(y, at, count), result)
        result = where(magnitude(old) < np.inf, old, result)
    store(y, at, result, count)


@entry_point
def forward_tiles(
    addresses: Addresses,
    share: Share,
    element: Any,
    c: Constants,
    real: Any,
    geometry: Any,
    capacity: int,
    repair: bool,
) -> bool:
    x, y = pointer(addresses[0], element), pointer(addresses[2], element)
    tile = pointer(addresses[3], np.int64(0))
    squares = pointer(addresses[3] + TILE_TABLE_BYTES, real)
    finite = True
    for index in range(share[0], share[1]):
        _place_tile(index, geometry, tile)
        if repair and _core_is_finite(y, geometry, tile):
            continue
        _square_box(x, squares, geometry, tile)
        sums, _ = _sum_region(squares, shifted(squares, capacity), geometry, tile, False)
        runs, run, axis = _runs(geometry, tile, CORE)
        for number in range(runs):
            at, in_box = _run_start(geometry, tile, CORE, axis, number)
            for i in range(0, run, LANES):
                count = run - i
                prefetch(x, at + i + run)  # often the next tile's input
                power, accurate = inverse_power(load(sums, in_box + i, count), count, c)
                value = convert(load(x, at + i, count), power)
                _write(y, at + i, value * power, count, repair)
                finite &= accurate
    return finite


@entry_point
def gradient_tiles(
    addresses: Addresses,
    share: Share,
    element: Any,
    c: Constants,
    real: Any,
    geometry: Any,
    capacity: int,
    repair: bool,
) -> bool:
    x, g = pointer(addresses[0], element), pointer(addresses[1], element)
    y = pointer(addresses[2], element)
    tile = pointer(addresses[3], np.int64(0))
    squares = pointer(addresses[3] + TILE_TABLE_BYTES, real)
    leads = shifted(squares, 2 * capacity)
    finite = True
    for index in range(share[0], share[1]):
        _place_tile(index, geometry, tile)
        if repair and _core_is_finite(y, geometry, tile):
            continue
        _square_box(x, squares, geometry, tile)
        sums, spare = _sum_region(squares, shifted(squares, capacity), geometry, tile, False)
        runs, run, axis = _runs(geometry, tile, BOX)
        for number in range(runs):
            at, in_box = _run_start(geometry, tile, BOX, axis, number)
            for i in range(0, run, LANES):
                count = run - i
                total = load(sums, in_box + i, count)
                power, _ = inverse_power(total, count, c)
                value = convert(load(x, at + i, count), power)
                given = convert(load(g, at + i, count), power)
                store(leads, in_box + i, given * power, count)
                store(sums, in_box + i, gradient_term(total, power, value, given, c), count)
        sums, _ = _sum_region(sums, spare, geometry, tile, True)
        runs, run, axis = _runs(geometry, tile, CORE)
        for number in range(runs):
            at, in_box = _run_start(geometry, tile, CORE, axis, number)
            for i in range(0, run, LANES):
                count = run - i
                total, lead = load(sums, in_box + i, count), load(leads, in_box + i, count)
                value = convert(load(x, at + i, count), total)
                result, accurate = gradient_result(total, value, lead, count)
                _write(y, at + i, result, count, repair)
                finite &= accurate
    return finite

"""The Numba kernels. Each entry point computes a range of independent tiles without the GIL."""

from typing import Any

import numpy as np

from service.kernels.numba.intrinsics import (
    Pointer,
    compiled,
    divide_by_power,
    divide_by_usual_power,
    entry_point,
    f32,
    inlined,
    is_normal,
    like,
    load,
    pointer,
    shifted,
    single,
    store,
)

MAX_DIRECT_WINDOW = 16
STREAM_BLOCK = 512  # short enough that reading the next block overlaps writing this one
LANES = 256  # neighbouring lines that a long window sums together

# Columns of the geometry table, which has a row for each axis.
LENGTH, STEP, BEFORE, AFTER, BEHIND, AHEAD = range(6)
# Rows of the table that describes one tile.
BOX_START, BOX_SIZE, CORE_START, CORE_SIZE = range(4)


@inlined
def _aligned(memory: Any) -> Any:
    return (np.int64(memory.ctypes.data) + 63) & -64


@inlined
def _term(source: Pointer, index: int, squared: bool) -> Any:
    value = load(source, index)
    return value * value if squared else value


@inlined
def _add_taps(
    source: Pointer, sums: Pointer, count: int, stride: int, taps: int, squared: bool
) -> None:
    """sums[i] = source[i] + source[i + stride] + ..., several taps to a pass over `sums`."""
    if taps >= 5:
        done = 5
        for i in range(count):
            near = _term(source, i, squared) + _term(source, i + stride, squared)
            far = _term(source, i + 2 * stride, squared) + _term(source, i + 3 * stride, squared)
            sums[i] = near + far + _term(source, i + 4 * stride, squared)
    elif taps >= 3:
        done = 3
        for i in range(count):
            near = _term(source, i, squared) + _term(source, i + stride, squared)
            sums[i] = near + _term(source, i + 2 * stride, squared)
    else:
        done = 1
        for i in range(count):
            sums[i] = _term(source, i, squared)
    for tap in range(done, taps - 1, 2):
        pair = shifted(source, tap * stride)
        for i in range(count):
            sums[i] += _term(pair, i, squared) + _term(pair, i + stride, squared)
    if taps % 2 == 0:
        last = shifted(source, (taps - 1) * stride)
        for i in range(count):
            sums[i] += _term(last, i, squared)


@compiled
def _add_plain(source: Pointer, sums: Pointer, count: int, stride: int, taps: int) -> None:
    _add_taps(source, sums, count, stride, taps, False)


@compiled
def _sum_short(source: Pointer, sums: Pointer, sweep: Any) -> None:
    outer, length, inner, behind, ahead = sweep
    # One flat pass is right everywhere but near the ends of each line, which are then redone.
    interior = (outer * length - behind - ahead) * inner
    _add_plain(source, shifted(sums, behind * inner), interior, inner, behind + ahead + 1)
    for edge in range(min(length, behind + ahead)):
        at = edge if edge < behind or length <= behind + ahead else length - 1 - (edge - behind)
        low = max(at - behind, 0)
        taps = min(at + ahead + 1, length) - low
        for line in range(0, outer * length, length):
            start = shifted(source, (line + low) * inner)
            if inner == 1:
                total = start[0]
                for tap in range(1, taps):
                    total += start[tap]
                sums[line + at] = total
            else:
                _add_plain(start, shifted(sums, (line + at) * inner), inner, inner, taps)


@inlined
def _sum_long_lanes(
    source: Pointer, sums: Pointer, running: Pointer, lanes: int, stride: int, sweep: Any
) -> None:
    """Each window is a suffix of one window-sized block plus a prefix of the next."""
    _, length, _, behind, ahead = sweep
    for first in range(0, length, behind + ahead + 1):
        last = min(first + behind + ahead, length - 1)
        for i in range(lanes):
            running[i] = 0
        for at in range(max(last - behind + 1, 0), min(first + ahead + 1, length)):
            for i in range(lanes):
                running[i] += source[at * stride + i]
        for at in range(last, first - 1, -1):
            for i in range(lanes):
                if at >= behind:
                    running[i] += source[(at - behind) * stride + i]
                sums[at * stride + i] = running[i]
        if first + 1 + ahead >= length:
            continue
        for i in range(lanes):
            running[i] = 0
        for at in range(first + 1, last + 1):
            for i in range(lanes):
                if at + ahead < length:
                    running[i] += source[(at + ahead) * stride + i]
                sums[at * stride + i] += running[i]


@compiled
def _sum_long(source: Pointer, sums: Pointer, running: Pointer, sweep: Any) -> None:
    outer, length, inner, _, _ = sweep
    for line in range(0, outer * length * inner, length * inner):
        if inner == 1:
            _sum_long_lanes(shifted(source, line), shifted(sums, line), single(), 1, 1, sweep)
            continue
        for at in range(line, line + inner, LANES):
            lanes = min(LANES, line + inner - at)
            _sum_long_lanes(shifted(source, at), shifted(sums, at), running, lanes, inner, sweep)


@compiled
def _sum_region(
    values: Pointer, spare: Pointer, running: Pointer, geometry: Any, tile: Any, mirrored: Any
) -> Any:
    """Sum along each windowed axis. Returns the buffer with the sums, then the other one."""
    outer, inner = 1, _box_elements(tile)
    for axis in range(4):
        length = tile[BOX_SIZE, axis]
        inner //= length
        behind = min(geometry[axis, AHEAD if mirrored else BEHIND], length - 1)
        ahead = min(geometry[axis, BEHIND if mirrored else AHEAD], length - 1)
        if behind + ahead:
            sweep = (outer, length, inner, behind, ahead)
            if behind + ahead < MAX_DIRECT_WINDOW:
                _sum_short(values, spare, sweep)
            else:
                _sum_long(values, spare, running, sweep)
            values, spare = spare, values
        outer *= length
    return values, spare


@compiled
def _normalise(values: Pointer, sums: Pointer, out: Pointer, count: int, constants: Any) -> None:
    """out = values / (bias + scale * sums)^beta."""
    wide_scale, wide_beta, wide_bias, wide = constants
    scale, beta, bias = f32(wide_scale), f32(wide_beta), f32(wide_bias)
    if wide:
        for i in range(count):
            store(out, i, load(values, i) / (wide_bias + wide_scale * sums[i]) ** wide_beta)
        return
    all_normal = True
    if beta == 0.75:
        for i in range(count):
            d = bias + scale * f32(sums[i])
            all_normal &= is_normal(d)
            store(out, i, divide_by_usual_power(load(values, i), d))
    else:
        for i in range(count):
            d = bias + scale * f32(sums[i])
            all_normal &= is_normal(d)
            store(out, i, divide_by_power(load(values, i), d, beta))
    for i in range(0 if all_normal else count):
        d = bias + scale * f32(sums[i])
        if not is_normal(d):
            store(out, i, load(values, i) / np.float64(d) ** wide_beta)


@inlined
def _fused_row(x: Pointer, y: Pointer, count: int, stride: int, reach: int, constants: Any) -> Any:
    """A row whose whole window of 3 or 5 is there, in one loop, so that memory never pauses.

    Returns False if some D is not a normal number; the row must then be redone.
    """
    scale, beta, bias = f32(constants[0]), f32(constants[1]), f32(constants[2])
    all_normal = True
    if beta == 0.75:
        for i in range(count):
            d = bias + scale * _centred_sum(x, i, stride, reach)
            all_normal &= is_normal(d)
            store(y, i, divide_by_usual_power(load(x, i), d))
    else:
        for i in range(count):
            d = bias + scale * _centred_sum(x, i, stride, reach)
            all_normal &= is_normal(d)
            store(y, i, divide_by_power(load(x, i), d, beta))
    return all_normal


@inlined
def _centred_sum(x: Pointer, i: int, stride: int, reach: int) -> Any:
    total = _term(x, i - stride, True) + _term(x, i, True) + _term(x, i + stride, True)
    if reach == 2:
        total += _term(x, i - 2 * stride, True) + _term(x, i + 2 * stride, True)
    return total


@inlined
def _box_elements(tile: Any) -> Any:
    return tile[BOX_SIZE, 0] * tile[BOX_SIZE, 1] * tile[BOX_SIZE, 2] * tile[BOX_SIZE, 3]


@compiled
def _place_tile(number: int, geometry: Any, tile: Any) -> None:
    for axis in range(3, -1, -1):
        length, step = geometry[axis, LENGTH], geometry[axis, STEP]
        number, part = divmod(number, (length + step - 1) // step)
        start, stop = part * step, min(part * step + step, length)
        low = max(start - geometry[axis, BEFORE], 0)
        tile[BOX_START, axis] = low
        tile[BOX_SIZE, axis] = min(stop + geometry[axis, AFTER], length) - low
        tile[CORE_START, axis] = start
        tile[CORE_SIZE, axis] = stop - start


@compiled
def _runs(geometry: Any, tile: Any, part: int) -> Any:
    """The count and length of the contiguous runs in the box or the core, and their first axis."""
    axis, run, runs = 3, tile[part + 1, 3], 1
    while axis > 0 and tile[part + 1, axis] == geometry[axis, LENGTH]:
        axis -= 1
        run *= tile[part + 1, axis]
    for outer in range(axis):
        runs *= tile[part + 1, outer]
    return runs, run, axis


@compiled
def _run_start(geometry: Any, tile: Any, part: int, first_axis: Any, number: Any) -> Any:
    """Where a run starts in the tensor, and in the box."""
    in_tensor, in_box, tensor_stride, box_stride = 0, 0, 1, 1
    for axis in range(3, -1, -1):
        at = tile[part, axis]
        if axis < first_axis:
            number, step = divmod(number, tile[part + 1, axis])
            at += step
        in_tensor += at * tensor_stride
        in_box += (at - tile[BOX_START, axis]) * box_stride
        tensor_stride *= geometry[axis, LENGTH]
        box_stride *= tile[BOX_SIZE, axis]
    return in_tensor, in_box


@compiled
def _sum_squares(
    x: Pointer, values: Pointer, spare: Pointer, running: Pointer, geometry: Any, tile: Any
) -> Any:
    runs, run, axis = _runs(geometry, tile, BOX_START)
    for number in range(runs):
        in_tensor, in_box = _run_start(geometry, tile, BOX_START, axis, number)
        for i in range(run):
            value = like(values, load(x, in_tensor + i))
            values[in_box + i] = value * value
    return _sum_region(values, spare, running, geometry, tile, np.bool_(False))


@entry_point
def forward_tiles(
    addresses: Any, element: Any, real: Any, geometry: Any, constants: Any, memory: Any, share: Any
) -> None:
    x, y = pointer(addresses[0], element), pointer(addresses[2], element)
    first, last, capacity = share
    scratch = _aligned(memory)
    running = pointer(scratch, 0.0)
    values = pointer(scratch + 8 * LANES, real)
    tile = np.empty((4, 4), np.int64)
    for index in range(first, last):
        _place_tile(index, geometry, tile)
        sums, _ = _sum_squares(x, values, shifted(values, capacity), running, geometry, tile)
        runs, run, axis = _runs(geometry, tile, CORE_START)
        for number in range(runs):
            at, in_box = _run_start(geometry, tile, CORE_START, axis, number)
            _normalise(shifted(x, at), shifted(sums, in_box), shifted(y, at), run, constants)


@entry_point
def gradient_tiles(
    addresses: Any, element: Any, real: Any, geometry: Any, constants: Any, memory: Any, share: Any
) -> None:
    x, g = pointer(addresses[0], element), pointer(addresses[1], element)
    y = pointer(addresses[2], element)
    first, last, capacity = share
    scratch = _aligned(memory)
    scale, beta, bias, _ = constants
    running = pointer(scratch, 0.0)
    values = pointer(scratch + 8 * LANES, real)
    leads = shifted(values, 2 * capacity)
    tile = np.empty((4, 4), np.int64)
    for index in range(first, last):
        _place_tile(index, geometry, tile)
        sums, spare = _sum_squares(x, values, shifted(values, capacity), running, geometry, tile)
        runs, run, axis = _runs(geometry, tile, BOX_START)
        for number in range(runs):
            at, in_box = _run_start(geometry, tile, BOX_START, axis, number)
            terms, lead = shifted(sums, in_box), shifted(leads, in_box)
            _normalise(shifted(g, at), terms, lead, run, constants)
            for i in range(run):
                terms[i] = lead[i] * load(x, at + i) / (bias + scale * terms[i])
        sums, _ = _sum_region(sums, spare, running, geometry, tile, np.bool_(True))
        runs, run, axis = _runs(geometry, tile, CORE_START)
        for number in range(runs):
            at, in_box = _run_start(geometry, tile, CORE_START, axis, number)
            for i in range(run):
                pull = 2 * scale * beta * load(x, at + i) * sums[in_box + i]
                store(y, at + i, leads[in_box + i] - pull)


@entry_point
def forward_stream(
    addresses: Any, element: Any, real: Any, geometry: Any, constants: Any, memory: Any, share: Any
) -> None:
    """A short window along axis 2 alone. Taps are read in place, and memory is walked in order."""
    x, y = pointer(addresses[0], element), pointer(addresses[2], element)
    first, last, _ = share
    sums = pointer(_aligned(memory), real)
    length, inner = geometry[2, LENGTH], geometry[3, LENGTH]
    tile = np.empty((4, 4), np.int64)
    for index in range(first, last):
        _place_tile(index, geometry, tile)
        start, _ = _run_start(geometry, tile, CORE_START, np.int64(0), np.int64(0))
        for at in range(tile[CORE_START, 2], tile[CORE_START, 2] + tile[CORE_SIZE, 2]):
            before = min(geometry[2, BEHIND], at)
            taps = before + 1 + min(geometry[2, AHEAD], length - 1 - at)
            row, out, pixels = shifted(x, start), shifted(y, start), tile[CORE_SIZE, 3]
            if taps == 5 and before == 2:
                done = _fused_row(row, out, pixels, inner, 2, constants)
            else:
                done = (
                    taps == 3 and before == 1 and _fused_row(row, out, pixels, inner, 1, constants)
                )
            stop = start if done else start + pixels
            for block in range(start, stop, STREAM_BLOCK):
                count = min(STREAM_BLOCK, stop - block)
                _add_taps(shifted(x, block - before * inner), sums, count, inner, taps, True)
                _normalise(shifted(x, block), sums, shifted(y, block), count, constants)
            start += inner

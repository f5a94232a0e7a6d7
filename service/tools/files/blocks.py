"""Cuts N, C, H, W arrays into blocks, so that a file need not fit in memory."""

import math
from collections.abc import Sequence
from functools import lru_cache

from service.kernels.plan import Axis, axis_reach
from service.kernels.tiles import Block, Cut, blocks_of
from service.spec.arrays import Array, memory_order
from service.spec.parameters import Parameters

_MIN_CORE_PER_HALO = 4  # halos are computed twice, so keep them small compared with the core
_SMALL_ELEMENTS = 512


def cut(
    array: Array,
    parameters: Parameters,
    gradient: bool,
    elements: int,
    others: Sequence[Array] = (),
) -> list[Block]:
    """Cut `array` into blocks of about `elements` each, and list them in its memory order.

    Each block has long contiguous runs in `array` and in the `others`, whatever their axis orders.
    If blocks suited only one order, a file in another order would be read a few bytes at a time.
    """
    shape, whole = array.shape, _uncut_axes(array.shape, parameters, gradient)
    steps = [min(it.length, max(1, _MIN_CORE_PER_HALO * (it.before + it.after))) for it in whole]
    orders = [memory_order(each) for each in (array, *others)]
    while steps != list(shape):
        _, axis = min(_contiguous_run(order, steps, shape) for order in orders)
        fitting = elements * steps[axis] // math.prod(steps)
        if fitting <= steps[axis]:
            break
        steps[axis] = min(2 * steps[axis], fitting, shape[axis])
    blocks = blocks_of([each._replace(step=step) for each, step in zip(whole, steps, strict=True)])
    return sorted(blocks, key=lambda block: [block.core[axis].start for axis in orders[0]])


def _contiguous_run(
    order: Sequence[int], steps: Sequence[int], shape: Sequence[int]
) -> tuple[int, int]:
    """Return the length of a block's contiguous runs in this order, and the axis that ends them."""
    length = 1
    for axis in reversed(order):
        length *= steps[axis]
        if steps[axis] < shape[axis]:
            break
    return length, axis


@lru_cache(maxsize=64)  # a diagnosis tries many faults at one place
def around(
    index: tuple[int, ...], shape: tuple[int, ...], parameters: Parameters, gradient: bool
) -> Block:
    """Return a small block whose core starts at `index`. It is enough to expose most faults."""
    cuts, room = _uncut_axes(shape, parameters, gradient), _SMALL_ELEMENTS
    for axis, most in ((1, 16), (3, 16), (2, room), (0, room)):
        cuts[axis] = cuts[axis]._replace(step=min(shape[axis] - index[axis], most, room))
        room //= cuts[axis].step
    return Block(*zip(*map(Cut.span, cuts, index), strict=True))


def _uncut_axes(shape: Sequence[int], parameters: Parameters, gradient: bool) -> list[Cut]:
    axes = (Axis(length, *axis_reach(parameters, at, length)) for at, length in enumerate(shape))
    return [Cut.whole(axis, gradient) for axis in axes]

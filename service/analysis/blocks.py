"""Cuts N, C, H, W arrays into blocks, so that a file of any size fits in memory."""

import math
from collections.abc import Sequence
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from service.kernels.plan import axis_reach
from service.spec.arrays import Array, memory_order
from service.spec.parameters import Parameters

Box = tuple[slice, ...]

_MIN_CORE_PER_HALO = 4  # bounds the share of work that is done twice


class Block(NamedTuple):
    core: Box  # the results that this block gives
    box: Box  # the inputs that they depend on: the core and a halo round it
    core_in_box: Box


def cut(
    array: Array,
    parameters: Parameters,
    gradient: bool,
    elements: int,
    others: Sequence[Array] = (),
) -> list[Block]:
    """Cut `array` into blocks of about `elements` each, and list them in its memory order.

    Each has long unbroken runs in `array` and in the `others`, whatever their axis orders. Blocks
    that suited only one order would read a file in another a few bytes at a time.
    """
    shape, halos = array.shape, _halos(array.shape, parameters, gradient)
    steps = [min(shape[axis], max(1, _MIN_CORE_PER_HALO * sum(halos[axis]))) for axis in range(4)]
    orders = [memory_order(each) for each in (array, *others)]
    while steps != list(shape):
        _, axis = min(_run(order, steps, shape) for order in orders)
        fitting = elements * steps[axis] // math.prod(steps)
        if fitting <= steps[axis]:
            break
        steps[axis] = min(2 * steps[axis], fitting, shape[axis])
    starts = list(product(*(range(0, end, step) for end, step in zip(shape, steps, strict=True))))
    starts.sort(key=itemgetter(*orders[0]))
    return [_block(start, steps, halos) for start in starts]


def _run(order: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """The length of a block's unbroken runs in this order, and the axis that ends them."""
    length = 1
    for axis in reversed(order):
        length *= steps[axis]
        if steps[axis] < shape[axis]:
            break
    return length, axis


def around(
    index: Sequence[int], shape: Sequence[int], parameters: Parameters, gradient: bool
) -> Block:
    """Return the block whose core is the one element at `index`."""
    return _block(index, [1] * 4, _halos(shape, parameters, gradient))


def _halos(shape: Sequence[int], parameters: Parameters, gradient: bool) -> list[tuple[int, int]]:
    reaches = [axis_reach(parameters, axis, length) for axis, length in enumerate(shape)]
    # A gradient depends on its neighbours' windows too.
    return [(sum(each), sum(each)) for each in reaches] if gradient else reaches


def _block(starts: Sequence[int], steps: Sequence[int], halos: list[tuple[int, int]]) -> Block:
    slices = []
    for start, step, (before, after) in zip(starts, steps, halos, strict=True):
        low, stop = max(start - before, 0), start + step
        slices.append(
            (slice(start, stop), slice(low, stop + after), slice(start - low, stop - low))
        )
    return Block(*zip(*slices, strict=True))

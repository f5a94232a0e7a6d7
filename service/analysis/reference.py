"""The operator and its gradient in float64, which outputs are judged against."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from service.kernels.plan import axis_reach
from service.spec.arrays import Array
from service.spec.parameters import Parameters


class Flaws(NamedTuple):
    """Mistakes to imitate, so that a wrong output can be reproduced. The defaults are none."""

    # Divide Alpha by the number of elements that a window has inside the tensor. A gradient may
    # take that number from each neighbour's window, or from the element's own.
    shrinking_divisor: Literal["neighbours", "own"] | None = None
    # What storing a square, or a sum of squares, does to it.
    store_square: Callable[[Array], Array] = np.asarray
    store_sum: Callable[[Array], Array] = np.asarray


NO_FLAWS = Flaws()


def evaluate(
    inputs: Sequence[Array], parameters: Parameters, flaws: Flaws = NO_FLAWS
) -> tuple[Array, Array]:
    """Return the result for N, C, H, W inputs, and the magnitude that its error is relative to.

    A gradient's terms can cancel, so its magnitude is the sum of theirs.
    """
    reaches = [axis_reach(parameters, axis, length) for axis, length in enumerate(inputs[0].shape)]
    with np.errstate(all="ignore"):
        # Only float64 code keeps its parameters unrounded.
        precision = np.float64 if inputs[0].dtype.type is np.float64 else np.float32
        alpha, beta, bias = (
            float(precision(each)) for each in (parameters.alpha, parameters.beta, parameters.bias)
        )
        x, *gradient = (each.astype(np.float64, copy=False) for each in inputs)
        divisor = (
            _region_sums(np.ones_like(x), reaches)
            if flaws.shrinking_divisor
            else parameters.local_size
        )
        scale = alpha / divisor
        sums = flaws.store_sum(_region_sums(flaws.store_square(x * x), reaches))
        d = bias + flaws.store_sum(scale * sums)
        if not gradient:
            result = x / d**beta
            return result, np.abs(result)
        mirrored = [(ahead, behind) for behind, ahead in reaches]
        direct = gradient[0] / d**beta
        inner, outer = (scale, 1) if flaws.shrinking_divisor == "neighbours" else (1, scale)
        terms, factor = inner * direct * x / d, 2 * outer * beta * x
        return (
            direct - factor * _region_sums(terms, mirrored),
            np.abs(direct) + np.abs(factor) * _region_sums(np.abs(terms), mirrored),
        )


def _region_sums(values: Array, reaches: Sequence[tuple[int, int]]) -> Array:
    for axis, (behind, ahead) in enumerate(reaches):
        if behind or ahead:
            values = _window_sums(values.swapaxes(0, axis), behind, ahead).swapaxes(0, axis)
    return values


def _window_sums(values: Array, behind: int, ahead: int) -> Array:
    """Sum windows on the first axis. Nothing is subtracted, so a huge value spoils only its own."""
    length, window = len(values), behind + ahead + 1
    runs = np.zeros_like(values, shape=(length + window - 1, *values.shape[1:]))
    runs[behind : behind + length] = values
    total, start, run = np.zeros_like(values), 0, 1
    # `runs` holds sums of 1, 2, 4, ... neighbours, and the window's binary digits pick among them.
    while True:
        if window & run:
            total += runs[start : start + length]
            start += run
        if start == window:
            return total
        runs, run = runs[:-run] + runs[run:], 2 * run

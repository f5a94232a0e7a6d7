"""The operator and its gradient in float64, which outputs are judged against."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from service.spec.arrays import Array
from service.spec.parameters import Parameters


class ShortWindow(NamedTuple):
    """A loop over a window that leaves out the element at one end."""

    axes: Sequence[int] = ()
    end: int = 0  # 0 is the first element, and 1 the last
    clamped: bool = False  # whether the loop's bounds are clamped to the tensor before it loses one


class Flaws(NamedTuple):
    """Mistakes to imitate, so that a wrong output can be reproduced. The defaults are none."""

    # Divide Alpha by the number of elements that a window has inside the tensor. A gradient may
    # take that number from each neighbour's window, or from the element's own.
    shrinking_divisor: Literal["neighbours", "own"] | None = None
    # These are applied to each square and each sum, to imitate overflow or underflow.
    store_square: Callable[[Array], Array] = np.asarray
    store_sum: Callable[[Array], Array] = np.asarray
    # The loop that sums the squares, and a gradient's second loop over the neighbours.
    squares_window: ShortWindow = ShortWindow()
    neighbours_window: ShortWindow = ShortWindow()


NO_FLAWS = Flaws()


def evaluate(
    inputs: Sequence[Array], parameters: Parameters, flaws: Flaws = NO_FLAWS
) -> tuple[Array, Array]:
    """Return the result for N, C, H, W inputs, and the magnitude that its error is relative to.

    A gradient's terms can cancel, so its error is relative to the sum of their absolute values.
    """
    axes, reach = parameters.windowed_axes, parameters.reach
    with np.errstate(all="ignore"):
        # Round the parameters to float32, unless the input is float64.
        precision = np.float64 if inputs[0].dtype.type is np.float64 else np.float32
        alpha, beta, bias = (
            float(precision(each)) for each in (parameters.alpha, parameters.beta, parameters.bias)
        )
        x, *gradient = (each.astype(np.float64, copy=False) for each in inputs)
        divisor = (
            _region_sums(np.ones_like(x), axes, reach, flaws.squares_window)
            if flaws.shrinking_divisor
            else parameters.local_size
        )
        scale = alpha / divisor
        sums = _region_sums(flaws.store_square(x * x), axes, reach, flaws.squares_window)
        d = bias + flaws.store_sum(scale * flaws.store_sum(sums))
        if not gradient:
            result = x / d**beta
            return result, np.abs(result)
        mirrored = axes, reach[::-1], flaws.neighbours_window
        direct = gradient[0] / d**beta
        inner, outer = (scale, 1) if flaws.shrinking_divisor == "neighbours" else (1, scale)
        terms, factor = inner * direct * x / d, 2 * outer * beta * x
        return (
            direct - factor * _region_sums(terms, *mirrored),
            np.abs(direct) + np.abs(factor) * _region_sums(np.abs(terms), *mirrored),
        )


def _region_sums(
    values: Array, axes: Sequence[int], reach: Sequence[int], short: ShortWindow
) -> Array:
    for axis in axes:
        lines, ends = values.swapaxes(0, axis), list(reach)
        if axis in short.axes:
            ends[short.end] -= 1
            if short.clamped:
                lines = lines.copy()
                lines[-short.end] = 0
        behind, ahead = (min(each, len(lines) - 1) for each in ends)
        values = _window_sums(lines, behind, ahead).swapaxes(0, axis)
    return values


def _window_sums(values: Array, behind: int, ahead: int) -> Array:
    """Sum windows on axis 0. It never subtracts, so a huge value affects only its own windows."""
    length, window = len(values), behind + ahead + 1
    # The one spare element at each end lets `behind` or `ahead` be -1.
    padded = np.zeros_like(values, shape=(length + window + 1, *values.shape[1:]))
    padded[behind + 1 : behind + 1 + length] = values
    runs, total, start, run = padded[1:], np.zeros_like(values), 0, 1
    # `runs` holds the sums of 1, then 2, 4, ... neighbours. Add one for each set bit of `window`.
    while True:
        if window & run:
            total += runs[start : start + length]
            start += run
        if start == window:
            return total
        runs, run = runs[:-run] + runs[run:], 2 * run

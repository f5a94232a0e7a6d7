"""The operator and its gradient in float64, which outputs are judged against."""

from collections.abc import Sequence

import numpy as np

from service.kernels.plan import axis_reach
from service.spec.arrays import Array
from service.spec.parameters import Parameters, to_float32


def evaluate(inputs: Sequence[Array], parameters: Parameters) -> tuple[Array, Array]:
    """The result for N, C, H, W inputs, and the magnitude that its error is relative to.

    A gradient's terms can cancel, so its magnitude is the sum of theirs.
    """
    alpha, beta, bias = parameters.alpha, parameters.beta, parameters.bias
    if inputs[0].dtype.type is not np.float64:  # only float64 code keeps its parameters unrounded
        alpha, beta, bias = map(to_float32, (alpha, beta, bias))
    scale = alpha / parameters.local_size
    reaches = [axis_reach(parameters, axis, length) for axis, length in enumerate(inputs[0].shape)]
    with np.errstate(all="ignore"):
        x, *gradient = (each.astype(np.float64, copy=False) for each in inputs)
        d = bias + scale * _region_sums(x * x, reaches)
        if not gradient:
            result = x / d**beta
            return result, np.abs(result)
        mirrored = [(ahead, behind) for behind, ahead in reaches]
        direct = gradient[0] / d**beta
        terms, factor = direct * x / d, 2 * scale * beta * x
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
    """Along the first axis. Nothing is subtracted, so a huge value spoils only its own windows."""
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

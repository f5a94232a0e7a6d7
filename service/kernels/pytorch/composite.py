"""The operator and its gradient, composed of PyTorch's own operations.

These serve what the kernels cannot: other types and devices, higher derivatives, and ONNX export.
So they use only operations that every ONNX runtime has, and that keep a NaN in its own windows.
Tensors are (N, C, ...) across channels, and (N, C, H, W) for the other regions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from service.spec.parameters import Parameters


def compute(tensors: Sequence[Tensor], parameters: Parameters) -> Tensor:
    """The operator on x, or its gradient on x and g."""
    if len(tensors) == 2 and parameters.beta == 0:  # exact even where D is 0 or NaN
        return tensors[1].clone()
    # The 16-bit types are computed in float32, as in the kernels.
    wide = [it.float() if it.dtype in (torch.float16, torch.bfloat16) else it for it in tensors]
    behind, ahead = parameters.reach
    x, sums = wide[0], _region_sum(wide[0] * wide[0], parameters, behind, ahead)
    denominator = sums * (parameters.alpha / parameters.local_size) + parameters.bias
    result = wide[-1] / _power(denominator, parameters.beta)
    if len(tensors) == 2:
        # Mirrored: the sum is over the windows that hold an element.
        terms = _region_sum(result * x / denominator, parameters, ahead, behind)
        result = result - 2 * parameters.alpha * parameters.beta / parameters.local_size * x * terms
    return result.to(tensors[0].dtype)


def _power(base: Tensor, exponent: float) -> Tensor:
    """The usual exponents need only square roots, which take half the time of a power."""
    if exponent in (0.5, 0.75):
        root = base.sqrt()
        return root if exponent == 0.5 else root * root.sqrt()
    return base if exponent == 1 else base**exponent


def _region_sum(values: Tensor, parameters: Parameters, behind: int, ahead: int) -> Tensor:
    for axis in parameters.windowed_axes:
        length, before, after = values.shape[axis], behind, ahead
        if isinstance(length, int):  # a length that is being traced may change
            before, after = (min(reach, max(length - 1, 0)) for reach in (behind, ahead))
        if before or after:
            padding = (0, 0) * (values.dim() - 1 - axis) + (before, after)
            values = _window_sums(functional.pad(values, padding), axis, before + after + 1)
    return values


def _window_sums(padded: Tensor, axis: int, window: int) -> Tensor:
    """The sum of each `window` neighbours, from the sums of half as many."""
    if window == 1:
        return padded

    def cut(values: Tensor, start: int | None, stop: int | None) -> Tensor:
        return values[(*[slice(None)] * axis, slice(start, stop))]

    half, odd = window // 2, window % 2
    halves = _window_sums(padded, axis, half)
    sums = cut(halves, None, -half - odd) + cut(halves, half, -1 if odd else None)
    return sums + cut(padded, window - 1, None) if odd else sums

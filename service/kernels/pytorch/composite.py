"""The operator and its gradient, composed of PyTorch's own operations.

These serve what the kernels cannot: other types and devices, higher derivatives, and ONNX export.
So they use only operations that every ONNX runtime has, and that keep a NaN in its own windows.
Tensors are (N, C, ...) across channels, and (N, C, H, W) for the other regions.
"""

import torch
from torch import Tensor
from torch.nn import functional

from service.spec.parameters import Parameters


def forward(x: Tensor, parameters: Parameters) -> Tensor:
    wide = _widened(x)
    return (wide / _power(_denominator(wide, parameters), parameters.beta)).to(x.dtype)


def backward(x: Tensor, g: Tensor, parameters: Parameters) -> Tensor:
    if parameters.beta == 0:  # exact even where D is 0 or NaN
        return g.clone()
    wide = _widened(x)
    denominator = _denominator(wide, parameters)
    lead = _widened(g) / _power(denominator, parameters.beta)
    ahead, behind = parameters.reach  # mirrored: the sum is over the windows that hold an element
    terms = _region_sum(lead * wide / denominator, parameters, behind, ahead)
    slope = 2 * parameters.alpha * parameters.beta / parameters.local_size
    return (lead - slope * wide * terms).to(x.dtype)


def _widened(tensor: Tensor) -> Tensor:
    """The 16-bit types are computed in float32, as in the kernels."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _denominator(x: Tensor, parameters: Parameters) -> Tensor:
    behind, ahead = parameters.reach
    sums = _region_sum(x * x, parameters, behind, ahead)
    return sums * (parameters.alpha / parameters.local_size) + parameters.bias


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

"""The operator and its gradient, composed of PyTorch's own operations.

These serve what the kernels cannot: other types and devices, higher derivatives, and ONNX export.
Tensors are (N, C, ...) across channels, and (N, C, H, W) for the other regions.
"""

import torch
from torch import Tensor
from torch.nn import functional

from service.spec.parameters import Parameters


def forward(x: Tensor, parameters: Parameters) -> Tensor:
    wide = _widened(x)
    return (wide / _denominator(wide, parameters) ** parameters.beta).to(x.dtype)


def backward(x: Tensor, g: Tensor, parameters: Parameters) -> Tensor:
    if parameters.beta == 0:  # exact even where D is 0 or NaN
        return g.clone()
    wide = _widened(x)
    denominator = _denominator(wide, parameters)
    lead = _widened(g) / denominator**parameters.beta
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


def _region_sum(values: Tensor, parameters: Parameters, behind: int, ahead: int) -> Tensor:
    if any(isinstance(length, int) and length == 0 for length in values.shape):
        return values  # pooling refuses an empty axis
    for axis in parameters.windowed_axes:
        length, before, after = values.shape[axis], behind, ahead
        if isinstance(length, int):  # a length that is being traced may change
            before, after = min(behind, length - 1), min(ahead, length - 1)
        window = before + after + 1
        # Pooling sees (everything before the axis, 1, the axis, everything after it).
        columns = values.unsqueeze(-1).flatten(axis + 1).flatten(0, axis - 1).unsqueeze(1)
        padded = functional.pad(columns, (0, 0, before, after))
        values = (functional.avg_pool2d(padded, (window, 1), stride=1) * window).reshape_as(values)
    return values

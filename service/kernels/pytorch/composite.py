"""The operator and its gradient, composed of PyTorch's own operations in the portable form.

This handles what the kernels cannot: other types and devices, higher derivatives, and ONNX export.
Tensors are (N, C, ...) across channels, and (N, C, H, W) for the other regions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from service.kernels import portable
from service.spec.parameters import Parameters

_OPERATIONS = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Div": torch.div,
    "Sqrt": torch.sqrt,
    "Pow": torch.pow,
}


def compute(tensors: Sequence[Tensor], parameters: Parameters) -> Tensor:
    """The operator on x, or its gradient on x and g."""
    if len(tensors) == 2 and parameters.beta == 0:  # exact even where D is 0 or NaN
        return tensors[1].clone()
    # The 16-bit types are computed in float32, as in the kernels.
    wide = [it.float() if it.dtype in (torch.float16, torch.bfloat16) else it for it in tensors]
    x, builder = wide[0], _TensorBuilder(wide[0])
    reduced_d = builder.reduced_d(x, parameters)
    result = builder.divide_by_power(wide[-1], reduced_d, parameters)
    if len(tensors) == 2:
        size, alpha, beta, _ = parameters[:4]
        behind, ahead = parameters.reach
        # Sum over every window that contains an element. That swaps `behind` and `ahead`.
        terms = builder.region_sums(result * x / reduced_d, parameters, ahead, behind)
        result = result - 2 * alpha * beta / size / portable.reduction(parameters) * x * terms
    return result.to(tensors[0].dtype)


class _TensorBuilder(portable.Builder):
    def __init__(self, x: Tensor) -> None:
        # A size that is being traced is not an int, and may change.
        super().__init__([size if type(size) is int else None for size in x.shape])
        self._x = x

    def apply(self, op_type: str, *inputs: Any) -> Tensor:
        return _OPERATIONS[op_type](*inputs)

    def number(self, value: float) -> Any:
        # The dynamo exporter drops a step whose scalar is only close to 0 or 1, such as adding a
        # Bias of 1e-8. It keeps the step if the constant is a tensor instead.
        if min(abs(value), abs(value - 1)) < 1e-4 and value not in (0, 1):
            return self._x.new_full([1] * self._x.dim(), value)
        return value

    def pad(self, x: Tensor, axis: int, front: int, back: int) -> Tensor:
        return functional.pad(x, (0, 0) * (x.dim() - 1 - axis) + (front, back))

    def trim(self, x: Tensor, axis: int, front: int, back: int) -> Tensor:
        return x[(*[slice(None)] * axis, slice(front, -back or None))]

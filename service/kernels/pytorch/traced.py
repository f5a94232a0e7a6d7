"""A call of `service.kernels` that PyTorch intercepts: it becomes an operator, outside autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from service.errors import InvalidTensorError
from service.kernels import calls
from service.kernels.pytorch import operators
from service.spec.arrays import Array
from service.spec.layouts import check_rank
from service.spec.parameters import from_arguments


def call(
    inputs: Sequence[Array],
    out: Array | None,
    backend: str,
    local_size: int,
    options: Mapping[str, Any],
) -> Array:
    x = inputs[0]
    parameters, layout = from_arguments(local_size, options)
    if not isinstance(x, torch.Tensor):  # torch.compile must not follow NumPy into the kernels
        return _compute_untraced(inputs, out, parameters, layout, backend)
    if x.dtype not in operators.KERNEL_TYPES:
        raise InvalidTensorError(f"input: expected float32, float16 or bfloat16, found {x.dtype}")
    check_rank("input", x.dim(), layout)
    operators.check_alike("input_gradient", inputs[-1], x)
    if calls.cuts_a_gradient(inputs, out):
        _warn_while_tracing()
    result = operators.call_in_layout([each.detach() for each in inputs], parameters, layout)
    if out is None:
        return result
    operators.check_alike("out", out, x)
    with torch.no_grad():
        return out.copy_(result)


_compute_untraced = torch.compiler.disable(calls.compute)
# torch.compile runs such a function as it traces, where a warning would otherwise break the graph.
_warn_while_tracing = torch.compiler.assume_constant_result(lambda: calls.warn_of_cut_gradient())

"""Handles calls to `service.kernels` on PyTorch tensors, or from code that PyTorch is compiling."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from service.errors import InvalidTensorError
from service.kernels import in_process
from service.kernels.pytorch import direct, operators
from service.spec.arrays import INPUT_NAMES, Array, check_no_gradient
from service.spec.layouts import check_rank, check_shape
from service.spec.parameters import from_arguments, from_arguments_cached


def call(
    inputs: Sequence[Array],
    out: Array | None,
    backend: str,
    local_size: int,
    options: Mapping[str, Any],
) -> Array:
    """Go straight to the kernels if neither autograd nor a tracer needs to see the call."""
    given = inputs if out is None else (*inputs, out)
    if not (direct.is_intercepted(given) or operators.needs_gradient(given)):
        parameters, layout = from_arguments_cached(local_size, options)
        # With a depth axis and no `out`, fall through to `call_in_layout`, which merges D and H.
        if out is not None or "D" not in layout:
            return direct.compute_arrays(inputs, out, parameters, layout, backend)

    x, traced = inputs[0], torch.compiler.is_compiling() or torch.jit.is_tracing()
    parameters, layout = (from_arguments if traced else from_arguments_cached)(local_size, options)
    if not isinstance(x, Tensor):  # torch.compile must not follow NumPy into the kernels
        return torch.compiler.disable(in_process.compute)(inputs, out, parameters, layout, backend)
    if out is not None:
        for name, each in (*zip(INPUT_NAMES, inputs, strict=False), ("out", out)):
            if operators.needs_gradient([each]):  # torch.compile can follow this test
                check_no_gradient(name, each)
    if x.dtype not in direct.KERNEL_TYPES or x.layout != torch.strided or x.is_nested:
        raise InvalidTensorError(
            "input: expected a dense float32, float16 or bfloat16 tensor, "
            f"found {x.dtype} ({'nested' if x.is_nested else x.layout})"
        )
    check_rank("input", x.dim(), layout)
    # Skip these checks under a tracer: its sizes may be symbolic, and it needs no back end.
    if not direct.is_intercepted(()):
        check_shape("input", x.shape, layout)
        if x.is_cuda:
            in_process.load_interop(backend, x)
    operators.check_alike("input_gradient", inputs[-1], x)
    result = operators.call_in_layout(inputs, parameters, layout, backend)
    if out is None:
        return result
    operators.check_alike("out", out, x)
    return out.copy_(result)

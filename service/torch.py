"""Local Response Normalization as a differentiable PyTorch layer.

`replace(model)` puts it in place of PyTorch's own.
"""

from numbers import Integral, Real
from typing import Any, TypeVar, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from service.errors import InvalidTensorError
from service.kernels.pytorch import operators
from service.spec.layouts import check_rank
from service.spec.parameters import (
    FLOAT32_OVERFLOW,
    UINT_MAX,
    Options,
    Parameters,
    from_arguments,
    from_arguments_cached,
)

__all__ = ["LocalResponseNorm", "local_response_norm", "lrn", "replace"]

Model = TypeVar("Model", bound=nn.Module)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`torch.nn.functional.local_response_norm`, in one kernel each way.

    What the kernels do not take, such as float64 or a learned alpha, goes to PyTorch's function.
    """
    if not (_kernels_take_tensor(input) and _kernels_take_scalars(size, alpha, beta, k)):
        return functional.local_response_norm(input, size, alpha, beta, k)
    even_window: Any = "AHEAD" if size % 2 else "BEHIND"
    parameters = Parameters(int(size), float(alpha), float(beta), float(k), True, even_window)
    return operators.forward(input, parameters)


# torch.fx records the layer as one call to the function above.
torch.fx.wrap("local_response_norm")


class LocalResponseNorm(nn.LocalResponseNorm):  # type: ignore[misc]
    """`torch.nn.LocalResponseNorm`, in one kernel each way."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # a scripted model must run without Python
            return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
        else:  # noqa: RET505 (TorchScript skips only a branch that it knows to be dead)
            return local_response_norm(input, self.size, self.alpha, self.beta, self.k)


def lrn(input: Tensor, local_size: int, **options: Unpack[Options]) -> Tensor:
    """`service.kernels.lrn` with a gradient. It takes the same options, or a preset.

    >>> y = lrn(x, **presets.caffe(3, norm_region="WITHIN_CHANNEL"))
    """
    check = from_arguments if torch.compiler.is_compiling() else from_arguments_cached
    parameters, layout = check(local_size, options)
    if isinstance(input, torch.fx.Proxy):
        return input.tracer.create_proxy("call_function", lrn, (input, local_size), options)
    if not (isinstance(input, Tensor) and input.is_floating_point()):
        found = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise InvalidTensorError(f"input: expected a floating-point tensor, found {found}")
    check_rank("input", input.dim(), layout)
    return operators.call_in_layout([input], parameters, layout)


def replace(model: Model) -> Model:
    """Turn every `nn.LocalResponseNorm` in `model` into this module's, and return `model`.

    Each stays the same object, with its hooks. A subclass is left alone: it may compute otherwise.
    """
    for module in model.modules():
        if type(module) is nn.LocalResponseNorm:
            module.__class__ = LocalResponseNorm
    return model


def _kernels_take_tensor(input: Any) -> bool:
    if not isinstance(input, Tensor) or input.layout != torch.strided or input.is_nested:
        return False
    on_our_device = (input.is_cuda or input.is_cpu) and not operators.is_foreign(input)
    return bool(on_our_device and input.dtype in operators.KERNEL_TYPES and input.dim() >= 3)


def _kernels_take_scalars(size: Any, *coefficients: Any) -> bool:
    # The built-in types go first, since a test against an abstract one is slow.
    if not (isinstance(size, (int, Integral)) and 1 <= int(size) <= UINT_MAX):
        return False
    for value in coefficients:
        if not (isinstance(value, (float, Real)) and abs(float(value)) < FLOAT32_OVERFLOW):
            return False
    return True

"""Local Response Normalization as a differentiable PyTorch layer.

`replace(model)` swaps it in for PyTorch's own layer.
"""

import warnings
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, TypeVar, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from service.errors import InvalidTensorError
from service.kernels.pytorch import direct, operators
from service.spec.layouts import check_rank
from service.spec.parameters import (
    FLOAT32_OVERFLOW,
    UINT_MAX,
    Options,
    Parameters,
    from_arguments,
    from_arguments_cached,
)

__all__ = ["LocalResponseNorm", "local_response_norm", "lrn", "replace", "restore"]

Model = TypeVar("Model", bound=nn.Module)

_OTHER_LAYERS = (nn.LocalResponseNorm, nn.CrossMapLRN2d)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`torch.nn.functional.local_response_norm`, with one kernel forward and one backward.

    It falls back to PyTorch's function for what the kernels do not support, such as float64 or a
    learned alpha.

    >>> local_response_norm(torch.ones(1, 3, 1), 3, alpha=3, beta=1).flatten()
    tensor([0.3333, 0.2500, 0.3333])
    """
    parameters = _parameters(size, alpha, beta, k) if _kernels_support(input) else None
    if parameters is None:
        return functional.local_response_norm(input, size, alpha, beta, k)
    if input.dtype != torch.float32 and _autocast_widens(input):
        input = input.float()
    return operators.call((input,), parameters)


# torch.fx records the layer as one call to the function above.
torch.fx.wrap("local_response_norm")


class LocalResponseNorm(nn.LocalResponseNorm):  # type: ignore[misc]
    """`torch.nn.LocalResponseNorm`, with one kernel forward and one backward.

    >>> LocalResponseNorm(5)(torch.ones(8, 96, 55, 55)).shape
    torch.Size([8, 96, 55, 55])
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # a scripted model must run without Python
            return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
        else:  # noqa: RET505 (TorchScript skips only a branch that it knows to be dead)
            return local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{super().__repr__()}"  # so that print(model) shows ours


def lrn(input: Tensor, local_size: int, **options: Unpack[Options]) -> Tensor:
    """`service.kernels.lrn` for any floating-point tensor. It takes the same options, or a preset.

    The result has the input's type, under autocast too.

    >>> lrn(torch.ones(1, 3, 8, 8), **presets.caffe(3, norm_region="WITHIN_CHANNEL")).shape
    torch.Size([1, 3, 8, 8])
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

    Each layer is changed in place, so it keeps its hooks. A subclass or an `nn.CrossMapLRN2d` may
    compute something else, so it is left alone, and a warning names it.

    >>> replace(nn.Sequential(nn.ReLU(), nn.LocalResponseNorm(5)))[1]
    service.torch.LocalResponseNorm(5, alpha=0.0001, beta=0.75, k=1.0)
    """
    left = []
    for name, module in model.named_modules():
        if type(module) is nn.LocalResponseNorm:
            module.__class__ = LocalResponseNorm
        elif isinstance(module, _OTHER_LAYERS) and not isinstance(module, LocalResponseNorm):
            left.append(f"{name or 'the model'} ({type(module).__name__})")
    if left:
        message = f"replace left alone what may compute another function: {', '.join(left)}"
        warnings.warn(message, stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Undo `replace`, for a converter that knows only PyTorch's operators, and return `model`.

    >>> restore(nn.Sequential(nn.ReLU(), LocalResponseNorm(5)))[1]
    LocalResponseNorm(5, alpha=0.0001, beta=0.75, k=1.0)
    """
    for module in model.modules():
        if type(module) is LocalResponseNorm:
            module.__class__ = nn.LocalResponseNorm
    return model


def _kernels_support(input: Any) -> bool:
    if not isinstance(input, Tensor) or input.layout != torch.strided or input.is_nested:
        return False
    on_our_device = (input.is_cuda or input.is_cpu) and not operators.is_custom_subclass(input)
    return bool(on_our_device and input.dtype in direct.KERNEL_TYPES and input.dim() >= 3)


def _parameters(size: Any, alpha: Any, beta: Any, k: Any) -> Parameters | None:
    """Convert PyTorch's arguments to `Parameters`. Returns None if the kernels cannot take them."""
    # Cache only plain numbers, because the cache would keep a tensor and its graph alive.
    plain = type(size) is int and type(alpha) is type(beta) is float and type(k) in (float, int)
    convert = (
        _to_parameters_cached if plain and not torch.compiler.is_compiling() else _to_parameters
    )
    return convert(size, alpha, beta, k)


def _to_parameters(size: Any, alpha: Any, beta: Any, k: Any) -> Parameters | None:
    if not (isinstance(size, (int, Integral)) and 1 <= int(size) <= UINT_MAX):
        return None
    for value in (alpha, beta, k):
        if not (isinstance(value, (float, Real)) and abs(float(value)) < FLOAT32_OVERFLOW):
            return None
    even_window: Any = "AHEAD" if size % 2 else "BEHIND"
    return Parameters(int(size), float(alpha), float(beta), float(k), True, even_window)


_to_parameters_cached = lru_cache(maxsize=512)(_to_parameters)


def _autocast_widens(input: Tensor) -> bool:
    """Whether autocast makes PyTorch's function return float32 for this 16-bit input.

    On a GPU, autocast runs `pow` in float32. On a CPU it does that for `avg_pool3d`, which PyTorch
    uses for inputs with 4 or more dimensions.
    """
    if input.is_cuda:
        widens = torch.is_autocast_enabled("cuda")
    else:
        widens = torch.is_autocast_enabled("cpu") and input.dim() > 3
    return bool(widens and 0 not in input.shape)  # an empty input is returned as it is

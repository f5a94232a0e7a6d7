"""Registers `torch.ops.lrn_service.lrn` and `lrn_backward`.

Each takes its tensors, and then the fields of `Parameters`. Tensors are (N, C, ...) across
channels, and (N, C, H, W) for the other regions. Saved programs hold these names and schemas.
"""

import warnings
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack, to_dlpack

from service.errors import BackendUnavailableError, InvalidTensorError
from service.kernels.calls import compute, load_for_gpu_arrays, pytorch_intercepts
from service.kernels.pytorch import composite, onnx_export
from service.spec.data_types import DataType
from service.spec.layouts import NCHW, Layout
from service.spec.parameters import Parameters, from_arguments

KERNEL_TYPES = tuple(getattr(torch, each.dtype.name) for each in DataType)

_SCALARS = (
    "int local_size, float alpha, float beta, float bias, bool cross_channel, "
    "str even_window, str cross_channel_region"
)
# The kernels take any memory format, so torch.compile may keep the one that convolutions prefer.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)

# torch.library.custom_op would be shorter, but its wrappers cost more than the launch.
_library = torch.library.Library("lrn_service", "DEF")
_library.define(f"lrn(Tensor input, {_SCALARS}) -> Tensor", tags=_TAGS)
_library.define(
    f"lrn_backward(Tensor input, Tensor input_gradient, {_SCALARS}) -> Tensor", tags=_TAGS
)
lrn = torch.ops.lrn_service.lrn.default
lrn_backward = torch.ops.lrn_service.lrn_backward.default


def forward(x: Tensor, parameters: Parameters) -> Tensor:
    """Call `lrn`, or give an ONNX exporter the same function in a form that it knows."""
    if not _needs_dispatcher(x):  # two trips through it cost more than the launch
        return _compute([x], parameters)
    if is_foreign(x):
        return composite.forward(x, parameters)
    if onnx_export.is_running():
        return onnx_export.forward(x, parameters, lrn)
    return lrn(x, *parameters)


def _needs_dispatcher(x: Tensor) -> bool:
    """False in plain inference, where nothing but the caller sees the call."""
    return bool(
        pytorch_intercepts([x])
        or (x.requires_grad and torch.is_grad_enabled())
        or forward_ad._current_level >= 0
        or torch.overrides.has_torch_function_unary(x)
        or torch.autograd._profiler_enabled()
    )


def is_foreign(x: Tensor) -> bool:
    """Whether it is of a subclass, such as DTensor, that knows only PyTorch's own operators."""
    has_own_dispatch = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_own_dispatch and not isinstance(x, (FakeTensor, FunctionalTensor))


def backward(x: Tensor, g: Tensor, parameters: Parameters) -> Tensor:
    if is_foreign(x) or onnx_export.is_running():
        return composite.backward(x, g, parameters)
    return lrn_backward(x, g, *parameters)


def call_in_layout(tensors: Sequence[Tensor], parameters: Parameters, layout: Layout) -> Tensor:
    """`forward` on one tensor, or `backward` on two, whose axes `layout` names."""
    function: Any = forward if len(tensors) == 1 else backward
    if layout == NCHW:
        return function(*tensors, parameters)
    missing = [axis for axis in NCHW if axis not in layout]
    axes = [*layout, *missing]
    views = []
    for tensor in tensors:
        for _ in missing:
            tensor = tensor.unsqueeze(-1)
        views.append(tensor.permute([axes.index(axis) for axis in NCHW]))
    result = function(*views, parameters).permute([NCHW.index(axis) for axis in axes])
    for _ in missing:
        result = result.squeeze(-1)
    return result


def check_alike(name: str, tensor: Any, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidTensorError(f"{name}: expected a tensor, found {type(tensor).__name__}")
    # jit.trace would warn of a comparison between two shapes.
    same_shape = x.is_same_size(tensor) if torch.jit.is_tracing() else x.shape == tensor.shape
    if not same_shape or tensor.dtype != x.dtype or tensor.device != x.device:
        raise InvalidTensorError(
            f"{name}: expected {x.dtype} {tuple(x.shape)} on {x.device} like the input, "
            f"found {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )


# Computing


def _lrn(x: Tensor, *scalars: Any) -> Tensor:
    return _compute([x], _parameters(*scalars))


def _lrn_backward(x: Tensor, g: Tensor, *scalars: Any) -> Tensor:
    check_alike("input_gradient", g, x)
    return _compute([x, g], _parameters(*scalars))


@lru_cache(maxsize=512)
def _parameters(local_size: int, *others: Any) -> Parameters:
    """The scalars are checked here too, since they may come from a saved program."""
    return from_arguments(local_size, dict(zip(Parameters._fields[1:], others, strict=True)))[0]


def _compute(inputs: list[Tensor], parameters: Parameters) -> Tensor:
    """The result has the strides of `torch.empty_like(x)`, as `_fake` promises."""
    x = inputs[0]
    rank = x.dim()
    if rank != 4 and (rank < 3 or parameters.windowed_axes != (1,)):
        raise InvalidTensorError(f"input: expected 4 dimensions (N, C, H, W), found {rank}")
    if x.numel() == 0:
        return torch.empty_like(x)
    if x.dtype not in KERNEL_TYPES or not (_cuda_runs() if x.is_cuda else x.is_cpu):
        function: Any = composite.forward if len(inputs) == 1 else composite.backward
        return torch.empty_like(x).copy_(function(*inputs, parameters))
    if rank == 4 and x.is_cuda and x.stride() == inputs[-1].stride() and _is_packed(x):
        return compute(inputs, None, parameters, NCHW)
    out = torch.empty_like(x)
    strides = out.stride()
    operands = [
        each if each.stride() == strides else out.new_empty_strided(x.shape, strides).copy_(each)
        for each in (*inputs, out)
    ]
    if rank != 4:
        # In any order of the axes, dense memory is (all that is slower than C, C, all the rest).
        channels = x.shape[1]
        inner = strides[1] if channels > 1 else 1
        shape = (x.numel() // (channels * inner), channels, inner)
        operands = [each.as_strided(shape, (channels * inner, inner, 1)) for each in operands]
    if x.is_cpu:  # once NumPy has seen a storage, PyTorch refuses to resize or free it in place
        operands = [from_dlpack(to_dlpack(each.resolve_neg())) for each in operands]
    compute(operands[:-1], operands[-1], parameters, NCHW if rank == 4 else "NCW")
    return out


def _is_packed(x: Tensor) -> bool:
    return bool(x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))


@cache
def _cuda_runs() -> bool:
    try:
        load_for_gpu_arrays("auto")
    except BackendUnavailableError as error:
        warnings.warn(f"LRN uses PyTorch's slower operations, as {error}", stacklevel=2)
        return False
    return True


def _fake(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)


# Differentiating


class _Lrn(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, scalars: tuple[Any, ...]) -> Tensor:
        context.save_for_backward(x)
        context.scalars = scalars
        with torch._C._AutoDispatchBelowAutograd():
            return lrn(x, *scalars)

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor, None]:
        return lrn_backward(*context.saved_tensors, g, *context.scalars), None


# torch.library.register_autograd would drop forward-mode tangents silently, and refuse torch.func.
def _lrn_autograd(x: Tensor, *scalars: Any) -> Tensor:
    if type(x) is not Tensor and onnx_export.is_running():  # an exported program is being converted
        return onnx_export.forward(x, _parameters(*scalars), lrn)
    if _is_transformed(x):
        return composite.forward(x, _parameters(*scalars))
    if x.requires_grad and torch.is_grad_enabled():
        return _Lrn.apply(x, scalars)
    with torch._C._AutoDispatchBelowAutograd():
        return lrn(x, *scalars)


def _lrn_backward_autograd(x: Tensor, g: Tensor, *scalars: Any) -> Tensor:
    second_derivative = torch.is_grad_enabled() and (x.requires_grad or g.requires_grad)
    if second_derivative or _is_transformed(x) or _is_transformed(g):
        return composite.backward(x, g, _parameters(*scalars))
    with torch._C._AutoDispatchBelowAutograd():
        return lrn_backward(x, g, *scalars)


def _is_transformed(tensor: Tensor) -> bool:
    """Whether torch.func or forward mode is differentiating through this call."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _vmap(operator: Any, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    """Images are independent, so vmap's axis joins N."""
    count = len(arguments) - len(Parameters._fields)
    stacks = [
        tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(arguments[:count], in_dims, strict=False)
    ]
    result = operator(*(stack.flatten(0, 1) for stack in stacks), *arguments[count:])
    return result.unflatten(0, stacks[0].shape[:2]), 0


for _operator, _implementation, _autograd in (
    (lrn, _lrn, _lrn_autograd),
    (lrn_backward, _lrn_backward, _lrn_backward_autograd),
):
    _library.impl(_operator, _implementation, "CompositeExplicitAutograd")
    _library.impl(_operator, _autograd, "Autograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_vmap(_operator, partial(_vmap, _operator), lib=_library)

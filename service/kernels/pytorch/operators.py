"""Registers `torch.ops.lrn_service.lrn` and `lrn_backward`, and differentiates them.

Each takes its tensors, and then the fields of `Parameters`. Tensors are (N, C, ...) across
channels, and (N, C, H, W) for the other regions. Saved programs hold these names and schemas.

Only tracers, transforms and the profiler need to see these operators. Any other call skips them,
because PyTorch's dispatcher takes longer than a kernel's launch.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from service.errors import InvalidTensorError
from service.kernels import pytorch_internals
from service.kernels.pytorch import composite, direct, onnx_export
from service.spec.layouts import NCHW, Layout, without_depth
from service.spec.parameters import Parameters, from_arguments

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


def call(tensors: Sequence[Tensor], parameters: Parameters, backend: str = "auto") -> Tensor:
    """The operator on (x,), or its gradient on (x, g). Both are differentiable.

    It skips the dispatcher and autograd whenever nothing needs them.
    """
    gradient = len(tensors) == 2
    if (
        direct.is_intercepted(tensors)
        or has_torch_function(tensors)
        or pytorch_internals.profiler_is_on()
    ):
        if any(map(is_custom_subclass, tensors)) or onnx_export.needs_composite(tensors):
            return composite.compute(tensors, parameters)
        return (lrn_backward if gradient else lrn)(*tensors, *parameters)
    if needs_gradient(tensors):
        return (_LrnBackward if gradient else _Lrn).apply(*tensors, parameters, backend)
    return direct.compute(tensors, parameters, backend)


def needs_gradient(arrays: Sequence[Any]) -> bool:
    for each in arrays:
        if isinstance(each, Tensor) and each.requires_grad:
            return bool(torch.is_grad_enabled())
    return False


def is_custom_subclass(x: Tensor) -> bool:
    """Whether it is of a subclass, such as DTensor, that knows only PyTorch's own operators."""
    has_own_dispatch = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_own_dispatch and not isinstance(x, pytorch_internals.TRACED_TYPES)


def call_in_layout(
    tensors: Sequence[Tensor], parameters: Parameters, layout: Layout, backend: str = "auto"
) -> Tensor:
    """`call` on tensors whose axes `layout` names."""
    if layout == NCHW:
        return call(tensors, parameters, backend)
    if (at := layout.find("D")) >= 0:
        merged = [each.flatten(at, at + 1) for each in tensors]
        result = call_in_layout(merged, parameters, without_depth(layout), backend)
        return result.unflatten(at, tensors[0].shape[at : at + 2])
    missing = [axis for axis in NCHW if axis not in layout]
    axes = [*layout, *missing]
    views = []
    for tensor in tensors:
        for _ in missing:
            tensor = tensor.unsqueeze(-1)
        views.append(tensor.permute([axes.index(axis) for axis in NCHW]))
    result = call(views, parameters, backend).permute([NCHW.index(axis) for axis in axes])
    for _ in missing:
        result = result.squeeze(-1)
    return result


def check_alike(name: str, tensor: Any, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidTensorError(f"{name}: expected a tensor, found {type(tensor).__name__}")
    if tensor.layout != x.layout:
        raise InvalidTensorError(f"{name}: expected a dense tensor, found {tensor.layout}")
    # Under jit.trace, comparing two shapes with == would give a warning.
    same_shape = x.is_same_size(tensor) if torch.jit.is_tracing() else x.shape == tensor.shape
    if not same_shape or tensor.dtype != x.dtype or tensor.device != x.device:
        raise InvalidTensorError(
            f"{name}: expected {x.dtype} {tuple(x.shape)} on {x.device} like the input, "
            f"found {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )


# Differentiating


class _Lrn(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, parameters: Parameters, backend: str) -> Tensor:
        context.save_for_backward(x)
        context.settings = parameters, backend
        return call((x,), parameters, backend)  # grad mode is off here, so this does not recurse

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor, None, None]:
        (x,) = context.saved_tensors
        return call((x, g), *context.settings), None, None


class _LrnBackward(torch.autograd.Function):  # type: ignore[misc]
    """The kernels give the gradient's value, and the composed form gives its derivatives."""

    @staticmethod
    def forward(context: Any, x: Tensor, g: Tensor, parameters: Parameters, backend: str) -> Tensor:
        context.save_for_backward(x, g)
        context.parameters = parameters
        return call((x, g), parameters, backend)

    @staticmethod
    def backward(context: Any, h: Tensor) -> tuple[Tensor | None, ...]:
        keep_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Use new views, so that the two derivatives stay separate even if g depends on x.
            inputs = [
                (each if each.requires_grad else each.detach().requires_grad_()).view_as(each)
                for each in context.saved_tensors
            ]
            result = composite.compute(inputs, context.parameters)
        found = torch.autograd.grad(result, inputs, h, create_graph=keep_graph, allow_unused=True)
        return *found, None, None


# The operators' kernels, for each dispatch key


def _split(arguments: Sequence[Any]) -> tuple[Sequence[Tensor], Parameters]:
    """Split into tensors and parameters. Check both, because a saved program may be wrong."""
    count = len(arguments) - len(Parameters._fields)
    if count == 2:
        check_alike("input_gradient", arguments[1], arguments[0])
    return arguments[:count], _parameters(*arguments[count:])


@lru_cache(maxsize=512)
def _parameters(local_size: int, *others: Any) -> Parameters:
    return from_arguments(local_size, dict(zip(Parameters._fields[1:], others, strict=True)))[0]


def _compute(*arguments: Any) -> Tensor:
    return direct.compute(*_split(arguments))


def _fake(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)


# torch.library.register_autograd would drop forward-mode tangents silently, and refuse torch.func.
def _autograd(operator: Any, function: Any, *arguments: Any) -> Tensor:
    tensors, parameters = _split(arguments)
    if (
        pytorch_internals.below_autograd is None
        or pytorch_internals.transform_is_on()
        or any(map(pytorch_internals.has_tangent, tensors))
        # A program that was exported earlier is being converted.
        or (type(tensors[0]) is not Tensor and onnx_export.needs_composite(tensors))
    ):
        return composite.compute(tensors, parameters)
    if needs_gradient(tensors):
        return function.apply(*tensors, parameters, "auto")
    with pytorch_internals.below_autograd():
        return operator(*arguments)


def _vmap(operator: Any, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    """Run a whole batch in one call. Images are independent, so vmap's axis joins N."""
    count = len(arguments) - len(Parameters._fields)
    stacks = [
        tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(arguments[:count], in_dims, strict=False)
    ]
    result = operator(*(stack.flatten(0, 1) for stack in stacks), *arguments[count:])
    return result.unflatten(0, stacks[0].shape[:2]), 0


for _operator, _function in ((lrn, _Lrn), (lrn_backward, _LrnBackward)):
    _library.impl(_operator, _compute, "CompositeExplicitAutograd")
    _library.impl(_operator, partial(_autograd, _operator, _function), "Autograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_vmap(_operator, partial(_vmap, _operator), lib=_library)

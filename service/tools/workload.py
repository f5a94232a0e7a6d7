"""Reads a command's input tensors, and checks them against its parameters."""

import math
from typing import NamedTuple

from service.errors import InvalidTensorError
from service.spec.arrays import Array, order_of_strides
from service.spec.descriptor import Descriptor
from service.spec.layouts import NCHW, Layout, from_nchw, in_nchw_order, without_depth
from service.spec.parameters import Parameters
from service.tools.descriptors import Operator
from service.tools.files.tensors import Tensor, read_tensor
from service.tools.messages import UsageError


class Workload(NamedTuple):
    """The tensors that a command has read, and the parameters to apply to them."""

    parameters: Parameters
    layout: Layout  # the axis order of the files, except for files of raw bytes
    first: Tensor  # the input, with the axes that it has in its file
    names: list[str]  # the names of the inputs, as the user gave them
    inputs: list[Array]  # the input and any gradient, as N, C, H, W views
    descriptor: Descriptor | None  # None unless it fixes these tensors' sizes and type


def with_layout(operator: Operator, layout: Layout, only_raw_files: bool) -> Operator:
    """For each of the operator's tensors that has no Strides, fill in those of this layout."""
    descriptor = operator.descriptor
    sizes, given_strides = descriptor.input_tensor.sizes, descriptor.input_tensor.strides
    for axis, size in zip("HW", sizes[2:], strict=True):
        if size > 1 and axis not in layout:
            raise UsageError(f"--layout {layout} has no {axis}, and the sizes are {list(sizes)}")
    strides = strides_of(sizes, layout)
    if (
        given_strides
        and only_raw_files
        and _axis_order(sizes, given_strides) != _axis_order(sizes, strides)
    ):
        raise UsageError(
            f"--layout {layout} contradicts the descriptor's Strides, {list(given_strides)}"
        )
    fields = descriptor.normalised()
    for name in descriptor.tensor_names:
        fields[name].setdefault("Strides", strides)
    return operator._replace(descriptor=descriptor.parse(fields))


def strides_of(sizes: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    """The N, C, H and W strides of a tensor that is packed in this layout."""
    layout = without_depth(layout)
    shape = [sizes[NCHW.index(axis)] for axis in layout]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return in_nchw_order(strides, layout, math.prod(shape))


def _axis_order(sizes: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    return [axis for axis in order_of_strides(strides) if sizes[axis] > 1]


def from_files(
    x: str, gradient: str | None, parameters: Parameters, layout: Layout, operator: Operator | None
) -> Workload:
    """Read the input and any gradient, and check them against each other and the operator."""
    if operator and len(operator.descriptor.inputs) > 1 and not gradient:
        raise UsageError("the descriptor is the gradient's, so --gradient is needed")
    descriptor = operator.descriptor if operator and operator.sized else None
    first = read_tensor(x, descriptor.input_tensor if descriptor else None)
    inputs = [first.nchw(layout)]
    if operator and not first.is_raw:
        check_against(operator, first, layout)
        descriptor = descriptor if operator.layer is None else None
    if gradient:
        like = from_nchw(inputs[0], layout) if first.is_raw else first.array
        second = read_tensor(gradient, descriptor.tensors[-2] if descriptor else None, like)
        inputs.append(second.nchw(layout))
        check_sizes(second.name, inputs[1], inputs[0].shape, "the input")
    names = [x, gradient] if gradient else [x]
    return Workload(parameters, layout, first, names, inputs, descriptor)


def check_sizes(
    name: str, array: Array, sizes: tuple[int, ...], like: str, advice: str = ""
) -> None:
    if array.shape != sizes:
        raise InvalidTensorError(
            f"{name}: expected N, C, H, W to be {sizes} like {like}, found {array.shape}{advice}"
        )


def check_against(operator: Operator, x: Tensor, layout: Layout) -> None:
    """Check `x` against a descriptor's sizes and type, or against a model layer's channel count."""
    tensor, shape, view = operator.descriptor.input_tensor, x.array.shape, x.nchw(layout)
    channels = tensor.sizes[1] if operator.layer is None else operator.channels
    advice = "; --layout names other axis orders"
    if shape[-1] == channels != view.shape[1]:
        advice = f"; if the channels are last, give --layout {layout.replace('C', '')}C"
    if operator.layer is None:
        check_sizes(x.name, view, tensor.sizes, "the descriptor", advice)
        if (given := x.array.dtype.name) in ("float32", "float16") and given != tensor.dtype.name:
            raise InvalidTensorError(
                f"{x.name}: expected {tensor.dtype.name} like the descriptor, found {given}"
            )
    elif channels not in (None, view.shape[1]):
        raise InvalidTensorError(
            f"{x.name}: expected {channels} channels like the layer, "
            f"found {view.shape[1]} in {shape} as {layout}{advice}"
        )

"""What `run` and `compare` share: the flags that give parameters, and the inputs that they name."""

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

from service import presets
from service.cli.descriptor_files import Operator, read_operator
from service.cli.tensor_files import Tensor, is_raw, read_tensor
from service.cli.terminal import UsageError, argparse_type
from service.errors import InvalidTensorError
from service.spec.arrays import Array, order_of_strides
from service.spec.descriptor import Descriptor
from service.spec.layouts import NCHW, Layout, from_nchw, in_nchw_order, without_depth
from service.spec.parameters import OPTION_RULES, Parameters, from_arguments, scalar, window_size

TENSOR_HELP = ".npy, .npz, .pt, .safetensors, .pb or raw bytes; FILE:NAME picks one of several"
# The arguments that `add_arguments` adds.
FLAGS = ("gradient", "local_size", "preset", "descriptor", "layer", *OPTION_RULES)


class Workload(NamedTuple):
    """The tensors that a command has read, and the parameters to apply to them."""

    parameters: Parameters
    layout: Layout  # of the files that are not raw bytes
    first: Tensor
    inputs: list[Array]  # the input and any gradient, as N, C, H, W views
    descriptor: Descriptor | None  # None unless it fixes these tensors' sizes and type


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gradient",
        metavar="FILE",
        help="the gradient arriving from above, for the operator's gradient",
    )
    group = parser.add_argument_group("parameters, from flags, a preset or a descriptor file")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--local-size", "--size", type=argparse_type(window_size), metavar="N", help="the window"
    )
    source.add_argument(
        "--preset",
        nargs="+",
        metavar=("NAME", "ARGUMENT=VALUE"),
        help=f"a framework, with its own arguments: {', '.join(presets.__all__)}",
    )
    source.add_argument(
        "--descriptor",
        type=Path,
        metavar="FILE",
        help="a descriptor, or an ONNX, Caffe or DxDispatch model",
    )
    group.add_argument("--layer", metavar="NAME", help="which of the model's LRN layers")
    for name, metavar, description in (
        ("alpha", "X", "default 0.0001"),
        ("beta", "X", "default 0.75"),
        ("bias", "X", "default 1"),
        ("even_window", "SIDE", "AHEAD (default) or BEHIND"),
        ("cross_channel_region", "REGION", "CHANNELS (default) or VOLUME"),
        ("layout", "AXES", "the files' axes, such as NHWC, CHW or NCDHW (default NCHW)"),
    ):
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=argparse_type(OPTION_RULES[name]),
            metavar=metavar,
            help=description,
        )
    group.add_argument(
        "--cross-channel",
        action=argparse.BooleanOptionalAction,
        help="sum over channels (default), or over pixels",
    )


def named_operator(arguments: argparse.Namespace) -> Operator | None:
    """Read the operator that --descriptor and --layer name. --layout fills in missing Strides."""
    if arguments.descriptor is None:
        if arguments.layer is not None:
            raise UsageError("--layer needs --descriptor MODEL")
        return None
    operator = read_operator(arguments.descriptor, arguments.layer)
    files = [getattr(arguments, name, None) for name in ("input", "gradient", "output")]
    raw = [is_raw(each) for each in files if each]
    if not arguments.layout or not any(raw):
        return operator
    descriptor, layout = operator.descriptor, arguments.layout
    sizes, own = descriptor.input_tensor.sizes, descriptor.input_tensor.strides
    for axis, size in zip("HW", sizes[2:], strict=True):
        if size > 1 and axis not in layout:
            raise UsageError(f"--layout {layout} has no {axis}, and the sizes are {list(sizes)}")
    strides = strides_of(sizes, layout)
    if own and all(raw) and _axis_order(sizes, own) != _axis_order(sizes, strides):
        raise UsageError(f"--layout {layout} contradicts the descriptor's Strides, {list(own)}")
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


def from_flags(arguments: argparse.Namespace) -> Workload:
    """Read the parameters and the inputs that a command line gives."""
    operator = named_operator(arguments)
    options = _options(arguments, operator)
    parameters, layout = from_arguments(options.pop("local_size"), options)
    return from_files(arguments.input, arguments.gradient, parameters, layout, operator)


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
    return Workload(parameters, layout, first, inputs, descriptor)


def check_sizes(
    name: str, array: Array, sizes: tuple[int, ...], model: str, advice: str = ""
) -> None:
    if array.shape != sizes:
        raise InvalidTensorError(
            f"{name}: expected N, C, H, W to be {sizes} like {model}, found {array.shape}{advice}"
        )


def check_against(operator: Operator, x: Tensor, layout: Layout) -> None:
    """Check a descriptor's sizes and type, or only the channel count of a model's layer."""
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


def _options(arguments: argparse.Namespace, operator: Operator | None) -> dict[str, Any]:
    flags = {
        name: value for name in OPTION_RULES if (value := getattr(arguments, name)) is not None
    }
    if arguments.local_size:
        return {"local_size": arguments.local_size} | flags
    if not operator and not arguments.preset:
        raise UsageError("one of the arguments --local-size, --preset and --descriptor is required")
    if clashing := [name for name in flags if name != "layout"]:
        raise UsageError(f"--{clashing[0].replace('_', '-')} cannot join --preset or --descriptor")
    if operator:
        return operator.descriptor.parameters._asdict() | flags
    return _preset(arguments.layout, *arguments.preset) | flags


def _preset(layout: Layout | None, name: str, *assignments: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, equals, text in (each.partition("=") for each in assignments):
        if not equals or key in given:
            raise UsageError(f"--preset: expected each argument once, as name=value, found {key!r}")
        given[key] = scalar(text)
    try:
        return presets.from_name(name, given, layout)
    except TypeError as error:
        raise UsageError(f"--preset: {error}") from None

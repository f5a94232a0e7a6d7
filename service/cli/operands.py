"""Defines and reads the flags that give a command its parameters and its input tensors."""

import argparse
from pathlib import Path
from typing import Any

from service import presets
from service.cli.terminal import argparse_type
from service.spec.layouts import Layout
from service.spec.parameters import OPTION_RULES, from_arguments, scalar, window_size
from service.tools import workload
from service.tools.descriptors import Operator, read_operator
from service.tools.files.tensors import is_raw
from service.tools.messages import UsageError
from service.tools.workload import Workload

TENSOR_HELP = ".npy, .npz, .pt, .safetensors, .pb or raw bytes; FILE:NAME picks one of several"
# The arguments that `add_arguments` adds.
FLAGS = ("gradient", "local_size", "preset", "descriptor", "layer", *OPTION_RULES)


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
    return workload.with_layout(operator, arguments.layout, all(raw))


def from_flags(arguments: argparse.Namespace) -> Workload:
    """Read the parameters and the inputs that a command line gives."""
    operator = named_operator(arguments)
    options = _options(arguments, operator)
    parameters, layout = from_arguments(options.pop("local_size"), options)
    return workload.from_files(arguments.input, arguments.gradient, parameters, layout, operator)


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

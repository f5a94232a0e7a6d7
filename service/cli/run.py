"""Apply the operator or its gradient to a file, in process or on a server.

The input is a .npy file, or raw bytes that --descriptor describes; the output takes the same form.
Files of any length go through a few images at a time. With --url, LRN_API_KEY is sent if it is set.
Example: lrn run in.npy -o out.npy --preset pytorch size=5 k=2
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

from service import kernels, presets
from service.cli.check import read_descriptors
from service.cli.files import MappedFile, written_atomically
from service.cli.terminal import UsageError, argparse_type, progress_bar
from service.client import Client
from service.errors import InvalidDescriptorError
from service.kernels.registry import BackendName
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.descriptor import Descriptor
from service.spec.layouts import as_nchw
from service.spec.parameters import OPTION_RULES, scalar, window_size
from service.spec.tensor_descriptor import TensorDescriptor
from service.wire import binary, npy

_SLAB_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a .npy file, or raw bytes")
    parser.add_argument("-o", "--output", type=Path, required=True, help="replaced only on success")
    parser.add_argument(
        "--gradient",
        type=Path,
        metavar="FILE",
        help="the gradient arriving from above: compute the operator's gradient",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a running service; by default the work is done in process")
    where.add_argument(
        "--backend", choices=get_args(BackendName), help="for work in process (default auto)"
    )

    group = parser.add_argument_group("parameters, from flags, a preset or a descriptor file")
    source = group.add_mutually_exclusive_group(required=True)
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
        "--descriptor", type=Path, metavar="FILE", help="a descriptor, or a model with one"
    )
    for name, metavar, description in (
        ("alpha", "X", "default 0.0001"),
        ("beta", "X", "default 0.75"),
        ("bias", "X", "default 1"),
        ("even_window", "SIDE", "AHEAD (default) or BEHIND"),
        ("cross_channel_region", "REGION", "CHANNELS (default) or VOLUME"),
        ("layout", "ORDER", "the .npy file's axes: NCHW (default) or NHWC"),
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


def execute(arguments: argparse.Namespace) -> int:
    descriptor = _only_descriptor(arguments.descriptor) if arguments.descriptor else None
    options = _options(arguments, descriptor)
    files = [MappedFile(path) for path in (arguments.input, arguments.gradient) if path]
    raw = None if files[0].is_npy else descriptor
    if descriptor and len(descriptor.inputs) > len(files):
        raise UsageError("the descriptor is the gradient's, so --gradient is needed")
    inputs = _raw_inputs(files, raw) if raw else _npy_inputs(files, descriptor, options)
    first = inputs[0]
    for file, array in zip(files, inputs, strict=True):
        arrays.check_alike(file.name, array, first)
    start = b"" if raw else npy.write_header(first.dtype.newbyteorder("<"), first.shape)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the temporary file goes
    with (
        _operator(arguments) as operate,
        written_atomically(
            arguments.output, raw.output.length if raw else len(start) + first.nbytes
        ) as output,
        progress_bar("image") as report,
    ):
        output.memory[: len(start)] = start
        out = raw.output.view(output.memory) if raw else output.npy_array()
        step = max(1, _SLAB_BYTES // first[0].nbytes)
        for at in range(0, len(first), step):
            operate(
                *(array[at : at + step] for array in inputs), out=out[at : at + step], **options
            )
            for file in (*files, output):
                file.release_pages()
            report(min(at + step, len(first)), len(first))
    return 0


@contextmanager
def _operator(arguments: argparse.Namespace) -> Iterator[Callable[..., Array]]:
    name = "lrn_grad" if arguments.gradient else "lrn"
    if arguments.url is None:
        yield partial(getattr(kernels, name), backend=arguments.backend or "auto")
        return
    try:
        client = Client(arguments.url, api_key=os.environ.get("LRN_API_KEY"))
    except ValueError as error:
        raise UsageError(str(error)) from None
    with client:
        yield getattr(client, name)


def _only_descriptor(path: Path) -> Descriptor:
    first, *others = (found := read_descriptors(path)).values()
    if others:
        raise InvalidDescriptorError(f"{path}: expected one LRN operator, found {list(found)}")
    return first


def _options(arguments: argparse.Namespace, descriptor: Descriptor | None) -> dict[str, Any]:
    flags = {
        name: value for name in OPTION_RULES if (value := getattr(arguments, name)) is not None
    }
    if arguments.local_size:
        return {"local_size": arguments.local_size} | flags
    if clashing := [name for name in flags if name != "layout"]:
        raise UsageError(f"--{clashing[0].replace('_', '-')} cannot join --preset or --descriptor")
    return (descriptor.parameters._asdict() if descriptor else _preset(*arguments.preset)) | flags


def _preset(name: str, *assignments: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, equals, text in (each.partition("=") for each in assignments):
        if not equals or key in given:
            raise UsageError(f"--preset: expected each argument once, as name=value, found {key!r}")
        given[key] = scalar(text)
    try:
        return dict(presets.from_name(name, given))
    except TypeError as error:
        raise UsageError(f"--preset: {error}") from None


def _raw_inputs(files: list[MappedFile], descriptor: Descriptor) -> list[Array]:
    tensors: list[TensorDescriptor] = [*descriptor.inputs.values(), descriptor.input_tensor]
    for file, tensor in zip(files, tensors, strict=False):
        binary.offsets({file.name: tensor}, len(file.memory))
    return [tensor.view(file.memory) for file, tensor in zip(files, tensors, strict=False)]


def _npy_inputs(
    files: list[MappedFile], descriptor: Descriptor | None, options: dict[str, Any]
) -> list[Array]:
    inputs = [file.npy_array() for file in files]
    if descriptor:
        nchw = as_nchw(inputs[0], options.get("layout", "NCHW"))
        arrays.check_alike(files[0].name, nchw, descriptor.input_tensor.outline(), "the descriptor")
    return inputs

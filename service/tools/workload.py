"""The parameters and input tensors that a command is given, and the file of their result."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from service import kernels, presets
from service.cli.terminal import UsageError, argparse_type
from service.errors import InvalidTensorError
from service.spec.arrays import Array, memory_order, order_of_strides
from service.spec.descriptor import Descriptor
from service.spec.layouts import NCHW, Layout, as_nchw, from_nchw, in_nchw_order, without_depth
from service.spec.parameters import OPTION_RULES, Parameters, from_arguments, scalar, window_size
from service.tools.descriptors import Operator, read_operator
from service.tools.files import blocks, file_arrays
from service.tools.files.outputs import check_output
from service.tools.files.tensors import READERS, Tensor, file_of, is_raw, read_tensor
from service.tools.models.reading import weights_files
from service.tools.progress import with_bar
from service.wire import npy

TENSOR_HELP = ".npy, .npz, .pt, .safetensors, .pb or raw bytes; FILE:NAME picks one of several"
# The arguments that `add_arguments` adds.
FLAGS = ("gradient", "local_size", "preset", "descriptor", "layer", *OPTION_RULES)

LrnFunction = Callable[..., Array]

_BLOCK_BYTES = 8 << 20
_TRANSPOSING_FACTOR = 3  # a block needs more elements to have long runs in two axis orders
_OTHER_FORMATS = (*READERS, ".json", ".onnx", ".prototxt", ".caffemodel", ".onnx.data")
# How checkpoints begin, whatever their names: a zip archive, PyTorch's older format, and HDF5.
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a", b"\x89HDF")
# Rounding a tiny value to float32 loses digits. Magnified up to this much, the error stays below
# float32's smallest normal number.
_MAX_HARMLESS_GAIN = 2.0**23
# NumPy computes this many float32 elements in about the time that Numba takes to load.
_MIN_ELEMENTS_FOR_NUMBA = 1 << 28
# How many times as long NumPy takes for each element of a gradient, and of a float16 tensor.
_GRADIENT_COST, _FLOAT16_COST = 8, 3


class Workload(NamedTuple):
    """The tensors that a command has read, and the parameters to apply to them."""

    parameters: Parameters
    layout: Layout  # of the files that are not raw bytes
    first: Tensor
    names: list[str]  # of the inputs, as the user gave them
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
    names = [x, gradient] if gradient else [x]
    return Workload(parameters, layout, first, names, inputs, descriptor)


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


def check_result_path(name: str, descriptor: Path | None, sources: list[Path]) -> None:
    """Refuse an output that is named as another format, or would replace a model or checkpoint."""
    target = check_output(name)
    for each in (file_of(name), target):
        if each.name.lower().endswith(_OTHER_FORMATS):
            raise UsageError(
                f"--output: the result is a .npy file or raw bytes, so do not name it {each}"
            )
    if not target.exists():
        return
    keep = [each for each in sources if each.suffix.lower() in READERS]
    if descriptor:
        keep += [descriptor, *weights_files(descriptor)]
    check_output(name, keep)
    with suppress(PermissionError), target.open("rb") as file:
        if file.read(4) in _CHECKPOINT_STARTS:
            raise UsageError(f"--output: {name} is an archive or a checkpoint, not a tensor")


def check_result_type(work: Workload, name: str) -> None:
    """Refuse a name that suggests the wrong format, or a result that would narrow an input."""
    target = Path(name)
    suffix = target.suffix.lower()
    if work.first.is_raw and suffix == ".npy":
        raise UsageError("--output: the result is raw bytes like the input, so do not name it .npy")
    if not work.first.is_raw and suffix not in (".npy", ""):
        raise UsageError(
            f"--output: the result is a .npy file with a header, so name it .npy and not {suffix}"
        )
    for source, array in zip(work.names, work.inputs, strict=True):
        if array.dtype.name == "float64" and target.exists() and target.samefile(file_of(source)):
            raise UsageError(f"--output: a float32 result would replace the float64 input {source}")


def in_process(work: Workload, backend: str) -> LrnFunction:
    """Return `lrn` or `lrn_grad`. For "auto", it uses NumPy unless Numba would repay its loading.

    The choice ignores what is in the kernel cache, so that a file always gives the same bytes.
    """
    x, is_gradient = work.inputs[0], len(work.inputs) > 1
    cost = _GRADIENT_COST if is_gradient else _FLOAT16_COST if x.dtype.name == "float16" else 1
    if backend == "auto" and cost * x.size < _MIN_ELEMENTS_FOR_NUMBA:
        backend = "numpy"
    function: LrnFunction = kernels.lrn_grad if is_gradient else kernels.lrn
    return partial(function, backend=backend)


def write_result(work: Workload, operate: LrnFunction, file: BinaryIO) -> list[str]:
    """Compute into the file. Returns the names of the input types that had to be converted."""
    inputs = list(zip(work.names, work.inputs, strict=True))
    dtype = _working_type(work.inputs[0])
    for name, array in inputs:
        if _working_type(array) != dtype:
            raise InvalidTensorError(
                f"{name}: expected {dtype.name} like the input, found {array.dtype.name}"
            )
    out = _output_array(file, work, dtype)
    elements = _BLOCK_BYTES // dtype.itemsize
    if any(memory_order(each) != memory_order(out) for each in work.inputs):
        elements *= _TRANSPOSING_FACTOR
    parts = blocks.cut(out, work.parameters, len(inputs) > 1, elements, work.inputs)
    for block in with_bar(parts, "block"):
        arrays = [_read(name, each[block.box], dtype, work.parameters) for name, each in inputs]
        result = operate(*arrays, **work.parameters._asdict())
        file_arrays.write(out[block.core], result[block.core_in_box])
        del arrays, result  # before the next block is read
    for array in (out, *work.inputs):  # Windows cannot replace a file that is mapped
        file_arrays.close(array)
    return sorted({each.dtype.name for each in work.inputs} - {dtype.name})


def _working_type(array: Array) -> np.dtype[Any]:
    return np.dtype("<f2" if array.dtype.name == "float16" else "<f4")


def _read(name: str, array: Array, dtype: np.dtype[Any], parameters: Parameters) -> Array:
    """Read a block as `dtype`. Refuses float64 values whose loss would spoil the result."""
    try:
        with np.errstate(over="raise", under="raise" if _magnifies(parameters) else "ignore"):
            return file_arrays.read(array, dtype)
    except FloatingPointError as error:
        problem = "large" if "overflow" in str(error) else "small, with these parameters,"
        raise InvalidTensorError(
            f"{name}: a float64 value is too {problem} to compute in float32"
        ) from None


def _magnifies(parameters: Parameters) -> bool:
    """Whether a tiny input can give a result that is not tiny. The gain is at most bias^-beta."""
    if parameters.bias <= 0 or min(parameters.alpha, parameters.beta) < 0:
        return True
    return -parameters.beta * math.log(parameters.bias) > math.log(_MAX_HARMLESS_GAIN)


def _output_array(file: BinaryIO, work: Workload, dtype: np.dtype[Any]) -> Array:
    """Give the file its length and any header, and return its elements as an N, C, H, W view."""
    if work.first.is_raw and work.descriptor:
        return work.descriptor.output.view(_allocate(file, work.descriptor.output.length))
    x = work.first.array
    header = npy.write_header(dtype, x.shape)
    file.write(header)
    memory = _allocate(file, len(header) + x.size * dtype.itemsize)
    return as_nchw(np.ndarray(x.shape, dtype, memory, len(header)), work.layout)


def _allocate(file: BinaryIO, size: int) -> file_arrays.MappedFile:
    file.truncate(size)
    if hasattr(os, "posix_fallocate"):  # a full disk then fails before the work
        os.posix_fallocate(file.fileno(), 0, size)
    return file_arrays.MappedFile(file, "the output")

"""Apply the operator or its gradient to a file, in process or on a server.

The output is a .npy file, or raw bytes if the input is. Files of any length go through a block at
a time. With --url, LRN_API_KEY is sent if it is set.
Example: lrn run in.npy -o out.npy --preset pytorch size=5 k=2
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np

from service import kernels
from service.analysis import blocks, file_arrays
from service.analysis.progress import with_bar
from service.cli import workload
from service.cli.descriptor_files import weights_files
from service.cli.files import unchanged
from service.cli.outputs import check_output, replacing
from service.cli.tensor_files import READERS, file_of
from service.cli.terminal import UsageError, argparse_type, print_lines
from service.errors import InvalidSettingError, InvalidTensorError, UnauthorizedError
from service.kernels import threads
from service.kernels.registry import BackendName
from service.spec.arrays import Array, memory_order
from service.spec.layouts import as_nchw
from service.spec.parameters import Parameters, whole_number
from service.wire import npy

_BLOCK_BYTES = 8 << 20
_TRANSPOSING_FACTOR = 3  # a block needs more elements to have long runs in two axis orders
_OTHER_FORMATS = (*READERS, ".json", ".onnx", ".prototxt", ".caffemodel", ".onnx.data")
# How checkpoints begin, whatever their names: a zip archive, PyTorch's older format, and HDF5.
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a", b"\x89HDF")
# Rounding a tiny value to float32 loses digits. Magnified up to this much, the error stays below
# float32's smallest normal number.
_MAX_HARMLESS_GAIN = 2.0**23


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=workload.TENSOR_HELP)
    parser.add_argument(
        "-o", "--output", dest="result", metavar="FILE", required=True, help="replaced on success"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="a running service; by default the work is done in process")
    where.add_argument(
        "--backend", choices=get_args(BackendName), help="for work in process (default auto)"
    )
    parser.add_argument(
        "--threads",
        type=argparse_type(lambda value: whole_number(value, 1, threads.MAX_THREADS)),
        metavar="N",
        help="the most threads on the CPU (default LRN_THREADS, OMP_NUM_THREADS or every core)",
    )
    workload.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.threads and (arguments.url or arguments.backend == "cuda"):
        raise UsageError("--threads is for work on this CPU, so it cannot join --url or cuda")
    sources = [file_of(each) for each in (arguments.input, arguments.gradient) if each]
    _check_output(arguments.result, arguments.descriptor, sources)
    with (
        _lrn_function(arguments) as operate,
        replacing(arguments.result) as [file],
        unchanged(sources),
    ):
        converted = _write_result(arguments, operate, file)
    if converted:
        note = f"lrn: {' and '.join(converted)} was computed and saved in float32"
        print_lines(note, file=sys.stderr)
    return 0


def _check_output(name: str, descriptor: Path | None, sources: list[Path]) -> None:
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


def _write_result(
    arguments: argparse.Namespace, operate: Callable[..., Array], file: BinaryIO
) -> list[str]:
    """Compute into the file. Returns the names of the input types that had to be converted."""
    work = workload.from_flags(arguments)
    if work.first.is_raw and Path(arguments.result).suffix.lower() == ".npy":
        raise UsageError("--output: the result is raw bytes like the input, so do not name it .npy")
    inputs = list(zip((arguments.input, arguments.gradient), work.inputs, strict=False))
    dtype = _working_type(work.inputs[0])
    for name, array in inputs:
        if _working_type(array) != dtype:
            raise InvalidTensorError(
                f"{name}: expected {dtype.name} like the input, found {array.dtype.name}"
            )
        target = Path(arguments.result)
        if array.itemsize > dtype.itemsize and target.exists() and target.samefile(file_of(name)):
            raise UsageError(f"--output: a float32 result would replace the float64 input {name}")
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


def _output_array(file: BinaryIO, work: workload.Workload, dtype: np.dtype[Any]) -> Array:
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


@contextmanager
def _lrn_function(arguments: argparse.Namespace) -> Iterator[Callable[..., Array]]:
    """Yield `lrn` or `lrn_grad`, of this process or of the server."""
    name = "lrn_grad" if arguments.gradient else "lrn"
    if arguments.url is None:
        threads.set_thread_count(arguments.threads)
        try:
            threads.thread_count()  # it checks LRN_THREADS
        except ValueError as error:
            raise UsageError(str(error)) from None
        yield partial(getattr(kernels, name), backend=arguments.backend or "auto")
        return
    from service.client import Client  # httpx is slow to import

    key = os.environ.get("LRN_API_KEY")
    try:
        client = Client(arguments.url, api_key=key)
    except InvalidSettingError as error:
        raise UsageError(error.detail.replace("api_key", "LRN_API_KEY")) from None
    try:
        with client:
            yield getattr(client, name)
    except UnauthorizedError:
        problem = "refused the key in LRN_API_KEY" if key else "needs a key; set LRN_API_KEY"
        raise UnauthorizedError(f"the server {problem}") from None

"""Computes the operator on files, a block at a time, and decides where the result may go."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from service import kernels
from service.errors import InvalidTensorError
from service.spec.arrays import Array, memory_order
from service.spec.layouts import as_nchw
from service.spec.parameters import Parameters
from service.tools.files import blocks, file_arrays
from service.tools.files.outputs import check_output
from service.tools.files.tensors import READERS, file_of
from service.tools.messages import UsageError
from service.tools.models.reading import weights_files
from service.tools.progress import with_bar
from service.tools.workload import Workload
from service.wire import npy

LrnFunction = Callable[..., Array]

_BLOCK_BYTES = 8 << 20
# When the files' axis orders differ, a block must be larger to have long contiguous runs in each.
_TRANSPOSING_FACTOR = 3
_OTHER_FORMATS = (*READERS, ".json", ".onnx", ".prototxt", ".caffemodel", ".onnx.data")
# The first bytes of a checkpoint: a zip archive, PyTorch's older format, or HDF5.
_CHECKPOINT_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a", b"\x89HDF")
# Rounding a tiny value to float32 loses digits. If the operator magnifies that error by no more
# than this factor, it stays below float32's smallest normal number.
_MAX_HARMLESS_GAIN = 2.0**23
# Below this many elements in all, NumPy finishes before Numba would have loaded and compiled.
_MIN_ELEMENTS_FOR_NUMBA = 1 << 28


def check_result_path(name: str, descriptor: Path | None, sources: list[Path]) -> None:
    """Refuse an output that has another format's suffix, or would replace a model or checkpoint."""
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
    """Refuse a suffix that suggests the wrong format, and refuse to overwrite a float64 input."""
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
    """Return `lrn` or `lrn_grad`. With "auto", use NumPy unless Numba is worth its loading time.

    The choice ignores what is in the kernel cache, so that a file always gives the same bytes.
    """
    if backend == "auto" and sum(each.size for each in work.inputs) < _MIN_ELEMENTS_FOR_NUMBA:
        backend = "numpy"
    function: LrnFunction = kernels.lrn_grad if len(work.inputs) > 1 else kernels.lrn
    return partial(function, backend=backend)


def write_result(work: Workload, compute: LrnFunction, file: BinaryIO) -> list[str]:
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
        arrays = [
            _read_block(name, each[block.box], dtype, work.parameters) for name, each in inputs
        ]
        result = compute(*arrays, **work.parameters._asdict())
        file_arrays.write(out[block.core], result[block.core_in_box])
        del arrays, result  # free their memory before the next block is read
    for array in (out, *work.inputs):  # Windows cannot replace a file that is mapped
        file_arrays.close(array)
    return sorted({each.dtype.name for each in work.inputs} - {dtype.name})


def _working_type(array: Array) -> np.dtype[Any]:
    return np.dtype("<f2" if array.dtype.name == "float16" else "<f4")


def _read_block(name: str, array: Array, dtype: np.dtype[Any], parameters: Parameters) -> Array:
    """Read a block as `dtype`. Refuse float64 values that overflow it, or underflow harmfully."""
    try:
        with np.errstate(
            over="raise", under="raise" if _magnifies_tiny_inputs(parameters) else "ignore"
        ):
            return file_arrays.read(array, dtype)
    except FloatingPointError as error:
        problem = "large" if "overflow" in str(error) else "small, with these parameters,"
        raise InvalidTensorError(
            f"{name}: a float64 value is too {problem} to compute in float32"
        ) from None


def _magnifies_tiny_inputs(parameters: Parameters) -> bool:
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
    if hasattr(os, "posix_fallocate"):  # so that a full disk is reported before the work starts
        os.posix_fallocate(file.fileno(), 0, size)
    return file_arrays.MappedFile(file, "the output")

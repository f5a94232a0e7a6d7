"""Reads a tensor from any of the formats that people save. No file can run code."""

import io
import json
import mmap
import pickle
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

from service.analysis.comparison import DEFAULT_RTOL
from service.cli.files import check_limit, mapped, parsing, regular_file_size
from service.errors import InvalidTensorError, MalformedRequestError, safe_repr
from service.spec.arrays import Array
from service.spec.layouts import NCHW, Layout, as_nchw, check_shape
from service.spec.tensor_descriptor import TensorDescriptor
from service.wire import binary, npy

# For the formats that cannot be mapped. Protocol buffers have this limit too.
_MAX_UNPACKED_BYTES = 2 << 30
_NAMES_SHOWN = 20
_SAFETENSORS_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


class Tensor(NamedTuple):
    name: str
    array: Array
    is_raw: bool = False  # if so, a descriptor gave the array its axes, which are N, C, H, W

    def nchw(self, layout: Layout) -> Array:
        layout = NCHW if self.is_raw else layout
        check_shape(self.name, self.array.shape, layout)
        return as_nchw(self.array, layout)


def read_tensor(
    argument: str, raw: TensorDescriptor | None = None, like: Array | None = None
) -> Tensor:
    """Read FILE or FILE:NAME. Raw bytes need their descriptor, or an array that they are like.

    A flattened tensor takes that array's shape too.
    """
    path, member = _split(argument)
    memory = mapped(path)
    if memory[: len(npy.MAGIC)] == npy.MAGIC and member is None:
        array = _npy(argument, memory)
    elif reader := READERS.get(path.suffix.lower()):
        with parsing(path, f"a {path.suffix} file"):
            array = reader(path, member)
    elif raw:
        binary.offsets({argument: raw}, len(memory))
        return Tensor(argument, raw.view(memory), is_raw=True)
    elif like is not None and len(memory) == like.nbytes:
        array = np.ndarray(like.size, like.dtype.newbyteorder("<"), memory)
    elif path.suffix.lower() == ".npy":
        array = _npy(argument, memory)  # which says what the file is instead
    else:
        alike = "" if like is None else f", or {like.nbytes} raw bytes like the input's"
        raise MalformedRequestError(
            f"{path}: expected a .npy file, a name that ends in {', '.join(READERS)}, "
            f"or raw bytes with a --descriptor that has their sizes{alike}"
        )
    _check_type(argument, array.dtype.name)
    if like is not None and array.shape == (like.size,):
        array = array.reshape(like.shape)
    return Tensor(argument, array)


def is_archive(argument: str) -> bool:
    """Whether it names a file that is neither .npy nor raw bytes."""
    return _split(argument)[0].suffix.lower() in READERS


def _split(argument: str) -> tuple[Path, str | None]:
    # Both the path and the name may hold a colon, as C:\dump.npz:norm1:0 does.
    suffixes = "|".join(map(re.escape, READERS))
    found = re.fullmatch(f"(.*?(?:{suffixes})):(.*)", argument, re.IGNORECASE)
    if not found or Path(argument).exists():
        return Path(argument), None
    return Path(found[1]), found[2]


def _check_type(name: object, type_name: str) -> None:
    if type_name not in DEFAULT_RTOL:
        raise InvalidTensorError(
            f"{name}: expected {', '.join(DEFAULT_RTOL)}, found {safe_repr(type_name)}; "
            "convert it to float32"
        )


def _check_size(path: Path, size: int) -> None:
    check_limit(path, size, _MAX_UNPACKED_BYTES, "; save a tensor this large as .npy")


def _choose(path: Path, names: Collection[str], member: str | None) -> str:
    if member is None and len(names) == 1:
        return next(iter(names))
    if member is not None and member in names:
        return member
    if not names:
        raise InvalidTensorError(f"{path}: it holds no tensor")
    listed = ", ".join(map(safe_repr, list(names)[:_NAMES_SHOWN]))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    problem = f"choose one as {path}:NAME" if member is None else f"{safe_repr(member)} is not one"
    raise InvalidTensorError(f"{path}: its tensors are {listed}{more}; {problem}")


def _npy(name: str, memory: mmap.mmap) -> Array:
    start = npy.header_length(name, memory[: npy.PREFIX_BYTES])
    read = npy_format.read_array_header_1_0 if memory[6] == 1 else npy_format.read_array_header_2_0
    with parsing(name, "a .npy file"):
        shape, fortran_order, dtype = read(io.BytesIO(memory[8:start]))
        if dtype.hasobject:
            raise InvalidTensorError(f"{name}: it holds a pickle, which is never loaded")
        if dtype == np.dtype("V2"):  # NumPy has no name for bfloat16, and saves it as two bytes
            dtype = np.dtype(ml_dtypes.bfloat16)
        header = npy.Header(dtype, shape, fortran_order)
        if (found := len(memory) - start) != header.data_bytes:
            raise npy.wrong_length(name, header, found)
        return np.ndarray(shape, dtype, memory, start, order="F" if fortran_order else "C")


def _npz(path: Path, member: str | None) -> Array:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as unpacked:
        entries = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
        entry = entries[_choose(path, entries, member)]
        _check_size(path, entry.file_size)
        with archive.open(entry) as source:
            shutil.copyfileobj(source, unpacked)
        unpacked.flush()
        return _npy(str(path), mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ))


def _pytorch(path: Path, member: str | None) -> Array:
    size = regular_file_size(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(each.file_size for each in archive.infolist())
    _check_size(path, size)
    import torch

    if torch.__version__ < "2.10":  # CVE-2025-32434 and CVE-2026-24747
        raise InvalidTensorError(
            f"{path}: before PyTorch 2.10 a file could run code even when loaded as weights only, "
            f"and this is {torch.__version__}; upgrade it, or save the tensor as .npy"
        )

    def tensors(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield ".".join(map(str, keys)), value
        elif isinstance(value, Mapping | list | tuple):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from tensors(each, (*keys, key))

    try:
        found = dict(tensors(torch.load(path, map_location="cpu", weights_only=True), ()))
    except pickle.UnpicklingError:
        # PyTorch's own message advises loading it unsafely.
        raise InvalidTensorError(
            f"{path}: it is damaged, or holds objects that only running its code could load; "
            "save a tensor, or a dict of tensors"
        ) from None
    tensor = found[_choose(path, found, member)].detach()
    _check_type(path, str(tensor.dtype).removeprefix("torch."))
    _check_size(path, tensor.nbytes)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _safetensors(path: Path, member: str | None) -> Array:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        name = _choose(path, file.keys(), member)
    # The library has checked the header, but it can only copy a tensor, and not map it.
    memory = mapped(path)
    start = 8 + int.from_bytes(memory[:8], "little")
    entry = json.loads(memory[8:start])[name]
    type_name = _SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"])
    _check_type(path, type_name)
    return np.ndarray(entry["shape"], type_name, memory, start + entry["data_offsets"][0])


def _onnx(path: Path, member: str | None) -> Array:
    _check_size(path, regular_file_size(path))
    import onnx

    tensor = onnx.load_tensor(path, format="protobuf")
    if not tensor.data_type or not tensor.dims:
        raise ValueError("it is not an ONNX tensor")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its values are in another file, which is not opened")
    _choose(path, [tensor.name], member)
    return onnx.numpy_helper.to_array(tensor)


READERS: dict[str, Callable[[Path, str | None], Array]] = {
    ".npz": _npz,
    ".pt": _pytorch,
    ".pth": _pytorch,
    ".safetensors": _safetensors,
    ".pb": _onnx,
}

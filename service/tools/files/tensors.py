"""Reads a tensor from a file in any of the usual formats, without running code from the file."""

import errno
import json
import math
import os
import re
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from service.errors import InvalidTensorError, LimitExceededError, MalformedRequestError, safe_repr
from service.spec.arrays import Array, host_view
from service.spec.data_types import DataType
from service.spec.layouts import NCHW, Layout, as_nchw, check_shape, depth_merges
from service.spec.tensor_descriptor import TensorDescriptor
from service.tools.files import file_arrays
from service.tools.files.file_arrays import MappedFile
from service.tools.files.opening import check_limit, map_file, reporting_parse_errors
from service.tools.messages import join_with_and
from service.wire import binary, npy

T = TypeVar("T")

# The size limit for formats that cannot be mapped. Protocol buffers have the same limit.
_MAX_UNPACKED_BYTES = 2 << 30
_NAMES_SHOWN = 20
# The types that an LRN's tensor may have: each one's name in .safetensors, and its name in NumPy.
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
# The other types that a whole model may take as its input.
_INPUT_TYPES = {"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8", "BOOL": "bool"}
_QUANTIZED_TYPE = re.compile(r"(q?u?int|[IU])(4|8|16)")


class Tensor(NamedTuple):
    name: str
    array: Array
    is_raw: bool = False  # if so, a descriptor gave the array its axes, which are N, C, H, W

    def nchw(self, layout: Layout) -> Array:
        """The array as an N, C, H, W view."""
        layout = NCHW if self.is_raw else layout
        check_shape(self.name, self.array.shape, layout)
        merges = depth_merges(self.array.shape, self.array.strides, layout)
        return as_nchw(self.array if merges else file_arrays.read(self.array), layout)


def read_tensor(
    argument: str, raw: TensorDescriptor | None = None, like: Array | None = None
) -> Tensor:
    """Read FILE or FILE:NAME.

    Raw bytes take their sizes and type from the descriptor `raw`, or else from the array `like`.
    A flattened tensor takes the shape of `like` too.
    """
    path, member = _split(argument)
    memory = map_file(path)
    if memory.head(len(npy.MAGIC)) == npy.MAGIC and member is None:
        array = _read_npy(argument, memory)
    elif reader := READERS.get(path.suffix.lower()):
        with reporting_parse_errors(path, f"a {path.suffix} file"):
            array = reader(path, member)
    elif raw and len(memory) in raw.accepted_lengths:
        return Tensor(argument, raw.view(memory), is_raw=True)
    elif not raw and like is not None and len(memory) == like.nbytes:
        array = np.ndarray(like.size, like.dtype.newbyteorder("<"), memory)
    elif path.suffix.lower() == ".npy":
        array = _read_npy(argument, memory)  # its error says what the file is instead
    elif raw:
        advice = _width_advice(len(memory), math.prod(raw.sizes))
        raise binary.wrong_length({argument: raw}, f"{len(memory)}{advice}")
    elif like is not None:
        raise InvalidTensorError(
            f"{path}: expected .npy, {', '.join(READERS)} or {like.nbytes} raw bytes like the "
            f"input's, found {len(memory)} bytes{_width_advice(len(memory), like.size)}"
        )
    else:
        raise MalformedRequestError(
            f"{path}: expected a .npy file, a name that ends in {', '.join(READERS)}, "
            "or raw bytes with a --descriptor that has their sizes"
        )
    _check_type(argument, array.dtype.name)
    if like is not None and array.shape == (like.size,):
        array = array.reshape(like.shape)
    return Tensor(argument, array)


def read_named(argument: str, names: Sequence[str]) -> dict[str, Array]:
    """Read an array of any type for each name. A file's only tensor need not have that name."""
    path, member = _split(argument)
    memory, reader = map_file(path), READERS.get(path.suffix.lower())
    if len(names) > 1 and (member is not None or not reader):
        raise InvalidTensorError(
            f"{argument}: expected a file such as .npz, with a tensor for each of "
            f"{join_with_and([safe_repr(name) for name in names], _NAMES_SHOWN)}"
        )
    if not reader:
        return {name: _read_npy(argument, memory) for name in names}
    with reporting_parse_errors(path, f"a {path.suffix} file"):
        if len(names) == 1 and member is None:
            with suppress(InvalidTensorError):  # if it holds several tensors, choose by name below
                return {names[0]: reader(path, None)}
        return {name: reader(path, member or name) for name in names}


def file_of(argument: str) -> Path:
    """Return the path in an argument of the form FILE or FILE:NAME."""
    return _split(argument)[0]


def is_raw(argument: str) -> bool:
    """Whether the argument names a file of raw bytes, which does not state its own shape."""
    path = file_of(argument)
    return path.suffix.lower() not in READERS and map_file(path).head(len(npy.MAGIC)) != npy.MAGIC


def _split(argument: str) -> tuple[Path, str | None]:
    # Both the path and the name may hold a colon, as C:\dump.npz:norm1:0 does.
    suffixes = "|".join(map(re.escape, READERS))
    found = re.fullmatch(f"(.*?(?:{suffixes})):(.*)", argument, re.IGNORECASE | re.DOTALL)
    if not found or os.path.lexists(argument):
        return Path(argument), None
    return Path(found[1]), found[2]


def _width_advice(length: int, elements: int) -> str:
    """If a raw file's length would be right for another element type, return a hint naming it."""
    types = {1: "int8; dequantize it", 2: "float16", 4: "float32", 8: "float64; save it as .npy"}
    width, rest = divmod(length, elements)
    return f", which would suit {types[width]}" if width in types and not rest else ""


def _check_type(name: object, type_name: str) -> None:
    if type_name not in _TYPES.values():
        advice = "convert it to float32"
        if _QUANTIZED_TYPE.fullmatch(type_name):
            advice = "if it is quantized, save scale * (value - zero_point) as float32"
        raise InvalidTensorError(
            f"{name}: expected {', '.join(_TYPES.values())}, found {safe_repr(type_name)}; {advice}"
        )


def _check_size(path: Path, size: int) -> None:
    check_limit(path, size, _MAX_UNPACKED_BYTES, "; save a tensor this large as .npy")


def _choose(path: Path, entries: Iterable[tuple[str, T]], member: str | None) -> T:
    """Return the entry that `member` names, or the only one. Repeats are NAME#1, NAME#2, etc."""
    pairs = list(entries)
    counts, numbers = Counter(name for name, _ in pairs), Counter[str]()
    found = {}
    for name, entry in pairs:
        unique = name
        while counts[name] > 1 and unique in counts:
            numbers[name] += 1
            unique = f"{name}#{numbers[name]}"
        found[unique] = entry
    if member is None and len(found) == 1:
        return pairs[0][1]
    if member is not None and member in found:
        return found[member]
    if not found:
        raise InvalidTensorError(f"{path}: it holds no tensor")
    # In a long list, the names that resemble the user's come first.
    names = sorted(found, key=lambda name: (member or "") not in name)
    listed = join_with_and([repr(name[:200]) for name in names], _NAMES_SHOWN)
    problem = f"choose one as {path}:NAME" if member is None else f"{member!r} is not one"
    raise InvalidTensorError(f"{path}: its tensors are {listed}; {problem}")


def _read_npy(name: str, memory: MappedFile) -> Array:
    start = npy.header_length(name, memory.head(npy.PREFIX_BYTES))
    dtype, shape, fortran_order = header = npy.read_header(name, memory.head(start))
    if (found := len(memory) - start) != header.data_bytes:
        raise npy.wrong_length(name, header, found)
    if dtype == np.dtype("V2"):  # NumPy saves bfloat16 as an opaque two-byte type
        dtype = DataType.BFLOAT16.dtype
    with reporting_parse_errors(name, "a .npy file"):
        return np.ndarray(shape, dtype, memory, start, order="F" if fortran_order else "C")


def _zip_entries(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    entries = [each for each in archive.infolist() if not each.is_dir()]
    # Python unpacks bzip2 and LZMA with no bound on memory.
    if any(
        each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in entries
    ):
        raise ValueError("it is compressed by another method than deflate")
    return entries


def _read_npz(path: Path, member: str | None) -> Array:
    with zipfile.ZipFile(path) as archive:
        named = ((each.filename.removesuffix(".npy"), each) for each in _zip_entries(archive))
        entry = _choose(path, named, member)
        _check_size(path, entry.file_size)
        try:
            with tempfile.TemporaryFile() as unpacked, archive.open(entry) as source:
                shutil.copyfileobj(source, unpacked)
                unpacked.flush()
                return _read_npy(str(path), MappedFile(unpacked, path))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOENT):
                raise
            raise LimitExceededError(
                f"{path}: cannot unpack {entry.file_size} bytes into a temporary file: "
                f"{error.strerror}; set TMPDIR to a folder with room"
            ) from None


def _read_pytorch(path: Path, member: str | None) -> Array:
    size = path.stat().st_size
    if map_file(path).head(2) == b"PK":
        with zipfile.ZipFile(path) as archive:
            size = sum(each.file_size for each in _zip_entries(archive))
    _check_size(path, size)
    from service.tools.files.pytorch import named_tensors  # it imports PyTorch

    tensor = _choose(path, named_tensors(path, size), member).detach()
    if (type_name := str(tensor.dtype).removeprefix("torch.")) not in _INPUT_TYPES.values():
        _check_type(path, type_name)
    _check_size(path, tensor.numel() * tensor.element_size())  # a view may exceed its storage
    return host_view(str(path), tensor)


def _read_safetensors(path: Path, member: str | None) -> Array:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        name = _choose(path, ((each, each) for each in file.keys()), member)  # noqa: SIM118
    # The library has checked the header, but it can only copy a tensor, and not map it.
    memory = map_file(path)
    start = 8 + int.from_bytes(memory.head(8), "little")
    entry = json.loads(memory.head(start)[8:])[name]
    type_name = (_TYPES | _INPUT_TYPES).get(entry["dtype"], entry["dtype"])
    if entry["dtype"] not in _INPUT_TYPES:
        _check_type(path, type_name)
    dtype = DataType.BFLOAT16.dtype if type_name == "bfloat16" else type_name
    return np.ndarray(entry["shape"], dtype, memory, start + entry["data_offsets"][0])


def _read_onnx(path: Path, member: str | None) -> Array:
    _check_size(path, path.stat().st_size)
    import onnx

    tensor = onnx.load_tensor(path, format="protobuf")
    if not tensor.data_type or not tensor.dims:
        raise ValueError("it is not an ONNX tensor")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its values are in another file, which is not opened")
    return onnx.numpy_helper.to_array(_choose(path, [(tensor.name, tensor)], member))


READERS: dict[str, Callable[[Path, str | None], Array]] = {
    ".npz": _read_npz,
    ".pt": _read_pytorch,
    ".pth": _read_pytorch,
    ".safetensors": _read_safetensors,
    ".pb": _read_onnx,
}

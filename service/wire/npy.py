"""Headers of .npy files, versions 1 to 3."""

import io
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from service.errors import InvalidTensorError, LimitExceededError, MalformedRequestError
from service.spec.data_types import DIRECTML_TYPES, check_data_type
from service.spec.layouts import NCHW, Layout, check_shape

MAGIC = b"\x93NUMPY"
PREFIX_BYTES = 12  # enough to tell the header's length in every version
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header_length(name: str, prefix: bytes) -> int:
    """The length of a file's header, from its first PREFIX_BYTES."""
    if not prefix.startswith(MAGIC) or len(prefix) < PREFIX_BYTES:
        found = {
            b"": "nothing",
            b"PK": "a zip archive, such as .npz or .pt",
            b"\x80\x04": "a pickle",
        }
        raise MalformedRequestError(
            f"{name}: expected a .npy file, found {found.get(prefix[:2], 'other bytes')}; "
            "write one array with numpy.save"
        )
    if prefix[6] not in (1, 2, 3):
        raise MalformedRequestError(f"{name}: expected .npy version 1 to 3, found {prefix[6]}")
    end = 10 if prefix[6] == 1 else 12
    length = end + int.from_bytes(prefix[8:end], "little")
    if length > _MAX_HEADER_BYTES:
        raise LimitExceededError(
            f"{name}: expected a .npy header of at most {_MAX_HEADER_BYTES} bytes, found {length}"
        )
    return length


def read_header(name: str, header: bytes) -> Header:
    """Parse a whole header. Any shape is accepted, and any dtype except Python objects."""
    # Version 3 differs from 2 only in allowing UTF-8 field names, which no float array has.
    read = npy_format.read_array_header_1_0 if header[6] == 1 else npy_format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = read(io.BytesIO(header[8:]))
    except Exception:  # NumPy evaluates the header as a Python literal, which fails in many ways
        raise MalformedRequestError(f"{name}: the .npy header is damaged or cut short") from None
    if dtype.hasobject:
        raise InvalidTensorError(
            f"{name}: the .npy file holds a pickle, which is never loaded; save a float32 array"
        )
    return Header(dtype, tuple(map(int, shape)), fortran_order)


def read_checked_header(name: str, header: bytes, layout: Layout = NCHW) -> Header:
    """Read a header, and check that the server accepts its dtype and shape."""
    parsed = read_header(name, header)
    check_data_type(name, parsed.dtype, DIRECTML_TYPES)
    check_shape(name, parsed.shape, layout)
    return parsed


def wrong_length(name: str, header: Header, found: int) -> InvalidTensorError:
    return InvalidTensorError(
        f"{name}: the .npy header promises {header.data_bytes} bytes of data, found {found}"
    )


def write_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()

"""The calls of NVIDIA's driver that CuPy does not offer."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_RELAXED_CAPTURE_MODE = 2


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def has_gpu() -> bool:
    """Whether this machine has a GPU, whether or not CuPy is installed."""
    try:
        return bool(_library().cuInit(0) == 0)
    except OSError:
        return False


def bytes_from(address: int) -> int:
    """How much of its allocation lies from a device address on; 0 if it lies in none."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    failed = _library().cuMemGetAddressRange_v2(
        ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
    )
    return 0 if failed else base.value + size.value - address


@contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread wait for its own stream without spoiling a CUDA graph under capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

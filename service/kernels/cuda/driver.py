"""The calls of NVIDIA's driver that CuPy does not offer. This module does not need CuPy."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_RELAXED_CAPTURE_MODE = 2


class DriverError(RuntimeError):
    def __init__(self, status: int) -> None:
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        super().__init__(f"CUDA error {status}: {(name.value or b'unknown').decode()}")
        self.status = status


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def has_gpu() -> bool:
    """Whether this machine has a GPU, whether or not CuPy is installed."""
    try:
        return bool(library().cuInit(0) == 0)
    except OSError:
        return False


@cache
def primary_context(device: int) -> int | None:
    """The handle of the context that CuPy and PyTorch share on a GPU."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(library().cuDeviceGet(ctypes.byref(handle), device))
    _check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context.value


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a GPU current in this thread for the block.

    `cupy.cuda.Device` would switch back to the previous GPU on exit, and create a context on it.
    """
    _check(library().cuCtxPushCurrent_v2(ctypes.c_void_p(primary_context(device))))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def _check(status: int) -> None:
    if status:
        raise DriverError(status)


def bytes_from(address: int) -> int:
    """The bytes from a device address to the end of its allocation, or 0 if it is unallocated."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    failed = library().cuMemGetAddressRange_v2(
        ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
    )
    return 0 if failed else base.value + size.value - address


@contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread wait for its own stream without breaking a CUDA graph's capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

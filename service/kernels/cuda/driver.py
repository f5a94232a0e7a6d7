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


@contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread wait for its own stream without spoiling a CUDA graph under capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

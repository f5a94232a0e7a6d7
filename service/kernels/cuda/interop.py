"""CuPy views of callers' GPU arrays, on the device and stream that their library is using."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from service.errors import InvalidTensorError
from service.spec.arrays import Array, is_on_gpu, is_torch


@contextmanager
def callers_stream(first: Array) -> Iterator[None]:
    """Queue work where the caller's own next operation will go, so that no one has to wait."""
    device = first.__dlpack_device__()[1]
    with cupy.cuda.Device(device):
        if is_torch(first):
            with _wrapped(sys.modules["torch"].cuda.current_stream(device)):
                yield
        else:
            yield


def _wrapped(stream: Any) -> Any:
    if stream.cuda_stream == 0:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external") and hasattr(stream, "__cuda_stream__"):
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.cuda_stream)


def device_view(name: str, array: Array) -> Array:
    if not is_on_gpu(array) or array.__dlpack_device__()[1] != cupy.cuda.runtime.getDevice():
        raise InvalidTensorError(f"{name}: expected an array on the same GPU as the input")
    if isinstance(array, cupy.ndarray):
        return array
    try:
        return cupy.from_dlpack(array.detach().resolve_neg() if is_torch(array) else array)
    except (TypeError, ValueError, BufferError) as error:
        raise InvalidTensorError(f"{name}: expected a float32 or float16 array: {error}") from None


def empty_like_tensor(tensor: Array) -> Array:
    return sys.modules["torch"].empty_like(tensor, requires_grad=False)

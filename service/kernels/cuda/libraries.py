"""How to reach the memory, the current stream and the allocator of CuPy and of PyTorch."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeAlias

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory, runtime

from service.errors import InvalidTensorError
from service.spec.arrays import Array, empty_like, is_torch
from service.spec.data_types import DataType

# An array's device, type, shape and strides, as its own library gives them.
Geometry: TypeAlias = tuple[int, Any, tuple[int, ...], tuple[int, ...]]


class Library(ABC):
    counts_strides_in_bytes: bool
    data_types: dict[Any, DataType]

    @abstractmethod
    def geometry(self, array: Array) -> Geometry | None:
        """None unless it is this library's GPU array, and a kernel can read it as it lies."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def empty_like(self, array: Array) -> Array: ...

    @abstractmethod
    def view(self, name: str, array: Array) -> Array:
        """A CuPy array on the same memory. It does not wait for any stream."""

    @abstractmethod
    def stream(self, device: int) -> Any:
        """The library's current stream on the current device, as a CuPy stream."""

    @abstractmethod
    def allocator(self, device: int) -> Callable[[int], Any]:
        """For scratch memory on the current stream, which may be capturing a CUDA graph."""


class _CuPy(Library):
    counts_strides_in_bytes = True

    def __init__(self) -> None:
        self.data_types = {each.dtype: each for each in DataType}

    def geometry(self, array: Array) -> Geometry | None:
        if type(array) is not cupy.ndarray:
            return None
        return array.data.device_id, array.dtype, array.shape, array.strides

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def empty_like(self, array: Array) -> Array:
        if array.flags.c_contiguous:  # the usual case, in half the time
            return cupy.ndarray(array.shape, array.dtype)
        return empty_like(array)

    def view(self, name: str, array: Array) -> Array:
        return array

    def stream(self, device: int) -> Any:
        return cupy.cuda.get_current_stream(device)

    def allocator(self, device: int) -> Callable[[int], Any]:
        # CuPy's pool would hand a graph's scratch to another array while the graph still uses it.
        capturing = self.stream(device).is_capturing()
        allocate: Callable[[int], Any]
        allocate = cupy.cuda.malloc_async if capturing else cupy.cuda.get_allocator()
        return allocate


class _PyTorch(Library):
    counts_strides_in_bytes = False

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.data_types = {getattr(self._torch, each.dtype.name): each for each in DataType}

    def geometry(self, array: Array) -> Geometry | None:
        torch = self._torch
        plain = isinstance(array, torch.Tensor) and array.is_cuda and array.layout is torch.strided
        if not plain or array.is_nested or array.is_neg():
            return None
        return array.get_device(), array.dtype, array.shape, array.stride()

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def empty_like(self, array: Array) -> Array:
        return self._torch.empty_like(array)

    def view(self, name: str, array: Array) -> Array:
        dense = array.layout is self._torch.strided and not array.is_nested
        if not dense or array.dtype not in self.data_types:
            raise InvalidTensorError(
                f"{name}: expected a dense float32, float16 or bfloat16 tensor, "
                f"found {array.dtype} ({'nested' if array.is_nested else array.layout})"
            )
        tensor, dtype = array.detach().resolve_neg(), self.data_types[array.dtype].dtype
        strides = [step * dtype.itemsize for step in tensor.stride()]
        return cupy.ndarray(tuple(tensor.shape), dtype, _borrowed(tensor), strides)

    def stream(self, device: int) -> Any:
        # torch.cuda.current_stream() builds an object, which costs as much as the launch.
        # The code that torch.compile generates makes this same call.
        return _stream_at(self._torch._C._cuda_getCurrentRawStream(device))

    def allocator(self, device: int) -> Callable[[int], Any]:
        torch = self._torch
        return lambda size: _borrowed(torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}"))


def _borrowed(tensor: Array) -> Any:
    """A CuPy pointer to a tensor's first element, which keeps the tensor alive."""
    if tensor.numel() == 0:
        return MemoryPointer(cupy.cuda.Memory(0), 0)
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    return MemoryPointer(UnownedMemory(tensor.data_ptr(), size, tensor, tensor.get_device()), 0)


class _StreamHandle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


@lru_cache(maxsize=256)
def _stream_at(handle: int) -> Any:
    """A CuPy stream that does not own the handle, and is tied to no device."""
    # PyTorch's 0 is the legacy default stream. CuPy can be set to read 0 as the per-thread one.
    return cupy.cuda.Stream.from_external(_StreamHandle(handle or runtime.streamLegacy))


CUPY = _CuPy()
_pytorch = cache(_PyTorch)


def library_of(array: Array) -> Library | None:
    if isinstance(array, cupy.ndarray):
        return CUPY
    return _pytorch() if is_torch(array) else None

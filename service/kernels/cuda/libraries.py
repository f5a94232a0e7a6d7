"""How to reach the memory, the current stream and the allocator of CuPy and of PyTorch."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory, runtime

from service.errors import InvalidTensorError
from service.spec.arrays import Array, empty_like
from service.spec.data_types import DataType

# An array's device, type, shape and strides, as its own library gives them.
Geometry: TypeAlias = tuple[int, Any, tuple[int, ...], tuple[int, ...]]


class Library(ABC):
    counts_strides_in_bytes: bool
    data_types: dict[Any, DataType]
    # Every call uses these three. They are attributes so that a library's own function can be used
    # without a wrapper.
    address: Callable[[Array], int]
    empty_like: Callable[[Array], Array]
    stream_handle: Callable[[int], int]  # of the current stream on a device

    @abstractmethod
    def geometry(self, array: Array) -> Geometry | None:
        """The geometry of this library's GPU array, or None if a kernel cannot read it directly."""

    @abstractmethod
    def view(self, name: str, array: Array) -> Array:
        """A CuPy array on the same memory. It does not wait for any stream."""

    @abstractmethod
    def stream(self, device: int) -> Any:
        """The library's current stream on the current device, as a CuPy stream."""

    @abstractmethod
    def allocator(self, device: int) -> Callable[[int], Any]:
        """Return an allocator for scratch memory. It works while a CUDA graph is being captured."""


class _CuPy(Library):
    counts_strides_in_bytes = True

    def __init__(self) -> None:
        self.data_types = {each.dtype: each for each in DataType}
        self.address, self.empty_like = attrgetter("data.ptr"), _cupy_empty_like
        self.stream_handle = lambda device: cupy.cuda.get_current_stream(device).ptr

    def geometry(self, array: Array) -> Geometry | None:
        # CuPy would allocate the result on the current device.
        if type(array) is not cupy.ndarray or array.data.device_id != runtime.getDevice():
            return None
        return array.data.device_id, array.dtype, array.shape, array.strides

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


def _cupy_empty_like(array: Array) -> Array:
    if array.flags.c_contiguous:  # a faster way for the usual case
        return cupy.ndarray(array.shape, array.dtype)
    return empty_like(array)


class _PyTorch(Library):
    counts_strides_in_bytes = False

    def __init__(self) -> None:
        from service.kernels import pytorch_internals

        self._torch = torch = sys.modules["torch"]
        self.data_types = {getattr(torch, each.scalar_name): each for each in DataType}
        self.address, self.empty_like = torch.Tensor.data_ptr, torch.empty_like
        self.stream_handle = pytorch_internals.stream_getter()

    def geometry(self, array: Array) -> Geometry | None:
        torch = self._torch
        plain = isinstance(array, torch.Tensor) and array.is_cuda and array.layout is torch.strided
        if not plain or array.is_nested or array.is_neg():
            return None
        return array.get_device(), array.dtype, array.shape, array.stride()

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
        return _stream_at(self.stream_handle(device))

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


def _library_of(array_type: type) -> Library | None:
    if issubclass(array_type, cupy.ndarray):
        return CUPY
    is_tensor = issubclass(array_type, getattr(sys.modules.get("torch"), "Tensor", ()))
    return _pytorch() if is_tensor else None


library_of: Callable[[type], Library | None] = lru_cache(maxsize=64)(_library_of)

"""Gives the GPU access to another process's CUDA allocations and shared host memory."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from service.errors import InvalidDescriptorError
from service.kernels.cuda import driver
from service.spec.arrays import Array


@contextmanager
def pinned(memory: memoryview) -> Iterator[bool]:
    """Page-lock host memory in place. Yields whether the driver allowed it."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    try:
        runtime.hostRegister(address, len(memory), 0)
    except runtime.CUDARuntimeError:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(runtime.CUDARuntimeError):  # the health check reports a corrupted context
            runtime.hostUnregister(address)


class ImportedMemory:
    """An allocation that another process exported with cudaIpcGetMemHandle."""

    def __init__(self, handle: bytes, device_id: int, size: int) -> None:
        device = runtime.getDevice()
        if device_id != device:
            raise InvalidDescriptorError(
                f"device_id: expected {device}, the server's GPU, found {device_id}"
            )
        try:
            self.address: int = runtime.ipcOpenMemHandle(handle)
        except runtime.CUDARuntimeError as error:
            raise InvalidDescriptorError(f"raw_handle: CUDA cannot open it: {error}") from None
        # An access past the allocation would be fatal for every caller.
        available = driver.bytes_from(self.address)
        if size > available or runtime.pointerGetAttributes(self.address).device != device:
            self.close()
            raise InvalidDescriptorError(
                f"byte_size: expected at most {available}, on the server's GPU, found {size}"
                if size > available
                else "raw_handle: the memory is on another GPU than the server's"
            )
        self._memory = cupy.cuda.UnownedMemory(self.address, size, None, device)

    def view(self, shape: Sequence[int], dtype: Any, strides: Sequence[int], offset: int) -> Array:
        pointer = cupy.cuda.MemoryPointer(self._memory, offset)
        return cupy.ndarray(shape, dtype.type, pointer, strides)

    def close(self) -> None:
        with suppress(runtime.CUDARuntimeError):
            runtime.ipcCloseMemHandle(self.address)

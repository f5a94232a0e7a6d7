"""Shared memory that callers register by name, so that kernels can read and write it in place.

A request keeps its regions alive, so unregistering one takes effect only after that request.
"""

import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

from service.core.settings import Settings
from service.errors import (
    BackendUnavailableError,
    ConflictError,
    InvalidDescriptorError,
    InvalidTensorError,
    LimitExceededError,
    NotFoundError,
    safe_repr,
)
from service.spec.arrays import Array
from service.spec.tensor_descriptor import TensorDescriptor
from service.wire import SHARED_FOLDER

MAX_REGIONS = 1024
# Python's semaphores and NVIDIA's driver keep files there, some of them this server's.
_RESERVED_PREFIXES = (".", "sem.", "cuda.shm.")


class Region:
    """`size` bytes from `start` of an object: a file in /dev/shm, or an allocation on the GPU."""

    on_gpu: bool

    def __init__(self, identity: Hashable, start: int, size: int, status: dict[str, Any]) -> None:
        self.identity, self.start, self.size, self.status = identity, start, size, status
        self.pinned = False
        self.cleanup = ExitStack()  # runs once nothing refers to the region

    def view(self, name: str, tensor: TensorDescriptor, offset: int) -> Array:
        raise NotImplementedError


class SystemRegion(Region):
    on_gpu = False

    def __init__(self, key: str, offset: int, size: int) -> None:
        file_name = key.lstrip("/")
        if "/" in file_name or "\0" in file_name or file_name.startswith(_RESERVED_PREFIXES):
            raise InvalidDescriptorError(
                f"key: expected the name of a caller's file in {SHARED_FOLDER}, with no folder; "
                f"found {safe_repr(key)}"
            )
        try:
            identity, self._mapping = _map_file(file_name, offset, size)
        except OSError as error:
            raise InvalidDescriptorError(
                f"key: cannot map {safe_repr(key)}: {error.strerror}; the server must be the "
                f"caller's user, and see the caller's {SHARED_FOLDER}"
            ) from None
        super().__init__(identity, offset, size, {"key": key, "offset": offset, "byte_size": size})
        self.memory = memoryview(self._mapping)[-size:]

    def view(self, name: str, tensor: TensorDescriptor, offset: int) -> Array:
        # Touching a mapping beyond the end of its file would kill the process.
        if (length := self._mapping.size()) < self.start + self.size:
            raise InvalidTensorError(f"{name}: the region's file has shrunk to {length} bytes")
        return tensor.view(self.memory[offset:])


def _map_file(file_name: str, offset: int, size: int) -> tuple[Hashable, mmap.mmap]:
    file = os.open(SHARED_FOLDER / file_name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        found = os.fstat(file)
        if not stat.S_ISREG(found.st_mode):
            raise InvalidDescriptorError(f"key: {safe_repr(file_name)} is not a regular file")
        if offset + size > found.st_size:
            raise InvalidDescriptorError(
                f"byte_size: {size} bytes at offset {offset} pass the end of the file, "
                f"which has {found.st_size}"
            )
        # Writing to a hole in a file would kill the process if the file system were full.
        os.posix_fallocate(file, offset, size)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        return (found.st_dev, found.st_ino), mmap.mmap(file, lead + size, offset=offset - lead)
    finally:
        os.close(file)


class CudaRegion(Region):
    on_gpu = True

    def __init__(self, handle: bytes, device_id: int, size: int) -> None:
        from service.kernels.cuda.sharing import ImportedMemory

        self._memory = memory = ImportedMemory(handle, device_id, size)
        super().__init__(memory.address, 0, size, {"device_id": device_id, "byte_size": size})
        self.cleanup.callback(memory.close)

    def view(self, name: str, tensor: TensorDescriptor, offset: int) -> Array:
        if offset % tensor.dtype.itemsize:  # a misaligned access is fatal on a GPU
            raise InvalidTensorError(
                f"{name}: expected an offset that is a multiple of {tensor.dtype.itemsize} "
                f"in a CUDA region, found {offset}"
            )
        return self._memory.view(tensor.sizes, tensor.dtype, tensor.byte_strides, offset)


class Reference(NamedTuple):
    """Where a request says that a tensor lies."""

    region: str
    offset: int
    capacity: int | None = None  # bytes set aside for it, if the request says


class SharedTensor(NamedTuple):
    region: Region
    span: range  # its bytes, counted within the region's object
    array: Array

    def overlaps(self, other: "SharedTensor") -> bool:
        """Two regions may map the same bytes at two addresses, which hides this from NumPy."""
        touching = self.span.start < other.span.stop and other.span.start < self.span.stop
        return touching and self.region.identity == other.region.identity


class Regions:
    """The registered regions. System and CUDA regions share one set of names."""

    def __init__(self, settings: Settings, run_later: Callable[[Callable[[], Any]], None]) -> None:
        self._settings, self._run_later = settings, run_later
        self._by_name: dict[str, Region] = {}
        self._registering = threading.Lock()
        self._has_gpu: bool | None = None  # not known until the back end is warm

    def set_gpu(self, has_gpu: bool) -> None:
        with self._registering:
            self._has_gpu = has_gpu
            for region in self._all():
                self._pin(region)

    def check_gpu(self) -> None:
        if self._has_gpu is None:
            raise BackendUnavailableError("the back end is still starting; wait until it is ready")
        if not self._has_gpu:
            raise InvalidDescriptorError("a CUDA region needs the cuda back end; see /info")

    def register(self, name: str, size: int, open_region: Callable[[], Region]) -> None:
        """Mapping and pinning take milliseconds, so keep this off the event loop."""
        with self._registering:
            if name in self._by_name:
                raise ConflictError(f"region {safe_repr(name)} is registered already")
            if len(self._by_name) >= MAX_REGIONS:
                raise LimitExceededError(f"{MAX_REGIONS} regions are registered, the most allowed")
            free = self._settings.shared_memory_bytes - sum(each.size for each in self._all())
            if size > free:
                raise LimitExceededError(
                    f"byte_size: {free} bytes are left of LRN_SHARED_MEMORY_BYTES, found {size}"
                )
            region = open_region()
            # Letting go of GPU or pinned memory waits for the GPU, so another thread does it.
            weakref.finalize(region, self._run_later, region.cleanup.close).atexit = False
            self._pin(region)
            self._by_name[name] = region

    def unregister(self, on_gpu: bool, name: str | None) -> None:
        """Without a name, all regions of that kind go."""
        for each in self._named(on_gpu, name):
            del self._by_name[each]

    def status(self, on_gpu: bool, name: str | None) -> list[dict[str, Any]]:
        regions = self._named(on_gpu, name)
        if name is not None and not regions:
            raise NotFoundError(f"no region {safe_repr(name)} of this kind is registered")
        return [{"name": each, **region.status} for each, region in regions.items()]

    def resolve(self, name: str, reference: Reference, tensor: TensorDescriptor) -> SharedTensor:
        region, offset = self._by_name.get(reference.region), reference.offset
        if region is None:
            raise NotFoundError(f"{name}: no region {safe_repr(reference.region)} is registered")
        size = tensor.extent if reference.capacity is None else reference.capacity
        if size < tensor.extent:
            raise InvalidTensorError(
                f"{name}: expected a shared_memory_byte_size of at least {tensor.extent}, "
                f"found {size}"
            )
        if offset + size > region.size:
            raise InvalidTensorError(
                f"{name}: {size} bytes at offset {offset} pass the end of region "
                f"{safe_repr(reference.region)}, which has {region.size}"
            )
        start = region.start + offset
        span = range(start, start + tensor.extent)
        return SharedTensor(region, span, region.view(name, tensor, offset))

    def _all(self) -> list[Region]:
        return list(self._by_name.values())  # a copy, since other threads change the dict

    def _named(self, on_gpu: bool, name: str | None) -> dict[str, Region]:
        regions = self._by_name.copy().items()
        return {key: it for key, it in regions if it.on_gpu == on_gpu and name in (None, key)}

    def _pin(self, region: Region) -> None:
        """The GPU reads pinned memory about seven times as fast. The budget caps how much."""
        pinned = sum(each.size for each in self._all() if each.pinned)
        fits = pinned + region.size <= self._settings.memory_budget_bytes
        if self._has_gpu and fits and isinstance(region, SystemRegion):
            from service.kernels.cuda import sharing

            if sharing.pin(region.memory):
                region.cleanup.callback(sharing.unpin, region.memory)
                region.pinned = True

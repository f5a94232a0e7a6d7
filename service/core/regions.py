"""Shared memory that callers register by name, so that kernels can read and write it in place.

A request keeps its regions alive, so an unregistered region stays mapped until its requests end.
"""

import asyncio
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

from service import shared_files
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
from service.kernels.backend import Backend
from service.machine import file_limit
from service.spec.arrays import Array
from service.spec.tensor_descriptor import TensorDescriptor

MAX_REGIONS = 1024
# Python's semaphores and NVIDIA's driver keep such files in /dev/shm, for this server too.
_RESERVED_PREFIXES = (".", "sem.", "cuda.shm.")
_POLL_SECONDS = 0.005


class Region:
    """A range of bytes in a file in /dev/shm, or in an allocation on the GPU."""

    on_gpu: bool
    made_by_sdk = False  # if so, the client holds a lock on the file while it lives

    def __init__(self, identity: Hashable, start: int, size: int, status: dict[str, Any]) -> None:
        self.identity, self.start, self.size, self.status = identity, start, size, status
        self.pinned = False
        self.cleanup = ExitStack()  # runs once nothing refers to the region

    def is_abandoned(self) -> bool:
        return False

    def view(self, name: str, tensor: TensorDescriptor, offset: int) -> Array:
        raise NotImplementedError


class SystemRegion(Region):
    on_gpu = False

    def __init__(self, key: str, offset: int, size: int) -> None:
        file_name = key.lstrip("/")
        if "/" in file_name or "\0" in file_name or file_name.startswith(_RESERVED_PREFIXES):
            raise InvalidDescriptorError(
                f"key: expected the name of a caller's file in {shared_files.FOLDER}, with no "
                f"folder; found {safe_repr(key)}"
            )
        self._path = os.fspath(shared_files.FOLDER / file_name)
        with ExitStack() as opened:
            try:
                self._file = os.open(self._path, shared_files.OPEN_FLAGS)
                opened.callback(os.close, self._file)
                self._found = found = os.fstat(self._file)
                self._mapping = _map_file(self._file, found, key, offset, size)
            except OSError as error:
                raise InvalidDescriptorError(
                    f"key: cannot map {safe_repr(key)}: {error.strerror}; the server must be the "
                    f"caller's user, and see the caller's {shared_files.FOLDER}"
                ) from None
            status = {"key": key, "offset": offset, "byte_size": size}
            super().__init__((found.st_dev, found.st_ino), offset, size, status)
            self.memory = memoryview(self._mapping)[-size:]
            self.made_by_sdk = file_name.startswith(shared_files.PREFIX)
            if self.made_by_sdk:  # keep the file open, to see later if its client still locks it
                shared_files.mark_served(self._file)
                self.cleanup.push(opened.pop_all())

    def is_abandoned(self) -> bool:
        return self.made_by_sdk and shared_files.is_abandoned(self._file)

    def view(self, name: str, tensor: TensorDescriptor, offset: int) -> Array:
        try:
            found = os.lstat(self._path)
        except FileNotFoundError:  # the caller can still use a file that it has unlinked
            length = self._mapping.size()
        else:
            if not os.path.samestat(found, self._found):
                raise ConflictError(
                    f"{name}: the region's key now leads to another file; "
                    "unregister the region, and register it again"
                )
            length = found.st_size
        # Touching a mapping beyond the end of its file would kill the process.
        if length < self.start + self.size:
            raise InvalidTensorError(f"{name}: the region's file has shrunk to {length} bytes")
        return tensor.view(self.memory[offset:])


def _map_file(file: int, found: os.stat_result, key: str, offset: int, size: int) -> mmap.mmap:
    if not stat.S_ISREG(found.st_mode):
        raise InvalidDescriptorError(f"key: {safe_repr(key)} is not a regular file")
    if offset + size > found.st_size:
        raise InvalidDescriptorError(
            f"byte_size: {size} bytes at offset {offset} pass the end of the file, "
            f"which has {found.st_size}"
        )
    # Writing to a hole in a file would kill the process if the file system were full.
    os.posix_fallocate(file, offset, size)
    lead = offset % mmap.ALLOCATIONGRANULARITY
    return mmap.mmap(file, lead + size, offset=offset - lead)


class CudaRegion(Region):
    on_gpu = True

    def __init__(self, backend: Backend, handle: bytes, device_id: int, size: int) -> None:
        self._memory = memory = backend.import_memory(handle, device_id, size)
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
    span: range  # its byte offsets within the whole file or GPU allocation
    array: Array

    def overlaps(self, other: "SharedTensor") -> bool:
        """Whether the two share bytes. NumPy would miss this in a file that is mapped twice."""
        touching = self.span.start < other.span.stop and other.span.start < self.span.stop
        return touching and self.region.identity == other.region.identity


class Regions:
    """The registered regions. System and CUDA regions share one set of names."""

    def __init__(
        self,
        settings: Settings,
        run_later: Callable[[Callable[[], Any]], None],
        backend: Backend | None,
    ) -> None:
        self._settings, self._run_later = settings, run_later
        self._by_name: dict[str, Region] = {}
        self._registering = threading.Lock()
        # The SDK's regions that are registered, or that a request still uses, with their names.
        self._in_use: list[tuple[str, weakref.ref[Region]]] = []
        self._backend = backend  # None until it is warm
        self.remove_abandoned()

    def set_backend(self, backend: Backend) -> None:
        with self._registering:
            self._backend = backend
            for region in self._all():
                self._pin(region)

    def backend(self) -> Backend:
        if self._backend is None:
            raise BackendUnavailableError("the back end is still starting; wait until it is ready")
        return self._backend

    def register(self, name: str, size: int, open_region: Callable[[], Region]) -> None:
        """Open and add a region. Opening blocks, so call this off the event loop."""
        with self._registering:
            if name in self._by_name:
                raise ConflictError(f"region {safe_repr(name)} is registered already")
            if self._why_no_room(size):
                self._drop_abandoned()
            if reason := self._why_no_room(size):
                raise LimitExceededError(reason)
            region = open_region()
            # Letting go of GPU or pinned memory waits for the GPU, so another thread does it.
            weakref.finalize(region, self._run_later, region.cleanup.close).atexit = False
            self._pin(region)
            if region.made_by_sdk:
                alive = [(each, used) for each, used in self._in_use if used()]
                self._in_use = [*alive, (name, weakref.ref(region))]
            self._by_name[name] = region

    def unregister(self, on_gpu: bool, name: str | None) -> None:
        """Remove the named region, or all regions of that kind if `name` is None."""
        for each in self._named(on_gpu, name):
            self._by_name.pop(each, None)

    async def wait_until_unused(self, name: str | None) -> None:
        """Wait until no request uses this unregistered SDK region. None means all such regions.

        If the SDK loses a reply, it relies on this to know that the server has stopped writing.
        """
        earlier = [
            used
            for each, used in self._in_use
            if name in (None, each) and used() is not self._by_name.get(each)
        ]
        while any(used() for used in earlier):
            await asyncio.sleep(_POLL_SECONDS)

    def remove_abandoned(self) -> None:
        """Unregister the SDK regions that no client holds any more, and delete leftover files."""
        if self._settings.shared_memory:
            self._drop_abandoned()
            shared_files.remove_abandoned()

    def _drop_abandoned(self) -> None:
        for name, region in self._by_name.copy().items():
            if region.is_abandoned():
                self._by_name.pop(name, None)

    def _why_no_room(self, size: int) -> str | None:
        """The reason why one more region does not fit, if there is one."""
        regions = self._all()
        if len(regions) >= MAX_REGIONS:
            return f"{MAX_REGIONS} regions are registered, the most allowed"
        # Each mapping uses one file descriptor. An SDK region uses a second, to check its lock.
        if sum(1 + each.made_by_sdk for each in regions) >= file_limit() * 3 // 8:
            return f"{len(regions)} regions are registered; raise the limit on open files for more"
        free = self._settings.shared_memory_bytes - sum(each.size for each in regions)
        if size > free:
            return f"byte_size: {free} bytes are left of LRN_SHARED_MEMORY_BYTES, found {size}"
        return None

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
        """Pin a region if the budget allows. The GPU then reads it much faster."""
        pinned = sum(each.size for each in self._all() if each.pinned)
        fits = pinned + region.size <= self._settings.memory_budget_bytes
        if self._backend and fits and isinstance(region, SystemRegion):
            region.pinned = region.cleanup.enter_context(self._backend.pinned(region.memory))

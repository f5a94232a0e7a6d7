"""Arrays in shared memory, each in a region of its own. The clients do the talking."""

import math
import mmap
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import DTypeLike

from service.client.calls import Call, Notice, Place
from service.spec.arrays import Array
from service.wire import SHARED_FOLDER

Shape = int | tuple[int, ...]

_ROUTE = "v2/systemsharedmemory/region/{}/{}"


class _Region(NamedTuple):
    addresses: range
    release: Callable[[], Any]


class SharedArrays:
    def __init__(self) -> None:
        self._live: dict[str, _Region] = {}
        self._dead: deque[str] = deque()
        # A finalizer calls this, perhaps from within httpx, so it must neither send nor lock.
        self.on_death: Callable[[], Any] | None = None

    def create(self, shape: Shape, dtype: DTypeLike) -> tuple[str, Array]:
        """A zeroed array, and the name of its region, which is still to be registered."""
        outline = np.broadcast_to(np.empty((), dtype), shape)  # NumPy checks both
        if outline.dtype.hasobject:
            raise TypeError("dtype: Python objects cannot be shared")
        name, size = f"lrn-{secrets.token_hex(16)}", math.prod(outline.shape) * outline.itemsize
        memory = np.frombuffer(_new_file(name, max(size, 1)), np.uint8)
        release = weakref.finalize(memory, self._release, name, os.getpid())
        self._live[name] = _Region(range(*np.lib.array_utils.byte_bounds(memory)), release)
        return name, memory[:size].view(outline.dtype).reshape(outline.shape)

    def place_of(self, array: Array) -> Place | None:
        """Where the array lies, if it is shared and a descriptor can express its layout."""
        if not self._live:
            return None
        steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
        if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in steps):
            return None
        address = array.ctypes.data
        for name, region in self._live.copy().items():
            if address in region.addresses:
                return Place(name, address - region.addresses.start)
        return None

    def registration(self, name: str) -> Call:
        body = orjson.dumps({"key": name, "byte_size": len(self._live[name].addresses)})
        return Notice("POST", _ROUTE.format(name, "register"), body)

    def unregistrations(self) -> Iterator[str]:
        """The path to post to, for each array that has died."""
        with suppress(IndexError):
            while True:
                yield _ROUTE.format(self._dead.popleft(), "unregister")

    def release_all(self) -> None:
        """The arrays stay mapped, so they stay readable."""
        self.on_death = None
        for region in self._live.copy().values():
            region.release()

    def _release(self, name: str, owner: int) -> None:
        del self._live[name]
        if os.getpid() == owner:  # a forked child must leave its parent's regions alone
            (SHARED_FOLDER / name).unlink(missing_ok=True)
            self._dead.append(name)
            if wake := self.on_death:
                wake()


def _new_file(name: str, size: int) -> mmap.mmap:
    path = SHARED_FOLDER / name
    file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.posix_fallocate(file, 0, size)  # or a full file system would be a crash at a later write
        return mmap.mmap(file, size)
    except OSError as error:
        path.unlink()
        raise OSError(error.errno, f"{error.strerror}, for {size} bytes", SHARED_FOLDER) from None
    finally:
        os.close(file)

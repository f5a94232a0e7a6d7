"""Arrays in shared memory, each in a region of its own. Nothing here talks to the server."""

import os
import sys
import weakref
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import shared_files
from ..errors import InvalidSettingError

Shape = int | tuple[int, ...]


class SdkRegion:
    """One shared array's file. The process that made it owns it, and forked children borrow it."""

    def __init__(self, path: Path, identity: os.stat_result, memory: NDArray[np.uint8]) -> None:
        self._path, self._identity = path, identity
        self.addresses = range(*np.lib.array_utils.byte_bounds(memory))
        self.key, self.owner = path.name, os.getpid()
        self.generation = 0  # how many times `_withdraw` has unregistered it
        self.is_shared = True  # this turns false once no server can map the file
        self.in_doubt = False  # this turns true if an unanswered request may still write it

    def name(self, generation: int) -> str:
        """Its name at the server. A new name for each generation makes stale requests fail."""
        return f"{self.key}-{generation}" if generation else self.key

    def may_be_served(self) -> bool:
        return not self.has_file() or shared_files.may_be_served(self._path)

    def has_file(self) -> bool:
        """Whether the key still leads to the file that the array is in."""
        try:
            return os.path.samestat(self._path.lstat(), self._identity)
        except FileNotFoundError:
            return False

    def remove_file(self) -> None:
        if self.has_file():
            shared_files.release(self._path)


class SharedArrays:
    """A client's regions."""

    def __init__(self) -> None:
        self._live: dict[SdkRegion, weakref.finalize[Any, Any]] = {}
        self.released: deque[SdkRegion] = deque()  # the server has yet to be told of these

    def create(self, shape: Shape, dtype: DTypeLike) -> tuple[SdkRegion, NDArray[Any]]:
        """A zeroed array, and its region, which is still to be registered."""
        if sys.platform != "linux":
            raise InvalidSettingError("shared_array needs Linux; pass ordinary arrays instead")
        template = np.broadcast_to(np.empty((), dtype), shape)  # NumPy checks both
        if template.dtype.hasobject:
            raise TypeError("dtype: Python objects cannot be shared")
        size = template.nbytes
        path, identity, mapping = shared_files.create(max(size, 1))
        memory = np.frombuffer(mapping, np.uint8)
        region = SdkRegion(path, identity, memory)
        self._live[region] = weakref.finalize(memory, self._on_death, region)
        return region, memory[:size].view(template.dtype).reshape(template.shape)

    def region_of(self, array: NDArray[Any]) -> SdkRegion | None:
        if not self._live:
            return None
        address = array.ctypes.data
        return next((each for each in self._live.copy() if address in each.addresses), None)

    def release(self, *regions: SdkRegion) -> None:
        """Release the given regions, or all if none is given. Their arrays stay readable."""
        for region, finalize in self._live.copy().items():
            if region in regions or not regions:
                finalize()

    def _on_death(self, region: SdkRegion) -> None:
        # The garbage collector can run this anywhere, even inside httpx. It must not send or lock.
        self._live.pop(region, None)
        region.is_shared = False
        if os.getpid() == region.owner:
            region.remove_file()
            self.released.append(region)

"""Reuse of large buffers, since fresh pages cost more than the operator does.

A block returns to the pool only when the last view of it has died. The event loop keeps a view of
whatever it has not sent yet, so no reply can be overwritten by another request.
"""

import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from service.spec.arrays import Array

_SMALLEST_POOLED = 1 << 17
_HUGE_PAGE = 2 << 20

Allocator = Callable[[int], Any]


def capacity(size: int) -> int:
    """What a buffer really takes: it is rounded up by at most 1/16, so that near sizes share."""
    if size < _SMALLEST_POOLED:
        return size
    step = 1 << (size.bit_length() - 5)
    return -(-size // step) * step


def pageable(size: int) -> Any:
    """Straight from the system, so that dropping it really returns it."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


class _Idle(NamedTuple):
    size: int
    allocator: Allocator
    block: Any
    since: float


class BufferPool:
    def __init__(self) -> None:
        # Finalizers run on any thread, even within this class's methods, so they take no lock.
        self._returned: deque[_Idle] = deque()
        self._idle: list[_Idle] = []
        self._lock = threading.Lock()

    @property
    def idle_bytes(self) -> int:
        with self._lock:
            return sum(each.size for each in self._collected())

    def reuse(self, size: int, allocator: Allocator) -> Array | None:
        """Bytes with arbitrary contents, or None if they would have to be allocated."""
        if size < _SMALLEST_POOLED:
            return np.empty(size, np.uint8)
        wanted = (capacity(size), allocator)
        with self._lock:
            idle = self._collected()
            # The latest first: it may still be in the processor's cache.
            at = next((at for at in reversed(range(len(idle))) if idle[at][:2] == wanted), None)
            return None if at is None else self._lend(idle.pop(at).block, size, allocator)

    def take(self, size: int, allocator: Allocator) -> Array:
        reused = self.reuse(size, allocator)
        return self._lend(allocator(capacity(size)), size, allocator) if reused is None else reused

    def trim(self, keep_bytes: float, max_age: float = float("inf")) -> None:
        if not (self._idle or self._returned):
            return
        with self._lock:
            idle = self._collected()
            excess, oldest = (
                sum(each.size for each in idle) - keep_bytes,
                time.monotonic() - max_age,
            )
            while idle and (excess > 0 or idle[0].since < oldest):
                excess -= idle.pop(0).size

    def _collected(self) -> list[_Idle]:
        while self._returned:
            self._idle.append(self._returned.popleft())
        return self._idle

    def _lend(self, block: Any, size: int, allocator: Allocator) -> Array:
        owner = np.frombuffer(block, np.uint8, size)
        weakref.finalize(owner, self._give_back, capacity(size), allocator, block).atexit = False
        return owner

    def _give_back(self, size: int, allocator: Allocator, block: Any) -> None:
        self._returned.append(_Idle(size, allocator, block, time.monotonic()))

"""A pool of large buffers. Faulting in fresh pages takes longer than computing LRN on them.

A block returns to the pool only when the last view of it has died. The event loop keeps a view of
whatever it has not sent yet, so no reply can be overwritten by another request.
"""

import math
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

SMALLEST_POOLED = 1 << 17
_HUGE_PAGE = 2 << 20

Allocator = Callable[[int], Any]


def capacity(size: int) -> int:
    """Round a size up by at most 1/16, so that buffers of similar sizes can reuse one block."""
    if size < SMALLEST_POOLED:
        return size
    step = 1 << (size.bit_length() - 5)
    return -(-size // step) * step


def pageable(size: int) -> Any:
    """Allocate unpinned memory with mmap, which unlike malloc gives it back once it is freed."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def drop_pages(buffer: Array) -> None:
    """Give a pageable buffer's memory back. It keeps its address, so views of it stay valid."""
    with suppress(AttributeError):  # small buffers have no pages of their own
        buffer.base.obj.madvise(mmap.MADV_DONTNEED)


class _Idle(NamedTuple):
    size: int
    allocator: Allocator
    block: Any
    since: float


class BufferPool:
    """Idle blocks, kept for reuse.

    They are freed on another thread, by `run_later`, as freeing pinned memory waits for the GPU.
    """

    def __init__(self, run_later: Callable[[Callable[[], None]], None]) -> None:
        self._run_later = run_later
        # A finalizer may run while its thread holds our lock, so it appends here without locking.
        self._returned: deque[_Idle] = deque()
        self._idle: list[_Idle] = []
        self._trimmed: deque[_Idle] = deque()
        self._lock, self._freeing = threading.Lock(), threading.Lock()

    @property
    def idle_bytes(self) -> int:
        with self._lock:
            return sum(each.size for each in self._gather_idle())

    def reuse(self, size: int, allocator: Allocator) -> Array | None:
        """Return a buffer with arbitrary contents, or None if a large one must be allocated."""
        if size < SMALLEST_POOLED:
            return np.empty(size, np.uint8)
        wanted = (capacity(size), allocator)
        with self._lock:
            idle = self._gather_idle()
            # The latest block may still be in the processor's cache.
            at = next((at for at in reversed(range(len(idle))) if idle[at][:2] == wanted), None)
            return None if at is None else self._lend(idle.pop(at).block, size, allocator)

    def take(self, size: int, allocator: Allocator) -> Array:
        """Reuse a buffer or allocate one. Allocating can block, so call this off the event loop."""
        if (reused := self.reuse(size, allocator)) is not None:
            return reused
        self._free_trimmed()  # or the old blocks and the new one together could exceed the budget
        return self._lend(allocator(capacity(size)), size, allocator)

    def trim(self, keep_bytes: float, max_age: float = math.inf) -> None:
        """Drop idle blocks, oldest first, until the rest are within both limits."""
        if not (self._idle or self._returned):
            return
        with self._lock:
            idle = self._gather_idle()
            excess = sum(each.size for each in idle) - keep_bytes
            oldest = time.monotonic() - max_age
            while idle and (excess > 0 or idle[0].since < oldest):
                excess -= idle[0].size
                self._trimmed.append(idle.pop(0))
        if self._trimmed:
            self._run_later(self._free_trimmed)

    def _free_trimmed(self) -> None:
        with self._freeing:
            while self._trimmed:
                self._trimmed.popleft()

    def _gather_idle(self) -> list[_Idle]:
        while self._returned:
            self._idle.append(self._returned.popleft())
        return self._idle

    def _lend(self, block: Any, size: int, allocator: Allocator) -> Array:
        owner = np.frombuffer(block, np.uint8, size)
        weakref.finalize(owner, self._give_back, capacity(size), allocator, block).atexit = False
        return owner

    def _give_back(self, size: int, allocator: Allocator, block: Any) -> None:
        self._returned.append(_Idle(size, allocator, block, time.monotonic()))

"""Decides how many threads one call may use on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from service.machine import usable_cores
from service.spec.parameters import checked, scalar, whole_number

MAX_THREADS = 4096

_chosen: int | None = None
_call_limit = ContextVar("lrn_call_bound", default=MAX_THREADS)


def thread_count() -> int:
    """The most threads that a call made here and now may use, the caller's own included."""
    return min(_chosen or default_thread_count(), _call_limit.get())


def set_thread_count(count: int | None) -> None:
    """Set the count for the whole process, as `--threads` does. None restores the default."""
    global _chosen
    _chosen = None if count is None else checked("threads", whole_number, count, 1, MAX_THREADS)


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Within the block, limit each call that this thread makes to `count` threads or fewer."""
    token = _call_limit.set(min(count, _call_limit.get()))
    try:
        yield
    finally:
        _call_limit.reset(token)


@cache
def default_thread_count() -> int:
    """The count from LRN_THREADS, or else OMP_NUM_THREADS, or else the number of usable cores."""
    if ours := os.environ.get("LRN_THREADS", "").strip():
        return checked("LRN_THREADS", whole_number, scalar(ours), 1, MAX_THREADS)
    # OpenMP takes a list, with a count for each level of nesting, and ignores a bad value.
    outermost = scalar(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip())
    if type(outermost) is int and outermost > 0:
        return min(outermost, MAX_THREADS)
    return usable_cores()

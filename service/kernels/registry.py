"""The back ends, fastest first. Each is loaded once, and must pass a self-test."""

import concurrent.futures.thread  # noqa: F401 (its fork hooks must be registered before ours)
import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import numpy as np

from service.errors import BackendUnavailableError, safe_repr
from service.kernels.backend import Backend
from service.kernels.cuda import disk_cache
from service.kernels.cuda.driver import has_gpu
from service.kernels.threads import thread_count
from service.signals import signals_deferred
from service.spec.parameters import Parameters

BackendName = Literal["auto", "cuda", "numba", "numpy"]


class Entry(NamedTuple):
    """A back end that has not been imported yet."""

    path: str  # module:class
    install: str = "package again"  # what to install if the import fails
    has_device: Callable[[], bool] | None = None  # None for a CPU


BACKENDS = {
    "cuda": Entry("service.kernels.cuda.backend:CudaBackend", "extra cuda12 or cuda13", has_gpu),
    "numba": Entry("service.kernels.numba.backend:NumbaBackend", "extra fast"),
    "numpy": Entry("service.kernels.numpy_backend:NumpyBackend"),
}
CPU_BACKENDS = tuple(name for name, entry in BACKENDS.items() if entry.has_device is None)
FALLBACK = "numpy"  # always works, and compiles nothing

_logger = logging.getLogger("lrn")
_loading = threading.RLock()
_loaded: dict[str, Backend | str] = {}


class Choice(NamedTuple):
    backend: Backend
    passed_over: dict[str, str]  # a faster back end's name, and why it cannot run


def choose(
    name: str,
    candidates: Iterable[str] = BACKENDS,
    prepare: Callable[[Backend], None] | None = None,
) -> Choice:
    """The named back end, or for "auto" the first of the candidates that can run.

    `prepare` is called on each back end before its self-test, so a server can compile it first.
    """
    if not isinstance(name, str) or (name != "auto" and name not in BACKENDS):
        raise BackendUnavailableError(
            f"backend: expected one of auto, {', '.join(BACKENDS)}, found {safe_repr(name)}"
        )
    passed_over: dict[str, str] = {}
    warn = name == "auto" and not prepare  # any other caller reports the reason itself
    for candidate in candidates if name == "auto" else (name,):
        if prepare:
            with suppress(Exception):  # `_load` then hits the same error, and reports it
                prepare(construct(candidate))
        if candidate not in _loaded:
            with _loading:
                _loaded[candidate] = _loaded.get(candidate) or _load(candidate, warn)
        if isinstance(loaded := _loaded[candidate], Backend):
            return Choice(loaded, passed_over)
        passed_over[candidate] = loaded
    reasons = (f"the {each} back end cannot run: {why}" for each, why in passed_over.items())
    raise BackendUnavailableError("; ".join(reasons))


def lacks_device(name: str) -> bool:
    """Whether this machine has no hardware for the back end, so that nobody expects it to run."""
    has_device = BACKENDS[name].has_device
    return has_device is not None and not has_device()


@cache
def construct(name: str) -> Backend:
    """The back end's one instance, before its self-test."""
    if name == "cuda":
        disk_cache.protect()
    with signals_deferred():  # an interrupted import of Numba cannot be repeated
        backend: Backend = resolve_name(BACKENDS[name].path)()
    return backend


def _load(name: str, warn: bool = False) -> Backend | str:
    """The back end, or why it cannot run."""
    thread_count()  # raise here if LRN_THREADS is bad, so that the back end is not blamed for it
    try:
        backend = construct(name)
        _self_test(backend)
    except ModuleNotFoundError as error:
        reason = f"{error.name} is not installed (install the {BACKENDS[name].install})"
    except Exception as error:  # drivers and compilers fail in too many ways to list
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        if "cudaErrorInsufficientDriver" in reason or "cudaErrorNoDevice" in reason:
            reason = f"no NVIDIA GPU with a recent enough driver was found ({reason})"
        if warn and name in CPU_BACKENDS:
            _logger.warning("the %s back end is installed but cannot run: %s", name, reason)
    else:
        return backend
    return reason


def _self_test(backend: Backend) -> None:
    x = np.array([1, 2, 3], np.float32).repeat(144).reshape(1, 3, 12, 12)
    out = np.zeros_like(x)
    backend.compute(Parameters(3, alpha=3, beta=0.75, bias=1), [x], out)
    denominators = np.array([1 + 1 + 4, 1 + 1 + 4 + 9, 1 + 4 + 9]).reshape(1, 3, 1, 1)
    if not np.allclose(out, x / denominators**0.75, rtol=1e-5, atol=0):
        raise BackendUnavailableError("its self-test gave a wrong result")


# A fork first acquires these locks, in order, because a child that inherited a held one would hang.
# A back end adds its compiler's lock when it is imported.
FORK_LOCKS: list[Any] = [_loading]
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    for lock in FORK_LOCKS:
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

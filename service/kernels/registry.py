"""The back ends, fastest first. Each is loaded once, and must pass a self-test."""

import concurrent.futures.thread  # noqa: F401 (its fork hooks must be registered before ours)
import logging
import os
import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from service.errors import BackendUnavailableError, safe_repr
from service.kernels.backend import Backend
from service.spec.parameters import Parameters

BackendName = Literal["auto", "cuda", "numba", "numpy"]

_CLASSES = {
    "cuda": ("service.kernels.cuda.backend", "CudaBackend", "extra cuda12 or cuda13"),
    "numba": ("service.kernels.numba.backend", "NumbaBackend", "extra fast"),
    "numpy": ("service.kernels.numpy_backend", "NumpyBackend", "package again"),
}
CPU_BACKENDS = ("numba", "numpy")

_logger = logging.getLogger("lrn")
_loading = threading.RLock()


class Choice(NamedTuple):
    backend: Backend
    passed_over: dict[str, str]  # a faster back end's name, and why it cannot run


def choose(name: str, candidates: tuple[str, ...] = tuple(_CLASSES)) -> Choice:
    if name not in get_args(BackendName):
        raise BackendUnavailableError(
            f"backend: expected one of {', '.join(get_args(BackendName))}, found {safe_repr(name)}"
        )
    passed_over: dict[str, str] = {}
    for candidate in candidates if name == "auto" else (name,):
        with _loading:
            loaded = _load(candidate)
        if isinstance(loaded, Backend):
            return Choice(loaded, passed_over)
        passed_over[candidate] = loaded
    reasons = (f"the {each} back end cannot run: {why}" for each, why in passed_over.items())
    raise BackendUnavailableError("; ".join(reasons))


@cache
def construct(name: str) -> Backend:
    """The back end before its self-test, for a caller that wants to compile its kernels first."""
    module, class_name, _ = _CLASSES[name]
    backend: Backend = getattr(import_module(module), class_name)()
    return backend


@cache
def _load(name: str) -> Backend | str:
    """The back end, or why it cannot run."""
    try:
        backend = construct(name)
        _self_test(backend)
    except ModuleNotFoundError as error:
        reason = f"{error.name} is not installed (install the {_CLASSES[name][2]})"
    except Exception as error:  # drivers and compilers fail in too many ways to list
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        if "cudaErrorInsufficientDriver" in reason or "cudaErrorNoDevice" in reason:
            reason = f"no NVIDIA GPU with a recent enough driver was found ({reason})"
    else:
        return backend
    _logger.debug("the %s back end cannot run: %s", name, reason)
    return reason


def _self_test(backend: Backend) -> None:
    x = np.array([1, 2, 3], np.float32).repeat(144).reshape(1, 3, 12, 12)
    out = np.zeros_like(x)
    backend.compute(Parameters(3, alpha=3, beta=0.75, bias=1), [x], out)
    denominators = np.array([1 + 1 + 4, 1 + 1 + 4 + 9, 1 + 4 + 9]).reshape(1, 3, 1, 1)
    if not np.allclose(out, x / denominators**0.75, rtol=1e-5, atol=0):
        raise BackendUnavailableError("its self-test gave a wrong result")


_held_for_fork: list[Any] = []


def _before_fork() -> None:
    """Wait for other threads to finish loading and compiling, or the child would wait for ever."""
    _loading.acquire()
    _held_for_fork.append(_loading)
    if numba_locks := sys.modules.get("numba.core.compiler_lock"):
        numba_locks.global_compiler_lock.acquire()
        _held_for_fork.append(numba_locks.global_compiler_lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

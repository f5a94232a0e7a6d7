"""The back ends, fastest first. Each is loaded once, and must pass a self-test."""

import logging
import threading
from functools import cache
from importlib import import_module
from typing import Literal, NamedTuple, get_args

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
_loading = threading.Lock()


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
def _load(name: str) -> Backend | str:
    """The back end, or why it cannot run."""
    module, class_name, install = _CLASSES[name]
    try:
        backend: Backend = getattr(import_module(module), class_name)()
        _self_test(backend)
    except ModuleNotFoundError as error:
        reason = f"{error.name} is not installed (install the {install})"
    except Exception as error:  # drivers and compilers fail in too many ways to list
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        if "cudaErrorInsufficientDriver" in reason or "cudaErrorNoDevice" in reason:
            reason = f"no NVIDIA GPU with a recent enough driver was found ({reason})"
    else:
        return backend
    _logger.debug("the %s back end cannot run: %s", name, reason)
    return reason


def _self_test(backend: Backend) -> None:
    x = np.array([1, 2, 3], np.float32).repeat(64).reshape(1, 3, 8, 8)
    out = np.zeros_like(x)
    backend.compute(Parameters(3, alpha=3, beta=0.75, bias=1), [x], out)
    denominators = np.array([1 + 1 + 4, 1 + 1 + 4 + 9, 1 + 4 + 9]).reshape(1, 3, 1, 1)
    if not np.allclose(out, x / denominators**0.75, rtol=1e-5, atol=0):
        raise BackendUnavailableError("its self-test gave a wrong result")

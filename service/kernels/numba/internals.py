"""Every private name of Numba's that is used. If one is missing, the public way is taken.

That way is slower to start: nothing is kept on disk, so each process compiles for itself.
"""

import logging
import pickle
import threading
from pkgutil import resolve_name
from typing import Any

import numba

PRIVATE_NAMES = {
    "lock": "numba.core.compiler_lock:global_compiler_lock",
    "context": "numba.core.registry:cpu_target.target_context",
    "refresh": "numba.core.base:BaseContext.refresh",
    "dumps": "numba.core.serialize:dumps",
    "reduce": "numba.core.compiler:CompileResult._reduce",
    "rebuild": "numba.core.compiler:CompileResult._rebuild",
    "entry_point": "numba.core.compiler:CompileResult.entry_point",
    "_nrt": "numba.core.cpu:CPUTargetOptions._nrt",
    "no_cfunc_wrapper": "numba.core.cpu:CPUTargetOptions.no_cfunc_wrapper",
}

_logger = logging.getLogger("lrn")


def _look_up() -> dict[str, Any]:
    """All of the names, or none."""
    try:
        return {key: resolve_name(path) for key, path in PRIVATE_NAMES.items()}
    except (ImportError, AttributeError) as error:
        _logger.warning(
            "Numba %s has changed its internals (%s), so every process compiles the kernels anew",
            numba.__version__,
            error,
        )
        return {}


_found = _look_up()

CAN_STORE = bool(_found)
# Numba holds this while it compiles or loads any function.
COMPILER_LOCK: Any = _found.get("lock") or threading.RLock()
# The kernels allocate nothing and are never called from C. Saying so shortens the compile.
LEAN_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True} if _found else {}


def compile_function(function: Any, signature: tuple[Any, ...]) -> tuple[Any, bytes | None]:
    """Returns what to call, and the compiled code for `restore` if that can be had."""
    function.compile(signature)
    if not CAN_STORE:
        return function, None
    result = function.overloads[signature]
    return result.entry_point, _found["dumps"](_found["reduce"](result))


def restore(code: bytes) -> Any:
    """What to call, from the code that `compile_function` gave in any process."""
    _found["refresh"](_found["context"])
    return _found["rebuild"](_found["context"], *pickle.loads(code)).entry_point

"""All the private Numba names that this project uses.

If one is missing, the code uses only Numba's public API. Nothing is then cached on disk, so each
process compiles the kernels for itself, and starts more slowly.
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
    """Resolve all the private names. Returns an empty dict if any of them is missing."""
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
    """Returns the callable, and its serialised code for `restore` if Numba can provide that."""
    function.compile(signature)
    if not CAN_STORE:
        return function, None
    result = function.overloads[signature]
    return result.entry_point, _found["dumps"](_found["reduce"](result))


def restore(code: bytes) -> Any:
    """Rebuild the callable from code that `compile_function` returned, in any process."""
    _found["refresh"](_found["context"])
    return _found["rebuild"](_found["context"], *pickle.loads(code)).entry_point

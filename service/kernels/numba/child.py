"""Fills the disk cache from a child process, since Numba's compiler holds the GIL for seconds."""

import logging
import os
import pickle
import subprocess
import sys
import threading

from service.kernels.numba.passes import passes_for
from service.kernels.plan import Plan

_logger = logging.getLogger("lrn")


def compile_in_child(plan: Plan, background: bool) -> None:
    """Wait for the child. If it fails, the caller's own compile succeeds or gives the reason."""
    # Importing Numba is slow, so the child lowers its priority first.
    program = "import os; os.nice(19); " if background and hasattr(os, "nice") else ""
    program += f"import sys; sys.path[:] = {sys.path!a}; import {__name__} as it; it.child_main()"
    try:
        with subprocess.Popen(
            [sys.executable, "-c", program], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            assert child.stdin
            pickle.dump(plan, child.stdin)
            child.stdin.flush()
            child.wait()
    except OSError as error:
        _logger.debug("cannot compile in a child process: %s", error)


def child_main() -> None:
    plan = pickle.load(sys.stdin.buffer)
    # On Windows a pending read of standard input blocks the loading of libraries. There an
    # orphan just finishes its compile.
    if sys.platform != "win32":
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    for each in passes_for(plan):
        each.kernel.compile()
    os._exit(0)  # a normal exit would spend time on tearing the compiler down


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)

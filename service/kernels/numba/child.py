"""Fills the disk cache from a child process, since Numba holds the GIL while it compiles."""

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
    """Compile the plan's kernels in a child process, and wait for it.

    A failure is ignored: the caller then compiles them itself, and sees any error.
    """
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
    # On Windows, a pending read of standard input blocks the loading of libraries. So there the
    # child does not watch its parent, and finishes compiling even if the parent dies.
    if sys.platform != "win32":
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    for each in passes_for(plan):
        each.kernel.compile()
    os._exit(0)  # a normal exit would spend time on tearing the compiler down


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)

"""Reads an untrusted file in a child process, which has limits on its time and memory.

A few bytes of a model or a pickle can ask for endless work, or for gigabytes of zeros. There are
too many ways to check for each, and the only way to interrupt native code is to end its process.
"""

import faulthandler
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from service.errors import LimitExceededError
from service.tools.files.opening import reporting_parse_errors

T = TypeVar("T")


class Limits(NamedTuple):
    seconds: int
    memory_bytes: int  # on top of what the process already uses; enforced only on Linux
    advice: str = ""  # added to the error message if a file exceeds the limits


def read_bounded(path: Path, kind: str, limits: Limits, read: Callable[[], T]) -> T:
    """Call `read` in a child process. If it fails, raise a one-line error that names the `kind`.

    Both `read` and its result must be picklable.
    """
    # A fork saves importing the libraries again.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(
        target=_read_in_child, args=(path, kind, limits, read, receiver, sender)
    )
    with receiver, sender:
        child.start()
        try:
            sender.close()
            outcome: T | Exception = receiver.recv()
        except EOFError:
            raise LimitExceededError(
                f"{path}: it cannot be loaded within {limits.seconds} s and "
                f"{limits.memory_bytes >> 20} MiB, the limits for a file of its size{limits.advice}"
            ) from None
        finally:
            child.kill()
            child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _read_in_child(
    path: Path,
    kind: str,
    limits: Limits,
    read: Callable[[], Any],
    receiver: Connection,
    sender: Connection,
) -> None:
    """Send the result or the error. At a limit, exit and send nothing."""
    try:
        receiver.close()  # so that sending fails if the parent has been killed
        faulthandler.disable()
        # This timer needs no GIL, so it also ends a loop in native code.
        silence = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(limits.seconds, exit=True, file=silence)
        _limit_memory(limits.memory_bytes)
        with reporting_parse_errors(path, kind):
            result = read()
        sender.send(result)
    except MemoryError:
        pass
    except Exception as error:
        sender.send(error)
    finally:
        os._exit(0)  # exit here, so that Ctrl-C prints no traceback


def _limit_memory(extra_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or soft > used + extra_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (used + extra_bytes, hard))

"""Reads an untrusted file in a child process, which has limits on its time and memory.

A few bytes of a model or a pickle can ask for endless work, or for gigabytes of zeros. There are
too many ways to list them all, and only ending a process interrupts a library's own code.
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
from service.tools.files.opening import parsing

T = TypeVar("T")


class Limits(NamedTuple):
    seconds: int
    memory_bytes: int  # beyond what the process has already. Only Linux can enforce it
    advice: str = ""  # for a file that passes them


def read_bounded(path: Path, kind: str, limits: Limits, read: Callable[[], T]) -> T:
    """Return what `read` returns, or raise its error in one line that names the file's `kind`.

    The function and its result must be ones that can be pickled.
    """
    # A fork saves importing the libraries again.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_read, args=(path, kind, limits, read, receiver, sender))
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


def _read(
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
        with parsing(path, kind):
            result = read()
        sender.send(result)
    except MemoryError:
        pass
    except Exception as error:
        sender.send(error)
    finally:
        os._exit(0)  # without a traceback for Ctrl-C


def _limit_memory(extra_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or soft > used + extra_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (used + extra_bytes, hard))

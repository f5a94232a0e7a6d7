"""Loads what `torch.save` wrote, as weights only, and names the tensors in it."""

import faulthandler
import multiprocessing
import os
import pickle
import reprlib
import sys
import zipfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from service.cli.files import parsing
from service.errors import InvalidTensorError, LimitExceededError, LrnError

# A container may hold another many times over, or itself, so a tiny file can have endless names.
_MAX_NAME_CHARACTERS = 20_000_000
_NAMED_TYPES = (torch.Tensor, dict, list, tuple)
# The time and memory allowed for loading any file. Both grow with its size.
_BASE_SECONDS = 5
_BASE_BYTES = 512 << 20


def named_tensors(path: Path, unpacked_bytes: int) -> Iterator[tuple[str, Any]]:
    """Yield each tensor with its keys joined by dots, in the file's order."""
    _check_cost(path, unpacked_bytes)
    document = _load(path)
    pending, characters = [("", document)], 0
    entries: dict[int, list[tuple[Any, Any]]] = {}  # by id, so that no container is scanned twice
    while pending:
        name, value = pending.pop()
        if isinstance(value, torch.Tensor):
            yield name[1:], value
        elif isinstance(value, _NAMED_TYPES):
            if id(value) not in entries:
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                entries[id(value)] = [pair for pair in pairs if isinstance(pair[1], _NAMED_TYPES)]
            for key, each in reversed(entries[id(value)]):
                inner = f"{name}.{key if isinstance(key, str | int) else reprlib.repr(key)}"
                pending.append((inner, each))
                if (characters := characters + len(inner)) > _MAX_NAME_CHARACTERS:
                    raise LimitExceededError(
                        f"{path}: the names of its nested entries exceed {_MAX_NAME_CHARACTERS} "
                        "characters in all; save the tensor by itself"
                    )


def _check_cost(path: Path, unpacked_bytes: int) -> None:
    """Load the file once in a child process with limits, and refuse it if that fails.

    Even as weights only, a few bytes of pickle can ask for endless hashing or gigabytes of zeros.
    There are too many ways to list, and only ending its process interrupts them.
    """
    seconds = _BASE_SECONDS + path.stat().st_size // 1_000_000
    memory = _BASE_BYTES + 4 * unpacked_bytes
    # A fork saves importing PyTorch again.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_trial_load, args=(path, seconds, memory, sender))
    with receiver, sender:
        child.start()
        try:
            sender.close()
            if problem := receiver.recv():
                raise InvalidTensorError(problem)
        except EOFError:
            raise LimitExceededError(
                f"{path}: it cannot be loaded within {seconds} s and {memory >> 20} MiB, the "
                "limits for a file of its size; save the tensor by itself"
            ) from None
        finally:
            child.kill()
            child.join()


def _trial_load(path: Path, seconds: int, memory: int, sender: Connection) -> None:
    """Send why the file cannot be loaded, or None. At a limit, exit and send nothing."""
    try:
        faulthandler.disable()
        # This timer needs no GIL, and still works if the parent is killed.
        faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        if sys.platform == "linux":
            import resource

            used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or soft > used + memory:
                resource.setrlimit(resource.RLIMIT_DATA, (used + memory, hard))
        with parsing(path, f"a {path.suffix} file"):
            _load(path)
        sender.send(None)
    except LrnError as error:
        sender.send(error.detail)
    finally:
        os._exit(0)  # without a traceback for MemoryError or Ctrl-C


def _load(path: Path) -> Any:
    if torch.__version__ < "2.10":  # CVE-2025-32434 and CVE-2026-24747
        raise InvalidTensorError(
            f"{path}: before PyTorch 2.10 a file could run code even when loaded as weights only, "
            f"and this is {torch.__version__}; upgrade it, or save the tensor as .npy"
        )
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "weights_only" not in str(error):
            raise
        # PyTorch's own message advises loading it unsafely.
        raise InvalidTensorError(f"{path}: {_why_refused(path)}") from None


def _why_refused(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(2)
    if start == b"PK":
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if "constants.pkl" in names:
                return "it is a TorchScript program; save a tensor with torch.save"
            with archive.open(names["data.pkl"]) as pickled:
                start = pickled.read(2)
    if not start.startswith(pickle.PROTO):
        return "it is not what torch.save writes by default"
    if start in (b"\x80\x04", b"\x80\x05"):
        return (
            f"it uses pickle protocol {start[1]}, which PyTorch cannot load without running its "
            "code; save it with torch.save and no pickle_protocol"
        )
    return (
        "it is damaged, or holds objects that only running its code could load, such as a model "
        "or a NumPy array; save a tensor, or a dict of tensors"
    )

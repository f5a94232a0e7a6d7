"""Loads what `torch.save` wrote, as weights only, and names the tensors in it."""

import pickle
import reprlib
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from service.errors import InvalidTensorError, LimitExceededError
from service.tools.files.bounded import Limits, read_bounded

# A container can hold itself, or another one many times, so a tiny file can yield endless names.
_MAX_NAME_CHARACTERS = 20_000_000
_NAMED_TYPES = (torch.Tensor, dict, list, tuple)
# The time and memory allowed for loading the smallest file. A larger file gets more of both.
_BASE_SECONDS = 5
_BASE_BYTES = 512 << 20


def named_tensors(path: Path, unpacked_bytes: int) -> Iterator[tuple[str, Any]]:
    """Yield each tensor in the file's order, named by the keys that lead to it, joined by dots."""
    # Even as weights only, a pickle can ask for endless work, so a child process tries it first.
    seconds = _BASE_SECONDS + path.stat().st_size // 1_000_000
    limits = Limits(seconds, _BASE_BYTES + 4 * unpacked_bytes, "; save the tensor by itself")
    read_bounded(path, f"a {path.suffix} file", limits, partial(_trial_load, path))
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


def _trial_load(path: Path) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _load(path)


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

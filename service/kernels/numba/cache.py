"""Compiled kernels, kept on disk. A damaged, stale or unwritable file only costs a compile.

Numba's own cache has no checksum, watches only the entry point's source file, ignores a folder that
is read-only, and keeps an index in which two processes that save at once can swap their kernels.
"""

import gzip
import hashlib
import logging
import os
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import numba

from service.kernels.numba import internals, processor
from service.kernels.permissions import is_trusted, make_folder, read_trusted
from service.kernels.registry import FORK_LOCKS
from service.signals import signals_deferred

_PACKAGE = Path(__file__).parent

_logger = logging.getLogger("lrn")
FORK_LOCKS.append(internals.COMPILER_LOCK)


class Kernel:
    """A Numba function, for one signature. Arguments are not checked against it."""

    def __init__(self, function: Any, signature: tuple[Any, ...]) -> None:
        self._function, self._signature = function, signature
        self._compiled: Any = None
        self.name = f"{function.__name__}{tuple(map(str, signature))}"
        digest = hashlib.sha256(_STAMP + self.name.encode()).hexdigest()
        self._file_name = f"{function.__name__}-{digest[:32]}.nbc"

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    @property
    def is_ready(self) -> bool:
        return self._compiled is not None

    def load(self) -> bool:
        """Make the kernel ready if the disk has it. Returns whether it is ready."""
        with internals.COMPILER_LOCK:
            if not self.is_ready and (code := _read(self._file_name)):
                self._compiled = internals.restore(code)
        return self.is_ready

    def compile(self) -> None:
        """Make the kernel ready: from the disk if it is there, or else by compiling and saving."""
        if self.is_ready:
            return
        # Ctrl-C inside the compiler could leave one of its locks held for good.
        with signals_deferred(), internals.COMPILER_LOCK:
            if not self.load():
                self._compiled, code = internals.compile_function(self._function, self._signature)
                if code:
                    _write(self._file_name, code)


def writable_folder() -> Path | None:
    return next(filter(_is_writable, _folders()), None)


def _folders() -> Iterator[Path]:
    """Where kernels may be kept, in order of preference.

    Only this module creates these folders, so a permissive umask never decides their mode.
    """
    if not internals.CAN_STORE:
        return
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "lrn-service/kernels")
    yield _PACKAGE / "__pycache__/kernels"
    with suppress(RuntimeError):  # a container's user may have no home
        user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        yield Path(user_cache, "lrn-service/kernels")


def _is_writable(folder: Path) -> bool:
    try:
        make_folder(folder)
        if not is_trusted(folder.stat()):
            _warn_untrusted(folder)
            return False
        # tempfile would keep retrying in a folder that Windows denies.
        (probe := folder / f"{uuid.uuid4().hex}.tmp").touch()
        probe.unlink()
    except OSError:
        return False
    return True


@cache
def _warn_untrusted(folder: Path) -> None:
    _logger.warning("the kernel cache %s is not used, because another user can write it", folder)


def _read(name: str) -> bytes | None:
    """Look in the first writable folder, and in the read-only ones before it."""
    for folder in _folders():
        with suppress(OSError, EOFError, zlib.error):
            if packed := read_trusted(folder / name):
                return gzip.decompress(packed)  # gzip's CRC catches a damaged file
        if _is_writable(folder):
            break
    return None


def _write(name: str, code: bytes) -> None:
    if not (folder := writable_folder()):
        return
    draft = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o644)) as file:
            file.write(gzip.compress(code, 1))
        draft.replace(folder / name)
    except OSError as error:
        _logger.warning("a compiled Numba kernel could not be saved: %s", error)
    finally:
        with suppress(OSError):
            draft.unlink()


def _stamp() -> bytes:
    """A digest of all that goes into a kernel: the compiler, its target and the source files."""
    versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
    digest = hashlib.sha256(repr((versions, processor.TARGET)).encode())
    for path in (*sorted(_PACKAGE.glob("*.py")), _PACKAGE.parent / "plan.py"):
        digest.update(path.read_bytes())
    return digest.digest()


# Compute this on import, since the files may be upgraded while this process runs the old code.
_STAMP = _stamp()

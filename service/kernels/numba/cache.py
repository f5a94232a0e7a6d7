"""Compiled kernels, kept on disk. A damaged, stale or unwritable file only costs a compile."""

import gzip
import hashlib
import logging
import pickle
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import FunctionCache, NullCache
from numba.core.compiler_lock import global_compiler_lock

from service.kernels.registry import FORK_LOCKS

_logger = logging.getLogger("lrn")
FORK_LOCKS.append(global_compiler_lock)


class Kernel:
    """A Numba function, for one signature. Arguments are not checked against it."""

    def __init__(self, function: Any, signature: tuple[Any, ...]) -> None:
        self._function, self._signature = function, signature
        self._compiled: Any = None
        self.name = f"{function.__name__}{tuple(map(str, signature))}"

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled.entry_point(*arguments)

    @property
    def is_ready(self) -> bool:
        return self._compiled is not None

    def load(self) -> bool:
        """Make the kernel ready if the disk has it. Returns whether it is ready."""
        if not self.is_ready:
            with global_compiler_lock:
                self._compiled = self._compiled or _disk_cache(self._function).load_overload(
                    self._signature, self._function.targetctx
                )
        return self.is_ready

    def compile(self) -> None:
        """Make the kernel ready: from the disk if it is there, or else by compiling and saving."""
        if self.is_ready:
            return
        with global_compiler_lock:
            if self.load():
                return
            self._function.compile(self._signature)
            self._compiled = self._function.overloads[self._signature]
            try:
                _disk_cache(self._function).save_overload(self._signature, self._compiled)
            except OSError as error:
                _logger.warning("a compiled Numba kernel could not be saved: %s", error)


def _disk_cache(function: Any) -> Any:
    """Numba picks the folder and serialises the code, and `_Files` stores it."""
    try:
        disk = FunctionCache(function.py_func)
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return NullCache()
    disk._cache_file = _Files(Path(disk.cache_path), function.__name__)
    return disk


class _Files:
    """Stands in for Numba's store, with one checked file for each signature and processor.

    Numba's own store has no checksum, watches only the entry point's source file, and keeps an
    index in which two processes that save at once can swap their kernels.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def load(self, key: Any) -> Any:
        try:
            content = gzip.decompress(self._path(key).read_bytes())  # which checks a CRC
        except (OSError, EOFError, zlib.error):
            return None
        return pickle.loads(content.removeprefix(_STAMP)) if content.startswith(_STAMP) else None

    def save(self, key: Any, data: Any) -> None:
        partial = self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            partial.write_bytes(gzip.compress(_STAMP + serialize.dumps(data), 1))
            partial.replace(self._path(key))
        finally:
            with suppress(OSError):
                partial.unlink()

    def _path(self, key: Any) -> Path:
        signature, processor, _ = key
        identity = repr((signature, processor, sys.implementation.cache_tag))
        return (
            self._folder / f"{self._name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.nbc"
        )


def _source_stamp() -> bytes:
    """A digest of all that goes into a kernel: the compiler, this package and the plan's limits."""
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__}".encode())
    package = Path(__file__).parent
    for path in (*sorted(package.glob("*.py")), package.parent / "plan.py"):
        digest.update(path.read_bytes())
    return digest.digest()


# Taken on import, since the files may be upgraded while this process runs the old code.
_STAMP = _source_stamp()

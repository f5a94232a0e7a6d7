"""Files that are mapped for reading, and files that are written all or not at all."""

import errno
import mmap
import os
import secrets
import shutil
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from service.errors import InvalidTensorError, LimitExceededError, LrnError, MalformedRequestError


def regular_file_size(path: Path) -> int:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InvalidTensorError(f"{path}: expected a regular file, found a pipe or a device")
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            raise InvalidTensorError(f"{path}: the file is empty")
    return size


def check_limit(name: object, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise LimitExceededError(f"{name}: expected at most {limit} bytes, found {size}{advice}")


def mapped(path: Path, writable: bool = False) -> mmap.mmap:
    regular_file_size(path)
    with path.open("r+b" if writable else "rb") as file:
        return mmap.mmap(
            file.fileno(), 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        )


@contextmanager
def unchanged(paths: Sequence[Path]) -> Iterator[Callable[[], None]]:
    """Fail if a file is written during the block. Yields the check, to be called sooner too."""

    def version(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_size, status.st_mtime_ns

    def check() -> None:
        for path, first in versions.items():
            if version(path) != first:
                raise InvalidTensorError(f"{path}: the file changed while it was being read")

    versions = {path: version(path) for path in paths}
    yield check
    check()


@contextmanager
def parsing(name: object, kind: str) -> Iterator[None]:
    """Turn a library's complaint about a file into one line. They raise all sorts of things."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (LrnError, ImportError):
        raise
    except Exception as error:
        cause = ascii(str(error).strip().partition("\n")[0][:160] or type(error).__name__)[1:-1]
        raise MalformedRequestError(f"{name}: cannot be read as {kind}: {cause}") from None


@contextmanager
def written_atomically(path: Path, size: int) -> Iterator[mmap.mmap]:
    """A file of zeros, which takes the place of `path` only if the block succeeds."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "the output must be a regular file", str(path))
    temporary = target.with_name(f".lrn-{secrets.token_hex(6)}.tmp")
    with _exiting_on_signals():
        try:
            try:
                _allocate(temporary, size)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
            memory = mapped(temporary, writable=True)
            if target.exists():
                shutil.copymode(target, temporary)
            yield memory
            memory.flush()
            if os.name == "nt":  # Windows does not rename a mapped file
                memory.close()
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Make the signals that end a process unwind it, so that a temporary file is removed."""
    names = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
    known = (getattr(signal, name) for name in names if hasattr(signal, name))
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    fatal = [each for each in known if signal.getsignal(each) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def _allocate(path: Path, size: int) -> None:
    with path.open("xb") as file:
        # A full disk must fail here: under a sparse mapping it would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)

"""Creates the SDK's files in /dev/shm, and lets a server detect the ones that are abandoned.

The SDK holds a shared lock on each file. The lock belongs to the mapping, so it ends with the last
process that has the array, however that process dies. No process ids are involved, so this works
between containers too. Other clients hold no lock, so only files named with `PREFIX` are checked.

A server holds a separate lock (fcntl, not flock) while it maps the file, so that the SDK can tell
when the server has died.
"""

import mmap
import os
import secrets
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

FOLDER = Path("/dev/shm")
PREFIX = "lrn-sdk-"

# A symbolic link could lead to any file that the server can open, and opening a pipe could block.
OPEN_FLAGS = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_RANGE_LOCK = struct.Struct("h30x")  # a struct flock, whose zeros mean the whole file


def create(size: int) -> tuple[Path, os.stat_result, mmap.mmap]:
    """Create a locked file of zeros. Returns its path, its `stat` result and its mapping."""
    path = FOLDER / f"{PREFIX}{secrets.token_hex(16)}"
    draft = path.with_name(f".{path.name}")
    file = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_SH)
        draft.rename(path)
        # Reserve the memory now. If /dev/shm were full, a later write would crash the process.
        os.posix_fallocate(file, 0, size)
        return path, os.fstat(file), mmap.mmap(file, size)
    except FileNotFoundError:  # a server removed the draft before it was locked
        return create(size)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, f"{error.strerror}, for {size} bytes", FOLDER) from None
        raise
    finally:
        os.close(file)


def release(path: Path) -> None:
    """Remove a file, and set its mode to 0 to tell the server that it has been released.

    The lock alone would not show that, because a forked child may still hold it.
    """
    with suppress(FileNotFoundError):
        path.chmod(0)
        path.unlink()


def is_abandoned(file: int) -> bool:
    """Whether the SDK has released this open file, or no SDK process has it mapped any more."""
    if not stat.S_IMODE(os.fstat(file).st_mode):
        return True
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(file, fcntl.LOCK_UN)
    return True


def mark_served(file: int) -> None:
    """Take the server's lock on an open file. It lasts while the file stays open or mapped."""
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, _RANGE_LOCK.pack(fcntl.F_RDLCK))


def may_be_served(path: Path) -> bool:
    """Whether a server holds its lock on the file. Also true if that cannot be checked."""
    try:
        with path.open("rb") as file:
            holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _RANGE_LOCK.pack(fcntl.F_WRLCK))
    except OSError:
        return True
    return _RANGE_LOCK.unpack(holder) != (fcntl.F_UNLCK,)


def remove_abandoned() -> None:
    """Remove the files, and the drafts, that dead processes have left."""
    for path in FOLDER.glob(f"*{PREFIX}*"):
        if path.name.removeprefix(".").startswith(PREFIX):
            with suppress(OSError):  # it has gone, or is another user's
                _remove_if_abandoned(path)


def _remove_if_abandoned(path: Path) -> None:
    if not stat.S_IMODE(path.lstat().st_mode):  # its creator died partway through `release`
        path.unlink()
        return
    file = os.open(path, OPEN_FLAGS)
    try:
        if is_abandoned(file):
            path.unlink()
    finally:
        os.close(file)

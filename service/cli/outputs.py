"""Decides whether a path may be written, and writes files all or not at all.

An output has no name until it is complete, so the system discards it however the process ends.
"""

import errno
import os
import secrets
import shutil
import signal
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_MAX_LINKS = 40  # as in Linux
_HIDDEN_PREFIX = ".lrn-"
_ACL = "system.posix_acl_access"


def check_output(path: str | Path, keep: Iterable[str | Path] = ()) -> Path:
    """Refuse a path that must not be written, or return the file that it leads to.

    `keep` names the files that the command reads and must not replace. Pass the user's own text,
    because a `Path` drops a final slash.
    """
    name = os.fspath(path)
    if name == "-" or _is_open_descriptor(Path(name)):
        raise _refusal(name, "the output must be a regular file, not a stream")
    if os.path.basename(name) in ("", ".", "..") or Path(name).is_dir():  # noqa: PTH119
        raise _refusal(name, "the output must be a regular file, not a folder")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(Path(name).stat().st_mode):
            raise _refusal(name, "the output must be a regular file, not a pipe or a device")
        for each in keep:
            if Path(each).exists() and Path(each).samefile(name):
                raise _refusal(name, f"the output would replace {each}, which this command reads")
        if not os.access(name, os.W_OK):
            raise _refusal(name, "the file is write-protected")
    return Path(name).resolve()


@contextmanager
def replacing(*paths: str | Path, keep: Sequence[str | Path] = ()) -> Iterator[list[BinaryIO]]:
    """Yield an empty file for each path. They replace the paths, in order, if the block succeeds.

    A replaced file keeps its mode, and its owner where that is allowed. Windows cannot replace a
    file that is open or mapped, so let go of those within the block.
    """
    targets = [check_output(path, keep) for path in paths]
    with _blaming(paths[-1]), ExitStack() as stack:
        files = [stack.enter_context(_unnamed_file(target.parent)) for target in targets]
        yield files
        for file, target in zip(files, targets, strict=True):
            file.flush()
            if target.exists():  # a power cut must not leave an empty file in its place
                os.fsync(file.fileno())
        stack.enter_context(_signals_deferred())
        staged = [_hidden_name(target.parent) for target in targets]
        for file, hidden, target in zip(files, staged, targets, strict=True):
            stack.callback(hidden.unlink, missing_ok=True)
            with file:
                _give_name(file, hidden, target)
        for hidden, target in zip(staged, targets, strict=True):
            hidden.replace(target)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Add files to a folder, by their relative paths. Refuse to change one that is there."""
    missing = {}
    for name, data in files.items():
        path = folder / name
        if not path.is_file():
            check_output(path)
            missing[name] = data
        elif path.stat().st_size != len(data) or path.read_bytes() != data:
            raise _refusal(path, "it would be changed, so choose another folder")
    folder = folder.resolve()
    base = next(each for each in (folder, *folder.parents) if each.exists())
    if not base.is_dir():  # Windows would report another error
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(base))
    staged = _hidden_name(base)
    with _signals_deferred(), _blaming(folder):
        try:
            for name, data in missing.items():
                path = staged / folder.relative_to(base) / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            if missing:
                _move_into(staged, base)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def _move_into(source: Path, folder: Path) -> None:
    """Move the contents of `source`. A folder that is new appears whole, by one rename."""
    for each in list(source.iterdir()):
        if (folder / each.name).is_dir():
            _move_into(each, folder / each.name)
        else:
            each.rename(folder / each.name)


def _is_open_descriptor(path: Path) -> bool:
    """Whether the path leads through /dev/fd, as /dev/stdout does, even to a regular file."""
    for _ in range(_MAX_LINKS):
        folder = Path(os.path.realpath(path.parent))
        if folder.name == "fd" and folder.parts[1] in ("dev", "proc"):
            return True
        if not path.is_symlink():
            break
        path = folder / path.readlink()
    return False


def _hidden_name(folder: Path) -> Path:
    return folder / f"{_HIDDEN_PREFIX}{secrets.token_hex(6)}.tmp"


def _unnamed_file(folder: Path) -> BinaryIO:
    """Open a file that vanishes when closed. Unlike a `tempfile`, it can be linked to a name."""
    path = _hidden_name(folder)
    if sys.platform == "win32":
        return open(path, "x+b", opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY))
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has O_TMPFILE
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    with _signals_deferred():
        file = path.open("x+b")
        path.unlink()
    return file


def _give_name(file: BinaryIO, path: Path, replaced: Path) -> None:
    """Link the file to `path`, or copy it there, with the permissions of the one it replaces."""
    _copy_permissions(replaced, file)
    try:
        if sys.platform == "win32":
            os.link(file.name, path)
        else:  # Python follows the /proc link only if src_dir_fd is given, whatever its value
            os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:
        with path.open("xb") as copy:
            _copy_permissions(replaced, copy)
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())


def _copy_permissions(source: Path, file: BinaryIO) -> None:
    if sys.platform == "win32" or not source.exists():
        return
    old = source.stat()
    for owner in (-1, old.st_uid):  # a user may set the group, and only root the owner
        with suppress(OSError):
            os.fchown(file.fileno(), owner, old.st_gid)
    with suppress(PermissionError):  # FAT has no modes
        os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(file.fileno(), _ACL, os.getxattr(source, _ACL))


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back the signals that end a process, while a temporary file has a name."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (getattr(signal, name) for name in names if hasattr(signal, name))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)


@contextmanager
def _blaming(path: str | Path) -> Iterator[None]:
    """Make a system error name the user's path, and not a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or _HIDDEN_PREFIX in str(error.filename)):
            error.filename = str(path)
        raise


def _refusal(path: str | Path, reason: str) -> OSError:
    return OSError(errno.EINVAL, reason, str(path))

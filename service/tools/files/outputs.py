"""Decides whether a path may be written, and writes files completely or not at all.

An output is written in a hidden folder beside its path, and renamed once it is complete. Only a
process that is killed outright, as by SIGKILL, leaves that folder behind.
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
from types import FrameType
from typing import BinaryIO

from service.signals import TERMINATION_SIGNALS, signals_deferred

_MAX_LINKS = 40  # as in Linux
_HIDDEN_PREFIX = ".lrn-"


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
def replacing(
    *paths: str | Path, keep: Sequence[str | Path] = (), sources: Sequence[Path] = ()
) -> Iterator[list[BinaryIO]]:
    """Yield an empty file for each path. They replace the paths together if the block succeeds.

    A replaced file keeps its permissions, and its owner where that is allowed. A new file gets
    only the permissions that all the `sources` have. Windows cannot replace a file that is open or
    mapped, so close any such file before the block ends.
    """
    targets = [check_output(path, keep) for path in paths]
    with _reporting_errors_as(paths[-1]), ExitStack() as stack:
        staged = [stack.enter_context(_hidden_folder(each.parent)) / each.name for each in targets]
        files = [stack.enter_context(each.open("x+b")) for each in staged]
        for new, target in zip(staged, targets, strict=True):
            _set_permissions(new, target, sources)
        yield list(files)
        for file, target in zip(files, targets, strict=True):
            file.flush()
            if target.exists():  # a power cut must not leave an empty file in its place
                os.fsync(file.fileno())
            file.close()
        with signals_deferred(TERMINATION_SIGNALS):
            _rename_together(staged, targets)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Add files to a folder, by their relative paths. Refuse to change an existing file."""
    missing = {}
    for name, data in files.items():
        path = folder / name
        if not path.is_file():
            check_output(path)
            missing[name] = data
        elif path.stat().st_size != len(data) or path.read_bytes() != data:
            raise _refusal(path, "it would be changed, so choose another folder")
    if not missing:
        return
    folder = folder.resolve()
    base = next(each for each in (folder, *folder.parents) if each.exists())
    if not base.is_dir():  # Windows would report another error
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(base))
    with _reporting_errors_as(folder), _hidden_folder(base) as staged:
        for name, data in missing.items():
            path = staged / folder.relative_to(base) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        with signals_deferred(TERMINATION_SIGNALS):
            _move_into(staged, base)


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    """Make a private folder, and remove it when the block ends or a signal ends the process."""
    folder = parent / f"{_HIDDEN_PREFIX}{secrets.token_hex(6)}.tmp"

    def remove_and_end(number: int, frame: FrameType | None) -> None:
        stack.close()
        signal.raise_signal(number)

    with ExitStack() as stack:
        for number in TERMINATION_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, signal.default_int_handler):
                stack.callback(signal.signal, number, signal.signal(number, remove_and_end))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # On Windows, files would keep a private folder's access list after they have left it.
        folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
        yield folder


def _set_permissions(new: Path, target: Path, sources: Sequence[Path]) -> None:
    if sys.platform == "win32":
        return
    if target.exists():
        old = target.stat()
        for owner in (-1, old.st_uid):  # set the group first: only root may change the owner
            with suppress(OSError):
                os.chown(new, owner, old.st_gid)
        with suppress(PermissionError):  # FAT has no modes
            shutil.copystat(target, new)
        return
    for source in map(Path.stat, sources):
        own, allowed = new.stat(), source.st_mode
        # If the groups differ, the new file's group gets no more than the source allows everyone.
        if own.st_gid != source.st_gid:
            allowed &= 0o707 | (allowed & 0o007) << 3
        with suppress(PermissionError):
            new.chmod(stat.S_IMODE(own.st_mode) & allowed)


def _rename_together(staged: Sequence[Path], targets: Sequence[Path]) -> None:
    """Put the files in place, so that no old one is ever beside a new one.

    A model would give wrong results with another model's weights. So when there are several files,
    the old ones are first moved aside. They are moved back if a later step fails.
    """
    moves = list(zip(staged, targets, strict=True))
    if len(moves) > 1:
        aside = [(old, new.with_suffix(".old")) for new, old in moves[::-1] if old.exists()]
        moves = aside + moves
    with ExitStack() as undo:
        for source, destination in moves:
            source.replace(destination)
            undo.callback(destination.replace, source)
        undo.pop_all()


def _move_into(source: Path, folder: Path) -> None:
    """Move the contents of `source` into `folder`. A new subfolder is moved in a single rename."""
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


@contextmanager
def _reporting_errors_as(path: str | Path) -> Iterator[None]:
    """Make a system error name the user's path, and not a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or _HIDDEN_PREFIX in str(error.filename)):
            error.filename = str(path)
        raise


def _refusal(path: str | Path, reason: str) -> OSError:
    return OSError(errno.EINVAL, reason, str(path))

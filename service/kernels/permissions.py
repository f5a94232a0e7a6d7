"""Keeps other users out of the caches of compiled kernels, since loading a kernel runs its code."""

import os
import stat
import sys
from pathlib import Path


def make_folder(folder: Path) -> None:
    """Create a folder and its missing parents so that only their owner can write them."""
    for each in (*reversed(folder.parents), folder):
        each.mkdir(0o755, exist_ok=True)


def is_trusted(status: os.stat_result, may_be_sticky: bool = False) -> bool:
    """Whether only this user and root can write a file or a folder. Windows has no such modes.

    `may_be_sticky` also accepts a sticky folder, such as /tmp. Others can add files to one, but
    cannot replace the files that are already there.
    """
    if sys.platform == "win32":
        return True
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    sticky_protects_it = may_be_sticky and status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and bool(sticky_protects_it or not others_can_write)


def read_trusted(path: Path) -> bytes | None:
    """The file's bytes, or None if another user could have written it or put it in its folder."""
    if sys.platform == "win32":
        return path.read_bytes()
    # Check the open descriptors and not the path, because anyone who can write a parent folder
    # could swap the file. A symbolic link could lead to any file, and opening a pipe could block.
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(path, "rb", opener=lambda *_: os.open(path.name, flags, dir_fd=folder)) as file:
            trusted = is_trusted(os.fstat(folder)) and is_trusted(os.fstat(file.fileno()))
            return file.read() if trusted else None
    finally:
        os.close(folder)

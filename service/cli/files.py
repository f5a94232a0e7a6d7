"""Tensor and descriptor files: mapped in bounded memory, and written all or not at all."""

import errno
import mmap
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from service.errors import InvalidTensorError, LimitExceededError
from service.spec import jsontext
from service.spec.arrays import Array
from service.wire import npy

# DxDispatch model files may hold their tensors' values.
_MAX_JSON_FILE_BYTES = 256 << 20


class MappedFile:
    def __init__(self, path: Path, writable: bool = False) -> None:
        self.name = str(path)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InvalidTensorError(f"{path}: expected a regular file, found a pipe or a device")
        with path.open("r+b" if writable else "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise InvalidTensorError(f"{path}: the file is empty")
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self.memory = mmap.mmap(file.fileno(), 0, access=access)

    @property
    def is_npy(self) -> bool:
        return self.memory[: len(npy.MAGIC)] == npy.MAGIC

    def npy_array(self) -> Array:
        start = npy.header_length(self.name, self.memory[: npy.PREFIX_BYTES])
        header = npy.parse_header(self.name, self.memory[:start])
        if (found := len(self.memory) - start) != header.data_bytes:
            raise npy.wrong_length(self.name, header, found)
        order: Any = "F" if header.fortran_order else "C"
        return np.ndarray(header.shape, header.dtype, self.memory, start, order=order)

    def release_pages(self) -> None:
        """Hand what has been touched back to the page cache. Nothing written is lost."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.memory.madvise(mmap.MADV_DONTNEED)


@contextmanager
def written_atomically(path: Path, size: int) -> Iterator[MappedFile]:
    """A file of zeros, which takes the place of `path` only if the block succeeds."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "the output must be a regular file", str(path))
    temporary = target.with_name(f".lrn-{secrets.token_hex(6)}.tmp")
    try:
        try:
            _allocate(temporary, size)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if target.exists():
            shutil.copymode(target, temporary)
        mapped = MappedFile(temporary, writable=True)
        yield mapped
        mapped.memory.flush()
        if os.name == "nt":  # which does not rename a mapped file
            mapped.memory.close()
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _allocate(path: Path, size: int) -> None:
    with path.open("xb") as file:
        # A full disk must fail here: under a sparse mapping it would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)


def read_json(path: Path) -> Any:
    """JSON, with the comments and trailing commas that DxDispatch allows."""
    with path.open("rb") as file:
        data = file.read(_MAX_JSON_FILE_BYTES + 1)
    if len(data) > _MAX_JSON_FILE_BYTES:
        raise LimitExceededError(f"{path}: expected at most {_MAX_JSON_FILE_BYTES} bytes of JSON")
    return jsontext.parse_text(jsontext.decode_text(data, str(path)), str(path), comments=True)

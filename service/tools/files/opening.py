"""Opens input files, and turns what can go wrong with them into one-line errors."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from service.errors import InvalidTensorError, LimitExceededError, LrnError, MalformedRequestError
from service.tools.files.file_arrays import MappedFile, file_changed_error


def map_file(path: Path) -> MappedFile:
    """Map a file for reading. Refuses an empty file, and a stream, which could block for ever."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InvalidTensorError(f"{path}: expected a regular file, found a pipe or a device")
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise InvalidTensorError(f"{path}: the file is empty")
        return MappedFile(file, path)


def check_limit(name: object, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise LimitExceededError(f"{name}: expected at most {limit} bytes, found {size}{advice}")


@contextmanager
def failing_if_changed(paths: Sequence[Path]) -> Iterator[None]:
    """Fail if a file is written during the block."""

    version = attrgetter("st_size", "st_mtime_ns")
    versions = {path: version(path.stat()) for path in paths}
    yield
    for path, first in versions.items():
        if version(path.stat()) != first:
            raise file_changed_error(path)


@contextmanager
def reporting_parse_errors(name: object, kind: str) -> Iterator[None]:
    """Turn any exception from a library's parser into one line that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (LrnError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
        raise MalformedRequestError(f"{name}: cannot be read as {kind}: {cause}") from None

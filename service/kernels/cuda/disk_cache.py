"""Keeps other users out of CuPy's kernel cache.

CuPy creates the cache with whatever mode the umask allows, and loads any file that it finds there.
"""

import logging
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from service.kernels.permissions import is_trusted, make_folder

_logger = logging.getLogger("lrn")


def protect() -> None:
    """Create the cache before CuPy does, and turn it off if another user can change it."""
    # A program that has imported CuPy itself runs its own kernels from that cache already.
    if "cupy" in sys.modules or not find_spec("cupy"):
        return
    try:
        _check(Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy/kernel_cache"))
    except (OSError, RuntimeError) as error:  # RuntimeError means that the user has no home
        _logger.warning("CuPy's kernel cache is not used: %s", error)
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


def _check(folder: Path) -> None:
    make_folder(folder := folder.resolve())
    os.environ["CUPY_CACHE_DIR"] = str(folder)  # so that CuPy follows no link that could change
    # CuPy opens each file by its path, so the parent folders matter too.
    for path in (*folder.parents, folder, *folder.iterdir()):
        with suppress(FileNotFoundError):  # another process has just renamed its temporary file
            if not is_trusted(path.lstat(), may_be_sticky=path in folder.parents):
                raise PermissionError(f"another user can write {path}")

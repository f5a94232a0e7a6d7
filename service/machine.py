"""How much of this machine the process may use, container limits included."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import resource

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_UNLIMITED_FILES = 1 << 20


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _read_words(path: Path) -> list[str]:
    return _read_text(path).split()


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, since a limit on any of them applies."""
    for line in filter(None, _read_text(_MEMBERSHIP).split("\n")):
        _, _, rest = line.partition(":")
        controllers, _, name = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            group = Path(name.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroup_folders("cpu"):
        quota = _read_words(group / "cpu.max") or (
            _read_words(group / "cpu.cfs_quota_us") + _read_words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def usable_memory() -> int | None:
    """The memory that this process may use, in bytes, or None if the system does not report it."""
    limits = []
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _cgroup_folders("memory"):
        words = _read_words(group / "memory.max") + _read_words(group / "memory.limit_in_bytes")
        # With cgroup v1, a limit on a parent outside the container shows only in memory.stat.
        words += re.findall(r"hierarchical_memory_limit (\d+)", _read_text(group / "memory.stat"))
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits, default=None)


def file_limit() -> int:
    """How many files this process may have open."""
    if sys.platform == "win32":
        return _UNLIMITED_FILES
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _UNLIMITED_FILES if soft == resource.RLIM_INFINITY else soft


def raise_file_limit() -> None:
    """Allow this process and its children as many open files as the system lets them have."""
    if sys.platform != "win32":
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

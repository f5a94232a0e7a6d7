"""What a server's worker processes tell each other, through files in a private folder."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from service.machine import usable_cores


class WorkerGroup(NamedTuple):
    size: int
    folder: Path | None  # None when the server is one process

    @property
    def cores(self) -> int:
        """One worker's share."""
        return max(usable_cores() // self.size, 1)

    def join(self) -> None:
        if self.folder:
            (self.folder / f"worker-{os.getpid()}").touch()

    def members(self) -> dict[int, bool]:
        """The id of each process that has joined, and whether it is still alive."""
        paths = self.folder.glob("worker-*") if self.folder else ()
        return {(pid := int(it.name.removeprefix("worker-"))): _is_alive(pid) for it in paths}

    def mark_warm(self) -> None:
        if self.folder:
            (self.folder / f"warm-{os.getpid()}").touch()

    def all_warm(self) -> bool:
        """Once true it stays true, since a replacement takes no connection before it is warm."""
        return not self.folder or len(list(self.folder.glob("warm-*"))) >= self.size

    def agree(self, name: str, proposal: int) -> int:
        """The first value that any worker proposed."""
        if not self.folder:
            return proposal
        with self.lock(name), (self.folder / name).open("a+") as file:
            print(proposal, file=file)
            file.seek(0)
            return int(file.readline())

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """The system releases it if its holder dies."""
        if not self.folder:
            yield
            return
        import fcntl  # Windows has neither this module nor workers

        with (self.folder / f"lock-{hashlib.sha256(name.encode()).hexdigest()}").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


ALONE = WorkerGroup(1, None)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True

"""Temporary files, where a JSON body stays while its request waits for memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from service.errors import OverloadedError


class Spool:
    """All of a worker's temporary files, under one limit."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    @asynccontextmanager
    async def file(self) -> AsyncIterator["SpoolFile"]:
        file = SpoolFile(self)
        try:
            yield file
        finally:
            self.used -= file.counted
            await file.close()


class SpoolFile:
    """Bytes that stay in memory until `move_to_disk` is called."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._file = SpooledTemporaryFile()  # noqa: SIM115 (`Spool.file` closes it)
        self.size = self.counted = 0
        self.on_disk = False

    async def move_to_disk(self) -> None:
        self.on_disk = True
        self._count()
        await self._call(self._file.rollover)

    async def write(self, data: memoryview) -> None:
        self.size += len(data)
        if self.on_disk:
            self._count()
        await self._call(self._file.write, data)

    async def read_into(self, target: memoryview) -> None:
        await self._call(self._file.seek, 0)
        await self._call(self._file.readinto, target)

    async def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            await asyncio.to_thread(self._file.close)

    def _count(self) -> None:
        self._spool.used += self.size - self.counted
        self.counted = self.size
        if self._spool.used > self._spool.limit:
            raise OverloadedError("the memory budget is in use, and so is LRN_SPOOL_BYTES")

    async def _call(self, method: Callable[..., Any], *arguments: Any) -> None:
        if not self.on_disk:
            method(*arguments)
            return
        try:
            await asyncio.to_thread(method, *arguments)
        except OSError as error:
            raise OverloadedError(
                f"the memory budget is in use, and the body cannot wait on disk: {error.strerror}"
            ) from None

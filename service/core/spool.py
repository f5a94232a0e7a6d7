"""Temporary files, where a JSON body stays while its request waits for memory."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any, Self

from service.errors import OverloadedError


class Spool:
    """Counts the bytes in all of a worker's temporary files against their limit."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0


class SpoolFile:
    """Bytes that stay in memory until `move_to_disk` is called."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._file = SpooledTemporaryFile()  # noqa: SIM115 (`__aexit__` closes it)
        self.size = self._counted = 0
        self.on_disk = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._spool.used -= self._counted
        with suppress(OSError):  # a full disk has been reported already
            await asyncio.to_thread(self._file.close)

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

    def _count(self) -> None:
        self._spool.used += self.size - self._counted
        self._counted = self.size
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

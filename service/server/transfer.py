"""Bodies in and out under deadlines, in pieces, so that a slow peer costs bounded time."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from starlette.types import Receive

from service.errors import (
    LimitExceededError,
    MalformedRequestError,
    UnsupportedMediaError,
    UploadTimeoutError,
    safe_repr,
)
from service.server.link import Link
from service.server.settings import Settings

T = TypeVar("T")

_INFLATED_PIECE = 1 << 18
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}


class ClientGoneError(Exception):
    """The peer left, or was cut off. There is nobody to answer."""


class Pace:
    """A transfer may not stall for `timeout`, nor fall that far behind the slowest rate."""

    def __init__(self, timeout: float, bytes_per_second: int) -> None:
        self.timeout, self.bytes_per_second = timeout, bytes_per_second
        self.moved = 0
        self.waited = 0.0  # for the peer: time in the queue is not its fault

    async def wait(self, step: Awaitable[T]) -> T:
        credit = self.moved / self.bytes_per_second - self.waited
        start = time.perf_counter()
        try:
            async with asyncio.timeout(self.timeout + min(credit, 0)):
                return await step
        finally:
            self.waited += time.perf_counter() - start


class Upload:
    """A request's body, decompressed, and never longer than the limit."""

    def __init__(
        self,
        receive: Receive,
        headers: Mapping[bytes, bytes],
        settings: Settings,
        link: Link | None,
    ) -> None:
        self._link = link
        self._receive, self._headers, self._limit = receive, headers, settings.max_body_bytes
        self.pace = Pace(settings.upload_timeout_seconds, settings.min_bytes_per_second)
        declared = int(headers.get(b"content-length", 0))
        self._chunked = b"transfer-encoding" in headers
        self.finished = not (declared or self._chunked)
        self.started = False
        self.length = None if self._chunked else declared  # None until the end, if unknown
        self._inflater: Any = None
        self._produced = 0
        self._pending = memoryview(b"")

    def check(self) -> None:
        """Refuse what the headers alone rule out."""
        self._check_length(self.length or 0)
        encoding = self._headers.get(b"content-encoding", b"identity").lower()
        if encoding in _WINDOW_BITS:
            self._inflater, self.length = zlib.decompressobj(_WINDOW_BITS[encoding]), None
        elif encoding != b"identity":
            found = safe_repr(encoding.decode("latin-1"))
            raise UnsupportedMediaError(
                f"Content-Encoding: expected gzip or deflate, found {found}"
            )

    async def read(self, most: int) -> memoryview:
        """The next bytes; none at the end."""
        if not self._pending:
            self._pending = memoryview(await self._next_piece())
        piece, self._pending = self._pending[:most], self._pending[most:]
        return piece

    async def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left, without consuming them."""
        if len(self._pending) < size:
            gathered = bytearray(self._pending)
            while len(gathered) < size and (piece := await self._next_piece()):
                gathered += piece
            self._pending = memoryview(gathered)
        return bytes(self._pending[:size])

    async def take(self, size: int) -> bytes:
        data = await self.peek(size)
        self._pending = self._pending[size:]
        return data

    async def fill(self, target: memoryview) -> int:
        """Read into `target` until it is full or the body ends, and return the count."""
        filled = 0
        while filled < len(target):
            link = None if self._pending or self._inflater or self.finished else self._link
            if link and not link.can_receive:
                filled += await self._fill_directly(link, target[filled:])
            elif piece := await self.read(len(target) - filled):
                target[filled : filled + len(piece)] = piece
                filled += len(piece)
            else:
                break
        return filled

    async def _fill_directly(self, link: Link, target: memoryview) -> int:
        link.divert(target)
        try:
            self._pending = memoryview(await self._receive_message())
        finally:
            count = link.end_diversion()
            self.pace.moved += count
        self._count(count + len(self._pending))
        return count

    async def discard(self) -> None:
        """Read on, so that a client which is still sending gets our answer and not a reset."""
        self._pending, self._inflater = memoryview(b""), None
        while not self.finished:
            await self._receive_piece()
            if self.pace.moved > 2 * self._limit + (1 << 30):
                raise ClientGoneError

    async def _next_piece(self) -> bytes:
        piece = await (self._inflate_piece() if self._inflater else self._receive_piece())
        self._count(len(piece))
        return piece

    def _count(self, produced: int) -> None:
        self._produced += produced
        self._check_length(self._produced)

    async def _receive_piece(self) -> bytes:
        while not self.finished:
            if body := await self._receive_message():
                return body
        return b""

    async def _receive_message(self) -> bytes:
        self.started = True
        try:
            ready = self._link is not None and self._link.can_receive  # then it needs no timer
            message = await (self._receive() if ready else self.pace.wait(self._receive()))
        except TimeoutError:
            raise UploadTimeoutError(
                f"the upload stalled for {self.pace.timeout:g} s, or averaged under "
                f"{self.pace.bytes_per_second:d} bytes a second, after {self.pace.moved} bytes"
            ) from None
        if message["type"] != "http.request":
            raise ClientGoneError
        self.finished = not message.get("more_body", False)
        body: bytes = message.get("body", b"")
        self.pace.moved += len(body)
        return body

    async def _inflate_piece(self) -> bytes:
        inflater = self._inflater
        while not inflater.eof:
            await asyncio.sleep(0)  # a little input may expand for a long time
            compressed = inflater.unconsumed_tail or await self._receive_piece()
            self._check_length(self.pace.moved)
            try:
                piece: bytes = inflater.decompress(compressed, _INFLATED_PIECE)
            except zlib.error as error:
                raise MalformedRequestError(f"body: cannot be decompressed: {error}") from None
            if piece:
                return piece
            if not (compressed or inflater.eof):
                raise MalformedRequestError("body: the compressed stream is cut short")
        if inflater.unused_data or await self._receive_piece():
            raise MalformedRequestError("body: expected one compressed stream, found more bytes")
        return b""

    def _check_length(self, length: int) -> None:
        if length > self._limit:
            raise LimitExceededError(
                f"body: expected at most {self._limit:d} bytes (LRN_MAX_BODY_BYTES), found "
                f"{'' if self.length else 'at least '}{length}; send a smaller batch"
            )

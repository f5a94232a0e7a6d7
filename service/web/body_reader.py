"""A request's body: read in pieces, decompressed, and never longer than the limit."""

import asyncio
import zlib
from typing import Any

from service.errors import (
    LimitExceededError,
    MalformedRequestError,
    UnsupportedMediaError,
    safe_repr,
)
from service.spec import jsontext
from service.web.connection import SHORT_BODY_BYTES
from service.web.transfer import ClientGoneError, Transfer

_NOTHING = memoryview(b"")
_INFLATED_PIECE = 1 << 17
_GZIP, _ZLIB = 31, 15  # zlib's window bits for the two formats
_ENCODINGS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": _ZLIB, "identity": None}


class BodyReader:
    """Reads a body on demand. The constructor raises if the declared length or encoding is bad."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer, self._limit = transfer, transfer.engine.settings.max_body_bytes
        self._inflater: Any = None
        self._compressed, self._pending, self._ended = b"", _NOTHING, False
        self._produced = 0  # bytes so far, after decompression
        headers = transfer.headers
        declared = None if b"transfer-encoding" in headers else headers.get(b"content-length")
        self.length = None if declared is None else int(declared)  # None if it is not known
        if self.length and self.length > self._limit:
            raise self._too_long(self.length)
        if b"content-encoding" in headers:
            self._start_inflating()

    def _start_inflating(self) -> None:
        named = [value for name, value in self._transfer.header_list if name == b"content-encoding"]
        encoding = b", ".join(named).decode("latin-1").lower() or "identity"
        if encoding not in _ENCODINGS:
            raise UnsupportedMediaError(
                f"Content-Encoding: expected one of gzip and deflate, found {safe_repr(encoding)}"
            )
        self._format = _ENCODINGS[encoding]
        if self._format:
            self._inflater, self.length = zlib.decompressobj(self._format), None

    @property
    def seconds(self) -> float:
        return self._transfer.upload.waited

    def check_connected(self) -> None:
        connection = self._transfer.connection
        if connection and connection.lost:
            raise ClientGoneError

    async def read_ahead(self) -> bool:
        """If the body is short, wait for all of it. Returns whether all of it has come."""
        if not self._ended and (self.length or 0) <= SHORT_BODY_BYTES:
            await self._gather(SHORT_BODY_BYTES + 1 - (self._produced - len(self._pending)))
        if self._ended and self._produced <= SHORT_BODY_BYTES:
            self.length = self._produced
        return self._produced == self.length

    async def read(self, most: int) -> memoryview:
        """Return up to `most` bytes. The result is empty only at the end of the body."""
        await self._gather(1)
        piece, self._pending = self._pending[:most], self._pending[most:]
        return piece

    async def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left, without consuming them."""
        if not self._ended:
            await self._gather(size)
        return bytes(self._pending[:size])

    async def _gather(self, size: int) -> None:
        """Read until `size` bytes are pending, or the body ends."""
        earlier, piece = bytearray(), self._pending
        while len(earlier) + len(piece) < size and not self._ended:
            earlier += piece
            piece = memoryview(await (self._inflate() if self._inflater else self._receive()))
            self._count(len(piece))
        self._pending = memoryview(earlier + piece) if earlier else piece

    async def take(self, size: int) -> bytes:
        data = await self.peek(size)
        self._pending = self._pending[size:]
        return data

    async def short_json(self, what: str) -> Any:
        """Parse short JSON. It needs no admission, as `ConnectionLimits` counts its bytes."""
        jsontext.check_size(self.length or 0, what)
        return jsontext.parse_bytes(await self.take(jsontext.MAX_DESCRIPTOR_BYTES + 1), what)

    async def fill(self, target: memoryview) -> int:
        """Read until `target` is full or the body ends, and return the count."""
        filled, connection = 0, self._transfer.connection
        while filled < len(target):
            if self._pending:
                count = min(len(self._pending), len(target) - filled)
                target[filled : filled + count] = self._pending[:count]
                filled, self._pending = filled + count, self._pending[count:]
            elif self._ended:
                break
            elif connection and not (self._inflater or connection.can_receive):
                connection.divert(target[filled:])
                try:
                    self._pending = memoryview(await self._receive())
                finally:
                    count = connection.end_diversion()
                self._count(count + len(self._pending))
                filled += count
            else:
                await self._gather(1)
        return filled

    async def _receive(self) -> bytes:
        """Return the next bytes as the client sent them. The result may be empty before the end."""
        transfer = self._transfer
        body: bytes = (await transfer.receive()).get("body", b"")
        self._ended = transfer.upload_finished and not self._inflater
        if transfer.upload.moved > self._limit:
            raise self._too_long(transfer.upload.moved)
        return body

    async def _inflate(self) -> bytes:
        """Return the next decompressed bytes. The result may be empty before the end."""
        await asyncio.sleep(0)  # let other requests run, since a little input can expand hugely
        inflater, compressed = self._inflater, self._compressed
        while not (compressed or self._transfer.upload_finished):
            compressed = await self._receive()
        if inflater.eof:
            if not compressed:
                self._ended = True
                return b""
            if self._format != _GZIP or compressed[0] != 0x1F:  # 0x1F starts another gzip member
                raise MalformedRequestError("body: found more bytes after the compressed data")
            inflater = self._inflater = zlib.decompressobj(_GZIP)
        try:
            piece: bytes = inflater.decompress(compressed, _INFLATED_PIECE)
        except zlib.error as error:
            raise MalformedRequestError(f"body: cannot be decompressed: {error}") from None
        self._compressed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if not (piece or compressed or inflater.eof):
            raise MalformedRequestError("body: the compressed stream is cut short")
        return piece

    def _count(self, produced: int) -> None:
        self._produced += produced
        if self._produced > self._limit:
            raise self._too_long(self._produced)

    def _too_long(self, length: int) -> LimitExceededError:
        return LimitExceededError(
            f"body: expected at most {self._limit:d} bytes (LRN_MAX_BODY_BYTES), found "
            f"{'' if self.length else 'at least '}{length}; send a smaller batch"
        )

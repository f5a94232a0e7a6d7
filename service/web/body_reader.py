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
from service.web.transfer import SHORT_BODY_BYTES, ClientGoneError, Connection, Transfer

_INFLATED_PIECE = 1 << 17
_GZIP, _ZLIB = 31, 15  # zlib's window bits for the two formats
_ENCODINGS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": _ZLIB, "identity": None}


class BodyReader:
    """Reads a body only when asked. Its constructor refuses what the headers alone rule out."""

    _inflater: Any = None
    _produced = 0  # bytes so far, after decompression
    _compressed, _pending = b"", memoryview(b"")

    def __init__(self, transfer: Transfer) -> None:
        self._transfer, self._limit = transfer, transfer.settings.max_body_bytes
        headers = transfer.headers
        declared = None if b"transfer-encoding" in headers else headers.get(b"content-length")
        self.length = None if declared is None else int(declared)  # None if it is not known
        self._check_length(self.length or 0)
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
        if self._produced == self.length:
            return True
        if max(self.length or 0, self._produced) <= SHORT_BODY_BYTES:
            consumed = self._produced - len(self._pending)
            await self._gather(SHORT_BODY_BYTES + 1 - consumed)
            if self._produced <= SHORT_BODY_BYTES:
                self.length = self._produced
        return self._produced == self.length

    async def read(self, most: int) -> memoryview:
        """The next bytes, or none at the end."""
        if not self._pending:
            self._pending = memoryview(await self._next_piece())
        piece, self._pending = self._pending[:most], self._pending[most:]
        return piece

    async def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left, without consuming them."""
        await self._gather(size)
        return bytes(self._pending[:size])

    async def _gather(self, size: int) -> None:
        """Read until `size` bytes are pending, or the body ends."""
        if len(self._pending) < size and (self._inflater or not self._transfer.upload_finished):
            gathered = bytearray(self._pending)
            while len(gathered) < size and (piece := await self._next_piece()):
                gathered += piece
            self._pending = memoryview(gathered)

    async def take(self, size: int) -> bytes:
        data = await self.peek(size)
        self._pending = self._pending[size:]
        return data

    async def short_json(self, what: str) -> Any:
        """Parse a short body. It counts against the connections' memory, not the budget."""
        jsontext.check_size(self.length or 0, what)
        return jsontext.parse_bytes(await self.take(jsontext.MAX_DESCRIPTOR_BYTES + 1), what)

    async def fill(self, target: memoryview) -> int:
        """Read until `target` is full or the body ends, and return the count."""
        filled, transfer, connection = 0, self._transfer, self._transfer.connection
        while filled < len(target):
            in_socket = not (self._pending or self._inflater or transfer.upload_finished)
            if in_socket and connection and not connection.can_receive:
                filled += await self._fill_directly(connection, target[filled:])
            elif piece := await self.read(len(target) - filled):
                target[filled : filled + len(piece)] = piece
                filled += len(piece)
            else:
                break
        return filled

    async def _fill_directly(self, connection: Connection, target: memoryview) -> int:
        """Let the connection read the socket straight into `target`."""
        connection.divert(target)
        try:
            self._pending = memoryview(await self._receive_message())
        finally:
            count = connection.end_diversion()
        self._count(count + len(self._pending))
        return count

    async def _next_piece(self) -> bytes:
        piece = await (self._inflate_piece() if self._inflater else self._receive_piece())
        self._count(len(piece))
        return piece

    async def _receive_piece(self) -> bytes:
        while not self._transfer.upload_finished:
            if body := await self._receive_message():
                return body
        return b""

    async def _receive_message(self) -> bytes:
        body: bytes = (await self._transfer.receive()).get("body", b"")
        self._check_length(self._transfer.upload.moved)
        return body

    async def _inflate_piece(self) -> bytes:
        while True:
            await asyncio.sleep(0)  # a little input may expand for a long time
            inflater = self._inflater
            compressed = self._compressed or await self._receive_piece()
            if inflater.eof:
                if not compressed:
                    return b""
                if self._format != _GZIP or compressed[0] != 0x1F:  # a further gzip member's start
                    raise MalformedRequestError("body: found more bytes after the compressed data")
                inflater = self._inflater = zlib.decompressobj(_GZIP)
            try:
                piece: bytes = inflater.decompress(compressed, _INFLATED_PIECE)
            except zlib.error as error:
                raise MalformedRequestError(f"body: cannot be decompressed: {error}") from None
            self._compressed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                return piece
            if not (compressed or inflater.eof):
                raise MalformedRequestError("body: the compressed stream is cut short")

    def _count(self, produced: int) -> None:
        self._produced += produced
        self._check_length(self._produced)

    def _check_length(self, length: int) -> None:
        if length > self._limit:
            raise LimitExceededError(
                f"body: expected at most {self._limit:d} bytes (LRN_MAX_BODY_BYTES), found "
                f"{'' if self.length else 'at least '}{length}; send a smaller batch"
            )

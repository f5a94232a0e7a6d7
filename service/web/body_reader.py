"""A request's body: read in pieces, decompressed, and never longer than the limit."""

import asyncio
import time
import zlib
from typing import Any

from fastapi import Request

from service.errors import (
    LimitExceededError,
    MalformedRequestError,
    UnsupportedMediaError,
    safe_repr,
)
from service.spec import jsontext
from service.web.transfer import SHORT_BODY_BYTES, ClientGoneError, Connection, connection_of

_INFLATED_PIECE = 1 << 17
_GZIP, _ZLIB = 31, 15  # zlib's window bits for the two formats
_ENCODINGS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": _ZLIB, "identity": None}


class BodyReader:
    def __init__(self, http: Request, limit: int) -> None:
        """Refuses what the headers alone rule out."""
        self._receive, self._limit = http.receive, limit
        self._connection = connection_of(http.scope)
        headers = http.headers
        declared = None if "transfer-encoding" in headers else headers.get("content-length")
        self.length = None if declared is None else int(declared)  # None if it is not known
        self._check_length(self.length or 0)
        encoding = ", ".join(headers.getlist("content-encoding")).lower() or "identity"
        if encoding not in _ENCODINGS:
            raise UnsupportedMediaError(
                f"Content-Encoding: expected one of gzip and deflate, found {safe_repr(encoding)}"
            )
        self._format, self._inflater = _ENCODINGS[encoding], None
        if self._format:
            self._inflater, self.length = zlib.decompressobj(self._format), None
        self._received = self._produced = 0
        self._compressed, self._pending = b"", memoryview(b"")
        self._finished = False
        self.seconds = 0.0

    def check_connected(self) -> None:
        if self._connection and self._connection.lost:
            raise ClientGoneError

    async def read_ahead(self) -> bool:
        """If the body is short, wait for all of it. Returns whether all of it has come."""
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
        if len(self._pending) < size and (self._inflater or not self._finished):
            gathered = bytearray(self._pending)
            while len(gathered) < size and (piece := await self._next_piece()):
                gathered += piece
            self._pending = memoryview(gathered)

    async def take(self, size: int) -> bytes:
        data = await self.peek(size)
        self._pending = self._pending[size:]
        return data

    async def short_json(self, what: str) -> Any:
        """A body this short counts against the connections' memory, so it needs no reservation."""
        jsontext.check_size(self.length or 0, what)
        return jsontext.parse_bytes(await self.take(jsontext.MAX_DESCRIPTOR_BYTES + 1), what)

    async def fill(self, target: memoryview) -> int:
        """Read until `target` is full or the body ends, and return the count."""
        filled, connection = 0, self._connection
        while filled < len(target):
            in_socket = not (self._pending or self._inflater or self._finished)
            if in_socket and connection and not connection.can_receive:
                filled += await self._fill_directly(connection, target[filled:])
            elif piece := await self.read(len(target) - filled):
                target[filled : filled + len(piece)] = piece
                filled += len(piece)
            else:
                break
        return filled

    async def _fill_directly(self, connection: Connection, target: memoryview) -> int:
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
        while not self._finished:
            if body := await self._receive_message():
                return body
        return b""

    async def _receive_message(self) -> bytes:
        start = time.perf_counter()
        message = await self._receive()
        self.seconds += time.perf_counter() - start
        self._finished = not message.get("more_body", False)
        body: bytes = message.get("body", b"")
        self._received += len(body)
        self._check_length(self._received)
        return body

    async def _inflate_piece(self) -> bytes:
        while True:
            await asyncio.sleep(0)  # a little input may expand for a long time
            inflater: Any = self._inflater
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

"""Replies that carry a tensor. Long ones are sent in pieces, straight from the output's buffer."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from service.spec.arrays import Array
from service.web.exchange import Exchange
from service.wire import JSON, base64_text, numbers

Piece = bytes | memoryview

_SLICE_BYTES = 1 << 19  # a client at the minimum rate must read one well within the timeout
# A reply's last bytes are sent as a copy. The transport buffers less than this, so by the time it
# accepts that copy, it holds no view of the output's buffer.
_TAIL_BYTES = 80 << 10
_MIN_TEXT_PIECE_BYTES = 48 << 10
_MAX_SHORT_NUMBERS = 1 << 13
_TIMING = b"queue;dur=%.3f, upload;dur=%.3f, compute;dur=%.3f"


def raw_reply(exchange: Exchange, media_type: str, start: bytes, output: Array) -> Response:
    """Reply with `start`, and then the output's bytes."""
    if len(start) + len(output) <= _TAIL_BYTES:
        return _WholeReply(exchange, media_type, start + output.tobytes())
    pieces = chain([start] if start else [], _slices(memoryview(output)))
    return _StreamedReply(exchange, media_type, pieces, len(start) + len(output))


def json_reply(exchange: Exchange, document: Any) -> Response:
    """Reply with the document alone, for an output that was written to shared memory."""
    return _WholeReply(exchange, JSON, orjson.dumps(document))


def base64_reply(exchange: Exchange, document: Any, output: Array) -> Response:
    """Reply with the document, with the output in place of its last null."""
    before, after = _around_last_null(document)
    text = chain([before + b'"'], base64_text.encode(memoryview(output)), [b'"' + after])
    length = len(before) + base64_text.encoded_length(len(output)) + 2 + len(after)
    if length <= _TAIL_BYTES:
        return _WholeReply(exchange, JSON, b"".join(text))
    return _StreamedReply(exchange, JSON, text, length)


async def numbers_reply(exchange: Exchange, document: Any, array: Array) -> Response:
    """Reply with the document, with the array in place of its last null."""
    before, after = _around_last_null(document)

    def pieces() -> Iterator[bytes]:
        return _coalesced(chain([before], numbers.encode(array), [after]))

    async def encode(work: Callable[[], Any]) -> Any:
        return await exchange.request.run(work, array.nbytes, holds_gil=True)

    if array.size <= _MAX_SHORT_NUMBERS:
        return _WholeReply(exchange, JSON, await encode(lambda: b"".join(pieces())))
    length = None
    if exchange.http.scope["http_version"] == "1.0":  # HTTP/1.0 has no chunks, so it needs a length
        length = await encode(lambda: sum(map(len, pieces())))
    return _StreamedReply(exchange, JSON, pieces(), length, encode)


def _headers(exchange: Exchange, media_type: str, length: int | None) -> list[tuple[bytes, bytes]]:
    queue, upload, compute = exchange.request.seconds
    headers = [
        (b"content-type", media_type.encode()),
        (b"lrn-backend", (exchange.request.backend or "").encode()),
        (b"server-timing", _TIMING % (1000 * queue, 1000 * upload, 1000 * compute)),
    ]
    return headers if length is None else [*headers, (b"content-length", b"%d" % length)]


class _WholeReply(Response):
    """A short reply. It is copied, so the request's memory is released before the client reads."""

    def __init__(self, exchange: Exchange, media_type: str, body: bytes) -> None:
        exchange.request.release()
        self.status_code, self.body, self.background = 200, body, None
        self.raw_headers = _headers(exchange, media_type, len(body))


async def _on_loop(next_piece: Callable[[], Any]) -> Any:
    await asyncio.sleep(0)  # a fast reader must not keep the loop from other requests
    return next_piece()


class _StreamedReply(Response):
    """A reply in pieces. StreamingResponse would use a thread for each piece, and an extra task."""

    def __init__(
        self,
        exchange: Exchange,
        media_type: str,
        pieces: Iterator[Piece],
        length: int | None,
        run: Callable[[Callable[[], Any]], Any] = _on_loop,
    ) -> None:
        self.status_code, self.background = 200, None
        self.raw_headers = _headers(exchange, media_type, length)
        self._pieces, self._run = pieces, run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while piece := await self._run(lambda: next(self._pieces, None)):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def _slices(view: memoryview) -> Iterator[Piece]:
    """Yield views of the buffer, then a copy of its tail, so no view stays in the transport."""
    tail = max(0, len(view) - _TAIL_BYTES)
    for start in range(0, tail, _SLICE_BYTES):
        yield view[start : min(start + _SLICE_BYTES, tail)]
    yield bytes(view[tail:])


def _around_last_null(document: Any) -> tuple[bytes, bytes]:
    before, _, after = orjson.dumps(document).rpartition(b"null")
    return before, after


def _coalesced(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join short pieces, since each costs a system call."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        if len(pending) >= _MIN_TEXT_PIECE_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending)

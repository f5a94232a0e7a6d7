"""Replies that carry a tensor. Long ones are sent in pieces, straight from the output's buffer."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from service.spec.arrays import Array
from service.web.dependencies import Call
from service.wire import JSON, base64_text, numbers

Piece = bytes | memoryview

_SLICE_BYTES = 1 << 19  # a reader at the slowest rate must take one well within the timeout
# This is more than a transport queues, so when the tail is accepted all before it has been sent.
_TAIL_BYTES = 80 << 10
_MIN_TEXT_PIECE_BYTES = 48 << 10
_MAX_SHORT_NUMBERS = 1 << 13


def raw_reply(call: Call, media_type: str, start: bytes, output: Array) -> Response:
    """`start`, and then the output's bytes."""
    pieces = chain([start] if start else [], _slices(memoryview(output)))
    return _reply(call, media_type, pieces, len(start) + len(output))


def json_reply(call: Call, document: Any) -> Response:
    """For an output that was written to shared memory."""
    return _whole(call, JSON, orjson.dumps(document))


def base64_reply(call: Call, document: Any, output: Array) -> Response:
    """The document, with the output in place of its last null."""
    before, after = _around_last_null(document)
    text = chain([before + b'"'], base64_text.encode(memoryview(output)), [b'"' + after])
    length = len(before) + base64_text.encoded_length(len(output)) + 2 + len(after)
    return _reply(call, JSON, text, length)


async def numbers_reply(call: Call, document: Any, array: Array) -> Response:
    """The document, with the array in place of its last null."""
    before, after = _around_last_null(document)

    def pieces() -> Iterator[bytes]:
        return _coalesced(chain([before], numbers.encode(array), [after]))

    async def encode(work: Callable[[], Any]) -> Any:
        return await call.request.run(work, array.nbytes, holds_gil=True)

    if array.size <= _MAX_SHORT_NUMBERS:
        return _whole(call, JSON, await encode(lambda: b"".join(pieces())))
    length = None
    if call.http.scope["http_version"] == "1.0":  # it has no chunks, so the length comes first
        length = await encode(lambda: sum(map(len, pieces())))
    return _StreamedResponse(call, JSON, pieces(), length, encode)


def _reply(call: Call, media_type: str, pieces: Iterator[Piece], length: int) -> Response:
    if length <= _TAIL_BYTES:
        return _whole(call, media_type, b"".join(pieces))
    return _StreamedResponse(call, media_type, pieces, length, _on_loop)


def _whole(call: Call, media_type: str, body: bytes) -> Response:
    call.request.release()  # so that a client which reads slowly holds none of the budget
    return Response(body, headers=_computed_headers(call), media_type=media_type)


def _computed_headers(call: Call) -> dict[str, str]:
    stages = call.request.seconds.items()
    timing = ", ".join([f"{stage};dur={1000 * seconds:.3f}" for stage, seconds in stages])
    return {"lrn-backend": call.request.backend or "", "server-timing": timing}


async def _on_loop(next_piece: Callable[[], Any]) -> Any:
    await asyncio.sleep(0)  # a fast reader must not keep the loop from other requests
    return next_piece()


class _StreamedResponse(Response):
    """Starlette's StreamingResponse would take a thread for each piece, and a task to listen."""

    def __init__(
        self,
        call: Call,
        media_type: str,
        pieces: Iterator[Piece],
        length: int | None,
        run: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        known = {} if length is None else {"content-length": str(length)}
        self.init_headers(_computed_headers(call) | known)
        self._pieces, self._run = pieces, run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while piece := await self._run(lambda: next(self._pieces, None)):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def _slices(view: memoryview) -> Iterator[Piece]:
    """Views of the buffer, and then a copy of its tail, so that the transport lets go of it."""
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

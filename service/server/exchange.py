"""One request on its way through: admit, read, compute, reply."""

import asyncio
import itertools
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from starlette.types import Message, Receive, Scope, Send

from service.arrays import Array
from service.server.admission import Reservation
from service.server.buffers import Allocator, pageable
from service.server.connection import EXTENSION
from service.server.engine import Engine, Job
from service.server.transfer import ClientGoneError, Pace, Upload

T = TypeVar("T")
Piece = bytes | memoryview
Headers = Sequence[tuple[bytes, bytes]]

_SLICE_BYTES = 1 << 21
# Beyond the transport's high-water mark: once this much is queued, all before it has been sent.
_TAIL_BYTES = 80 << 10
_SAFE_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_PROCESS_ID = secrets.token_hex(6).encode()
_request_numbers = itertools.count(1)


class Reply(NamedTuple):
    media_type: str
    pieces: Iterable[Piece]
    length: int | None  # None if it is known only once the last piece is made
    headers: Headers = ()


def slices(memory: Array) -> Iterator[Piece]:
    """A buffer as views, and its tail as a copy, so that the transport lets go of it in time."""
    view = memoryview(memory)
    tail = max(0, len(view) - _TAIL_BYTES)
    for start in range(0, tail, _SLICE_BYTES):
        yield view[start : min(start + _SLICE_BYTES, tail)]
    yield bytes(view[tail:])


class Exchange:
    def __init__(self, engine: Engine, scope: Scope, receive: Receive, send: Send) -> None:
        self.engine, self.scope, self._send = engine, scope, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        offered = self.headers.get(b"x-request-id")
        if offered and _SAFE_REQUEST_ID.fullmatch(offered):
            self.request_id = offered
        else:
            self.request_id = b"%s-%x" % (_PROCESS_ID, next(_request_numbers))
        self.upload = Upload(receive, self.headers, engine.settings)
        self.reservation = Reservation(engine.admission)
        self.seconds = {"queue": 0.0, "upload": 0.0, "compute": 0.0}
        self.status: int | None = None
        self.sent_bytes = 0
        self.backend: str | None = None
        # Absent under an ASGI server other than `lrn serve`.
        self._connection: Any = scope.get("extensions", {}).get(EXTENSION, {}).get("connection")

    async def reserve(self, size: int) -> None:
        start = time.perf_counter()
        try:
            await self.reservation.resize(size)
        finally:
            self.seconds["queue"] += time.perf_counter() - start

    async def buffer(self, size: int, allocator: Allocator = pageable) -> Array:
        pool = self.engine.buffers
        if allocator is pageable:
            return pool.take(size, allocator)
        reused = pool.reuse(size, allocator)  # pinning new memory takes milliseconds
        return await self.work(lambda: pool.take(size, allocator)) if reused is None else reused

    async def work(self, function: Callable[[], T], instant: bool = False) -> T:
        """Run in a worker, unless the client has left by the time that one is free."""

        def unless_abandoned() -> T:
            self._check_connected()
            return function()

        start = time.perf_counter()
        try:
            if instant:
                return unless_abandoned()
            return await self.engine.in_worker(unless_abandoned, self.reservation.is_large)
        finally:
            self.seconds["compute"] += time.perf_counter() - start

    async def compute(self, job: Job, inputs: Sequence[Array]) -> Array:
        output = await self.work(lambda: self.engine.compute(job, inputs), job.instant)
        self.backend = job.backend.name
        return output

    async def send(self, message: Message) -> None:
        """Every route's messages pass here."""
        self._check_connected()
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id)]
        else:
            self.sent_bytes += len(message.get("body", b""))
        await self._send(message)

    async def reply(self, reply: Reply, status: int = 200, finish: bool = True) -> None:
        headers = [(b"content-type", reply.media_type.encode()), *reply.headers]
        if reply.length is not None:
            headers.append((b"content-length", b"%d" % reply.length))
        if self.backend:
            self.seconds["upload"] = self.upload.pace.waited
            timing = b"queue;dur=%.3f, upload;dur=%.3f, compute;dur=%.3f" % tuple(
                [1000 * seconds for seconds in self.seconds.values()]
            )
            headers += [(b"lrn-backend", self.backend.encode()), (b"server-timing", timing)]
        start = time.perf_counter()
        try:
            await self._download(
                {"type": "http.response.start", "status": status, "headers": headers}, reply, finish
            )
        except TimeoutError:
            raise ClientGoneError from None
        if self.backend:
            self.seconds["download"] = time.perf_counter() - start

    async def _download(self, start: Message, reply: Reply, finish: bool) -> None:
        settings = self.engine.settings
        pace = Pace(settings.download_timeout_seconds, settings.min_bytes_per_second)

        async def send(message: Message) -> None:
            if self._connection and not self._connection.flow.write_paused:
                await self.send(message)  # it cannot block, so it needs no timer
            else:
                await pace.wait(self.send(message))

        await send(start)
        since_yield = 0
        for piece in reply.pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            pace.moved += len(piece)
            since_yield += len(piece)
            if since_yield > _TAIL_BYTES and not isinstance(piece, memoryview):
                since_yield = 0
                await asyncio.sleep(0)  # a fast reader must not keep the loop encoding
        if finish:
            await send({"type": "http.response.body"})

    def hang_up(self) -> None:
        if self._connection:
            self._connection.hang_up()

    def _check_connected(self) -> None:
        if self._connection and self._connection.lost:
            raise ClientGoneError

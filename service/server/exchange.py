"""One request on its way through: admit, read, compute, reply."""

import asyncio
import itertools
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from starlette.types import Message, Receive, Scope, Send

from service.server.admission import Reservation
from service.server.buffers import Allocator, pageable
from service.server.engine import Engine, Job
from service.server.link import EXTENSION, Link
from service.server.transfer import ClientGoneError, Pace, Upload
from service.spec.arrays import Array

T = TypeVar("T")
Piece = bytes | memoryview
Headers = Sequence[tuple[bytes, bytes]]

END: Message = {"type": "http.response.body"}

_SLICE_BYTES = 1 << 19  # a reader at the slowest rate must take one well within the timeout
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
        # Absent under an ASGI server other than `lrn serve`. Removed, as it refers to the scope.
        self._link: Link | None = scope.get("extensions", {}).pop(EXTENSION, {}).get("link")
        self.upload = Upload(receive, self.headers, engine.settings, self._link)
        self.reservation = Reservation(engine.admission)
        self.seconds = {"queue": 0.0, "upload": 0.0, "compute": 0.0}
        self.status: int | None = None
        self.sent_bytes = 0
        self.backend: str | None = None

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
        head = {"type": "http.response.start", "status": status, "headers": headers}
        start = time.perf_counter()
        link = self._link
        short = reply.length is not None and reply.length <= _TAIL_BYTES
        if link and link.can_send and short and self.scope["method"] != "HEAD":
            await link.send_together(self.send, head, _body(b"".join(reply.pieces), not finish))
        else:
            await self._download(
                itertools.chain([head], map(_body, reply.pieces), [END] if finish else [])
            )
        if self.backend:
            self.seconds["download"] = time.perf_counter() - start

    async def _download(self, messages: Iterable[Message]) -> None:
        settings = self.engine.settings
        pace = Pace(settings.download_timeout_seconds, settings.min_bytes_per_second)
        encoded = 0
        for message in messages:
            if encoded > 4 * _TAIL_BYTES:
                encoded = 0
                await asyncio.sleep(0)  # a fast reader must not keep the loop encoding
            try:
                ready = self._link is not None and self._link.can_send  # then it needs no timer
                await (self.send(message) if ready else pace.wait(self.send(message)))
            except TimeoutError:
                raise ClientGoneError from None
            piece = message.get("body", b"")
            pace.moved += len(piece)
            encoded += len(piece) if isinstance(piece, bytes) else 0

    def hang_up(self) -> None:
        if self._link:
            self._link.connection.hang_up()

    def _check_connected(self) -> None:
        if self._link and self._link.connection.lost:
            raise ClientGoneError


def _body(piece: Piece, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": piece, "more_body": more}

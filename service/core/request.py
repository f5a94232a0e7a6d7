"""One request's life: reserve memory, take buffers, compute, release.

This is the only place that works out how much memory a request reserves.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeVar

from service.core.admission import Reservation
from service.core.buffers import SMALLEST_POOLED, Allocator, capacity, drop_pages, pageable
from service.core.engine import Engine
from service.core.jobs import Job
from service.core.spool import SpoolFile
from service.errors import OverloadedError
from service.spec.arrays import Array
from service.wire import PIECE_BYTES, envelope

T = TypeVar("T")

# Besides its tensors, a request uses buffers in the socket and the parser, and for conversions.
_BASE_BYTES, _MAX_PIECES_BYTES = 32 << 10, 1 << 20
# Until the descriptor is read, assume base64, which needs the text, the input and the output.
_JSON_EXPANSION = 1 + 3 / 4 + 3 / 4
# Parsing one piece of numbers takes this many bytes of Python objects for each byte of text.
_NUMBERS_EXPANSION = 48
# The event loop does work up to this size itself, since handing it to a thread takes longer.
_MAX_INLINE_BYTES = 8 << 10


class BodySource(Protocol):
    """Where a request's bytes come from."""

    @property
    def seconds(self) -> float:
        """The time spent waiting for the client."""

    async def read(self, most: int) -> memoryview:
        """Return up to `most` bytes. The result is empty only at the end of the body."""

    async def take(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left."""

    async def fill(self, target: memoryview) -> int:
        """Read until `target` is full or the body ends, and return the count."""

    async def read_ahead(self) -> bool:
        """If the body is short, wait for all of it. Returns whether all of it has come."""

    def check_connected(self) -> None:
        """Raise if the client has left."""


def _with_overhead(size: float) -> int:
    return int(size + _BASE_BYTES + min(size, _MAX_PIECES_BYTES))


class LrnRequest:
    """Holds a request's memory and times its stages. Close it when the reply has been sent."""

    def __init__(self, engine: Engine, body: BodySource) -> None:
        engine.check_alive()
        self.engine, self._body = engine, body
        self._reservation = Reservation(engine.admission)
        self._text: Array | None = None
        self._has_tensors = False
        self._compute_seconds = 0.0
        self._computed_at: float | None = None
        self.backend: str | None = None  # the back end's name, once the result is computed

    def close(self) -> None:
        self.release()
        if self._computed_at is not None:
            self.engine.metrics.count_stages(*self.seconds, time.perf_counter() - self._computed_at)

    @property
    def seconds(self) -> tuple[float, float, float]:
        """The time in the queue, in the upload and in the computation."""
        return self._reservation.waited, self._body.seconds, self._compute_seconds

    def release(self) -> None:
        self._text = None
        self._reservation.release()

    async def read_json(self, length: int | None) -> memoryview:
        """Read `length` bytes of JSON, or the whole body if None. Long JSON waits for admission."""
        if length is None:
            self._text = await self._read_to_end()
            text = memoryview(self._text)
        elif length <= _MAX_INLINE_BYTES:  # it is parsed at once, and fits in the base cost
            text = memoryview(await self._body.take(length))
        else:
            await self._reserve(_JSON_EXPANSION * capacity(length))
            self._text = await self._take(length, pageable)
            text = memoryview(self._text)[: await self._body.fill(memoryview(self._text))]
        if envelope.is_utf8(text):
            return text
        self._text = await self._take(len(text) * 3 // 2, pageable)
        converted = memoryview(self._text)
        return await self.run(lambda: envelope.as_utf8(text, converted), len(text))

    async def _read_to_end(self) -> Array:
        """Read a body of unknown length. Spool it to disk if the reservation cannot grow."""
        async with SpoolFile(self.engine.spool) as file:
            while piece := await self._body.read(PIECE_BYTES):
                cost = _with_overhead(_JSON_EXPANSION * capacity(file.size + len(piece)))
                self.engine.admission.lane_for(cost, False)  # refuses what could never fit
                if not (file.on_disk or self._reservation.try_resize(cost)):
                    await file.move_to_disk()
                    self._reservation.release()
                await file.write(piece)
            await self._reserve(_JSON_EXPANSION * capacity(file.size))
            text = await self._take(file.size, pageable)
            await file.read_into(memoryview(text))
        return text

    async def admit(self, job: Job, input_bytes: Sequence[int], numbers_bytes: int = 0) -> None:
        """Reserve for the inputs' buffers, the output, the scratch and any JSON that was read.

        `numbers_bytes` is the length of the longest array of numbers that is still to be parsed.
        """
        text_bytes = 0 if self._text is None else len(self._text)
        output_bytes = 0 if job.shared_output else job.descriptor.output.length
        buffers = sum(map(capacity, (text_bytes, *input_bytes, output_bytes)))
        # Shared tensors take none of our memory, but counting them makes such requests queue too.
        shared = min(len(job.shared) * job.tensor_bytes, self.engine.admission.budget // 16)
        parsing = _NUMBERS_EXPANSION * min(numbers_bytes, PIECE_BYTES)
        await self._reserve(buffers + parsing, shared + job.scratch_bytes)

    async def _reserve(self, size: float, extra: int = 0) -> None:
        """Resize the reservation. Before waiting for memory, move any long JSON text to disk."""
        cost, reservation = _with_overhead(size) + extra, self._reservation
        uploaded = cost <= self.engine.admission.largest_quick and await self._body.read_ahead()
        if reservation.try_resize(cost, uploaded):
            return
        if self._has_tensors:
            raise OverloadedError("the memory budget is in use")
        if self._text is None or len(self._text) < SMALLEST_POOLED:
            await reservation.wait_for(cost, uploaded)
            return
        async with SpoolFile(self.engine.spool) as file:
            await file.move_to_disk()
            await file.write(memoryview(self._text))
            drop_pages(self._text)
            await reservation.wait_for(cost, uploaded)
            await file.read_into(memoryview(self._text))

    async def buffer(self, job: Job, size: int) -> Array:
        """Take a buffer for a tensor that `admit` has counted."""
        self._has_tensors = True
        return await self._take(size, job.allocator)

    async def _take(self, size: int, allocator: Allocator) -> Array:
        pool = self.engine.buffers
        reused = pool.reuse(size, allocator)
        return await asyncio.to_thread(pool.take, size, allocator) if reused is None else reused

    async def compute(self, job: Job, inputs: Mapping[str, Array]) -> Array:
        """Run the job, and return the output's bytes, or None if they went to shared memory."""
        shared, tensor, backend = job.shared_output, job.descriptor.output, job.backend
        memory: Array = None if shared else await self.buffer(job, tensor.length)
        if not shared and tensor.length > tensor.packed_bytes:
            # Padding must not show an earlier request's data.
            await self.run(partial(memory.fill, 0), tensor.length)
        out = shared.array if shared else tensor.view(memory)
        if not backend.is_warm(job.plan):
            await self._compile(job)
        # Even a tiny job may wait for the GPU, so inflate its size to keep it off the event loop.
        size = job.tensor_bytes + (_MAX_INLINE_BYTES if backend.on_gpu else 0)
        await self.run(partial(job.run, inputs, out), size)
        self.backend, self._computed_at = backend.name, time.perf_counter()
        return memory

    async def _compile(self, job: Job) -> None:
        start, compiled = time.perf_counter(), self.engine.compiler.submit(job.backend, job.plan)
        # Other requests share the future, so this one's cancellation must not reach it.
        await asyncio.shield(asyncio.wrap_future(compiled))
        self._compute_seconds += time.perf_counter() - start

    async def run(self, work: Callable[[], T], size: int, holds_gil: bool = False) -> T:
        """Run `work`, on a thread unless `size` bytes is small. Raise if the client has left."""
        start = time.perf_counter()
        try:
            if size <= _MAX_INLINE_BYTES:
                return self._run_if_connected(work)
            return await self.engine.in_thread(
                partial(self._run_if_connected, work), size, holds_gil
            )
        finally:
            if self._computed_at is None:
                self._compute_seconds += time.perf_counter() - start

    def _run_if_connected(self, work: Callable[[], T]) -> T:
        self._body.check_connected()
        return work()

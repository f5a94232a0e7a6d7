"""The client for asyncio."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self, Unpack

import httpx
import numpy as np
from numpy.typing import DTypeLike

from service.client.base import UNREGISTER_SECONDS, BaseClient, error_in, validation_call
from service.client.batch import Batch, Progress, halves
from service.client.calls import Call, Encoding, Part
from service.client.shared import Shape
from service.errors import ConflictError, LimitExceededError, LrnError, NotFoundError
from service.spec.arrays import Array
from service.spec.parameters import Options


class AsyncClient(BaseClient[httpx.AsyncClient]):
    """`Client`, with each method awaited. Tasks may share one."""

    _http_class, _transport_class = httpx.AsyncClient, httpx.AsyncHTTPTransport

    async def lrn(
        self,
        x: Array,
        local_size: int,
        *,
        encoding: Encoding = "binary",
        out: Array | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Array:
        """See `Client.lrn`."""
        return await self._run(
            Batch([x], local_size, encoding, out, progress, options, self._shared)
        )

    async def lrn_grad(
        self,
        x: Array,
        g: Array,
        local_size: int,
        *,
        encoding: Encoding = "binary",
        out: Array | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Array:
        """The gradient with respect to `x`, given the gradient `g` of `lrn`'s result."""
        return await self._run(
            Batch([x, g], local_size, encoding, out, progress, options, self._shared)
        )

    async def shared_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """See `Client.shared_array`."""
        await self._unregister_dead()
        name, array = await asyncio.to_thread(self._shared.create, shape, dtype)
        await self._register(name)
        self._shared.on_death = partial(self._clean_soon, asyncio.get_running_loop())
        return array

    async def info(self) -> dict[str, Any]:
        """The server's version, back end and limits."""
        return dict(await self._send(Call("GET", "info")))

    async def validate(self, descriptor: Mapping[str, Any]) -> dict[str, Any]:
        """The descriptor normalised, with the byte lengths that it implies."""
        return dict(await self._send(validation_call(descriptor)))

    async def aclose(self) -> None:
        self._shared.release_all()
        await asyncio.gather(*self._cleaners, self._unregister_dead())
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, batch: Batch) -> Array:
        if self._limits is None and batch.may_need_splitting:
            with suppress(NotFoundError):  # a proxy may hide the route
                self._limits = (await self.info()).get("limits")
        spans = batch.spans(self._limits or {}, self._concurrency)
        remaining = iter(spans)

        async def send_remaining() -> None:
            for span in remaining:
                await self._send_span(batch, span)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in spans[: self._concurrency]:
                    group.create_task(send_remaining())
        except ExceptionGroup as failures:
            first = failures.exceptions[0]
            raise first from first.__cause__
        return batch.result

    async def _send_span(self, batch: Batch, span: range) -> None:
        try:
            await self._send_part(batch.part(span))
        except LimitExceededError:
            if len(span) == 1:
                raise
        else:
            batch.report(span)
            return
        for half in halves(span):
            await self._send_span(batch, half)

    async def _send_part(self, part: Part) -> None:
        try:
            await self._send(part)
        except NotFoundError:
            if not part.places:
                raise
            for place in part.places.values():  # the server has restarted
                await self._register(place.region)
            await self._send(part)

    async def _register(self, name: str) -> None:
        # A conflict means that another call has done it, or an attempt whose reply was lost.
        with suppress(ConflictError):
            await self._send(self._shared.registration(name))

    def _clean_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        def start() -> None:
            self._cleaners.append(task := loop.create_task(self._unregister_dead()))
            task.add_done_callback(self._cleaners.remove)

        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(start)

    async def _unregister_dead(self) -> None:
        # A server that has gone holds no regions. RuntimeError means that the client is closed.
        with suppress(httpx.TransportError, RuntimeError):
            for path in self._shared.unregistrations():
                await self._http.post(path, timeout=UNREGISTER_SECONDS)

    async def _send(self, call: Call) -> Any:
        for attempt in itertools.count():
            response = None
            try:
                async with self._http.stream(
                    call.method, call.path, headers=call.headers, content=_streamed(call.body())
                ) as response:
                    if response.status_code != 200:
                        await response.aread()
                        raise error_in(response)
                    self._begin(call, response)
                    async for piece in response.aiter_raw():
                        call.feed(piece)
                call.finish()
                break
            except (httpx.TransportError, LrnError) as error:
                pause = self._pause(attempt, error, response)
            await asyncio.sleep(pause)
        return call.result


def _streamed(body: bytes | Iterator[bytes]) -> bytes | AsyncIterator[bytes]:
    return body if isinstance(body, bytes) else _Pieces(body)


class _Pieces:
    """Not a generator, which would have to be closed when an upload is cut short."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (piece := next(self._pieces, None)) is None:
            raise StopAsyncIteration
        return piece

"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self, Unpack, cast

import anyio
import anyio.to_thread
import httpx
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..spec.arrays import Array
from ..spec.parameters import Options
from .base import ALL_BUSY, ArrayT, BaseClient, Work
from .batch import Batch, Progress
from .call import Attempt, Call
from .connections import Pool
from .messages import Encoding, Message
from .shared import Shape


class AsyncClient(BaseClient[httpx.AsyncClient]):
    """`Client`, with each method awaited. Tasks may share one, and any call may be cancelled.

    Example:
        async with AsyncClient("http://127.0.0.1:8000") as client:
            y = await client.lrn(x, local_size=5)
    """

    _http_class, _semaphore_class = httpx.AsyncClient, asyncio.Semaphore

    async def lrn(
        self,
        x: ArrayT,
        local_size: int,
        *,
        encoding: Encoding = "binary",
        out: Array | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> ArrayT:
        """Normalise a NumPy array or a CPU PyTorch tensor, as `Client.lrn` does.

        Example:
            ys = await asyncio.gather(*(client.lrn(x, local_size=5) for x in xs))
        """
        batch = Batch([x], local_size, encoding, out, progress, options, self._shared)
        return cast(ArrayT, await self._compute(batch))

    async def lrn_grad(
        self,
        x: ArrayT,
        g: Array,
        local_size: int,
        *,
        encoding: Encoding = "binary",
        out: Array | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> ArrayT:
        """Return the gradient with respect to `x`, given the gradient `g` of `lrn`'s result.

        Example:
            dx = await client.lrn_grad(x, g, local_size=5)
        """
        batch = Batch([x, g], local_size, encoding, out, progress, options, self._shared)
        return cast(ArrayT, await self._compute(batch))

    async def shared_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Return a zeroed array that a server with --shared-memory reads and writes in place.

        Example:
            x = await client.shared_array((32, 96, 55, 55))
        """
        await self._unregister_released()
        # This uses anyio's threads, as asyncio's refuse work once the main thread has ended.
        return await self._share(*await anyio.to_thread.run_sync(self._shared.create, shape, dtype))

    async def info(self) -> dict[str, Any]:
        """Return the server's version, back end and limits.

        Example:
            (await client.info())["limits"]
        """
        return await self._ask(Message("GET", "info"))

    async def validate(self, descriptor: Mapping[str, Any]) -> dict[str, Any]:
        """Return the descriptor normalised, with the byte lengths that it implies.

        Example:
            await client.validate({"InputTensor": {"Sizes": [1, 3, 8, 8]}, "LocalSize": 5})
        """
        return await self._ask(Message("POST", "lrn/validate", descriptor))

    async def aclose(self) -> None:
        """Close the connections and unregister the regions. Shared arrays stay readable."""
        await self._close()
        pool = self._pools.find(self._loop())
        if pool and (stopping := [task for task, it in pool.tasks.items() if it.cancel_called]):
            await asyncio.wait(stopping)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _run(self, call: Call, work: Work, workers: int = 1) -> None:
        # httpx cleans up after anyio's cancellation, but not always after asyncio's. So run the
        # work in tasks that the caller cannot cancel, and stop each with an anyio cancel scope.
        async def scoped(scope: anyio.CancelScope) -> None:
            with scope:
                await work(call)

        running = self._pools.get(self._loop()).tasks
        scopes = [anyio.CancelScope() for _ in range(workers)]
        tasks = {asyncio.create_task(scoped(scope)): scope for scope in scopes}
        running |= tasks
        for task in tasks:
            task.add_done_callback(partial(_forget, running))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            try:
                # Without the shield, a caller's cancelled scope would interrupt every sleep.
                with anyio.CancelScope(shield=True):
                    await self._end(call)
            finally:
                for scope in scopes:
                    scope.cancel()

    @asynccontextmanager
    async def _connection_slot(
        self, pool: Pool[httpx.AsyncClient], seconds: float | None
    ) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds if pool.slots.locked() else None):
                await pool.slots.acquire()
        except TimeoutError:
            raise httpx.PoolTimeout(ALL_BUSY) from None
        try:
            yield
        finally:
            pool.slots.release()

    async def _transfer(self, http: httpx.AsyncClient, attempt: Attempt) -> httpx.Response:
        # Cancelling httpx while it connects leaks the socket, so shield it until the upload starts.
        with anyio.CancelScope(shield=True) as connecting:
            request = attempt.request(http, _Upload(attempt, connecting))
            response = await http.send(request, stream=True)
            try:
                if attempt.begin(response):
                    async for piece in response.aiter_bytes():
                        attempt.feed(piece)
                else:
                    await response.aread()
            finally:
                await response.aclose()
        return response

    async def _disconnect(self, http: httpx.AsyncClient) -> None:
        with anyio.CancelScope(shield=True):
            await http.aclose()


def _forget(running: dict[asyncio.Task[None], Any], task: asyncio.Task[None]) -> None:
    del running[task]
    if not task.cancelled():
        task.exception()  # otherwise asyncio logs that the exception was never retrieved


class _Upload:
    """A request's body. It is not a generator, which would have to be closed if cut short."""

    def __init__(self, attempt: Attempt, connecting: anyio.CancelScope) -> None:
        self._attempt, self._connecting = attempt, connecting
        self._pieces: Iterator[bytes] = iter(())

    def __aiter__(self) -> Self:
        self._connecting.shield = False
        self._pieces = iter(self._attempt)
        return self

    async def __anext__(self) -> bytes:
        if (piece := next(self._pieces, None)) is None:
            raise StopAsyncIteration
        return piece

"""The blocking client."""

import contextvars
import socket
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar, Unpack, cast

import httpcore
import httpx
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..signals import signals_deferred
from ..spec.arrays import Array
from ..spec.parameters import Options
from .base import ALL_BUSY, ArrayT, BaseClient, Work
from .batch import Batch, Progress
from .call import Attempt, Call
from .connections import Pool
from .messages import Encoding, Message
from .shared import Shape

T = TypeVar("T")

_sockets: weakref.WeakKeyDictionary[httpx.Client, socket.socket] = weakref.WeakKeyDictionary()


class Client(BaseClient[httpx.Client]):
    """A client of the LRN service. Threads and forked children may share one.

    Example:
        with Client("http://127.0.0.1:8000") as client:
            y = client.lrn(x, local_size=5)
    """

    _http_class, _semaphore_class = httpx.Client, threading.Semaphore

    def lrn(
        self,
        x: ArrayT,
        local_size: int,
        *,
        encoding: Encoding = "binary",
        out: Array | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> ArrayT:
        """Normalise a NumPy array or a CPU PyTorch tensor, and return one of the same kind.

        A batch beyond the server's limits is split along N. `progress(done, total)` counts images.

        Example:
            y = client.lrn(x, local_size=5, alpha=1e-4, beta=0.75, layout="NHWC")
        """
        batch = Batch([x], local_size, encoding, out, progress, options, self._shared)
        return cast(ArrayT, _run_blocking(self._compute(batch)))

    def lrn_grad(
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
            dx = client.lrn_grad(x, g, local_size=5)
        """
        batch = Batch([x, g], local_size, encoding, out, progress, options, self._shared)
        return cast(ArrayT, _run_blocking(self._compute(batch)))

    def shared_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Return a zeroed array that a server with --shared-memory reads and writes in place.

        Example:
            x, y = client.shared_array(shape), client.shared_array(shape)
            client.lrn(x, 5, out=y)
        """
        _run_blocking(self._unregister_released())
        return _run_blocking(self._share(*self._shared.create(shape, dtype)))

    def info(self) -> dict[str, Any]:
        """Return the server's version, back end and limits.

        Example:
            client.info()["limits"]["max_tensor_bytes"]
        """
        return _run_blocking(self._ask(Message("GET", "info")))

    def validate(self, descriptor: Mapping[str, Any]) -> dict[str, Any]:
        """Return the descriptor normalised, with the byte lengths that it implies.

        Example:
            client.validate({"InputTensor": {"Sizes": [1, 3, 8, 8]}, "LocalSize": 5})
        """
        return _run_blocking(self._ask(Message("POST", "lrn/validate", descriptor)))

    def close(self) -> None:
        """Close the connections and unregister the regions. Shared arrays stay readable."""
        _run_blocking(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _loop(self) -> None:
        return None

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _run(self, call: Call, work: Work, workers: int = 1) -> None:
        # Ctrl-C could corrupt a transport that the caller gave us, and we cannot replace that one.
        # So the main thread, which gets the signal, leaves such a transport to another thread.
        if workers == 1 and not (self._endpoint.transport_is_given and _is_main_thread()):
            await work(call)
        else:
            await self._run_in_threads(call, work, workers)

    async def _run_in_threads(self, call: Call, work: Work, workers: int) -> None:
        outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

        def report() -> None:
            try:
                outcomes.put(_run_blocking(work(call)))
            except BaseException as error:
                outcomes.put(error)

        # An executor would refuse the work once the main thread has ended.
        jobs = [partial(contextvars.copy_context().run, report) for _ in range(workers)]
        threads = [threading.Thread(target=job, name="lrn-call", daemon=True) for job in jobs]
        # The first Ctrl-C ends the call. Later ones are deferred until the threads stop writing.
        is_ending = False
        with signals_deferred(only_if=lambda: is_ending):
            try:
                with signals_deferred():  # Ctrl-C can leave a thread half started
                    for thread in threads:
                        thread.start()
                for _ in threads:
                    if error := outcomes.get():
                        raise error
            finally:
                is_ending = True
                await self._end(call)
                for http in call.connections.copy():
                    _hang_up(http)
        for thread in threads:
            thread.join()

    @asynccontextmanager
    async def _connection_slot(
        self, pool: Pool[httpx.Client], seconds: float | None
    ) -> AsyncIterator[None]:
        if _is_main_thread():  # the main thread takes no slot, because Ctrl-C could leak it
            yield
            return
        if not pool.slots.acquire(timeout=seconds):
            raise httpx.PoolTimeout(ALL_BUSY)
        try:
            yield
        finally:
            pool.slots.release()

    async def _transfer(self, http: httpx.Client, attempt: Attempt) -> httpx.Response:
        request = attempt.request(http, attempt)
        if not self._endpoint.transport_is_given:
            request.extensions["trace"] = partial(_note_socket, http)
        attempt.call.connections.add(http)
        try:
            with closing(http.send(request, stream=True)) as response:
                if attempt.begin(response):
                    for piece in response.iter_bytes():
                        attempt.feed(piece)
                else:
                    response.read()
        finally:
            attempt.call.connections.discard(http)
        return response

    async def _disconnect(self, http: httpx.Client) -> None:
        http.close()


def _note_socket(http: httpx.Client, _event: str, details: Mapping[str, Any]) -> None:
    """Remember the connection's socket. Only this trace hook sees it before the reply comes."""
    if isinstance(stream := details.get("return_value"), httpcore.NetworkStream):
        _sockets[http] = stream.get_extra_info("socket")


def _hang_up(http: httpx.Client) -> None:
    """Wake the thread that waits on this connection. TLS's own `shutdown` is not thread-safe."""
    with suppress(KeyError, OSError):
        socket.socket.shutdown(_sockets[http], socket.SHUT_RDWR)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_blocking(steps: Awaitable[T]) -> T:
    """Run a coroutine that never suspends, and return its result. No event loop is needed."""
    try:
        next(steps.__await__())
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("the blocking client awaited something")

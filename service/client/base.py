"""The steps of a call, which both clients share. They follow three rules of ownership.

- **A connection** belongs to one request until the reply has been read. If the request ends in any
  other way, the connection is closed and never reused.
- **The output** belongs to the call until the call returns or raises. The call's threads or tasks
  write replies into it, or the server writes it if it lies in shared memory. A call that is ending
  lets no new write start, and waits for the writes in progress.
- **A region** belongs to the process that made it, until its array dies or the client closes.

So Ctrl-C, a cancellation, a timeout and an error all end a call in the same way. The steps here are
coroutines. `AsyncClient` awaits them, and `Client` gives them I/O that blocks and never suspends.
"""

import asyncio
import copy
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar

import httpx
from numpy.typing import NDArray

from ..errors import (
    ConflictError,
    ConnectionFailedError,
    InvalidSettingError,
    LimitExceededError,
    LrnError,
    MalformedRequestError,
    NotFoundError,
)
from ..signals import signals_deferred
from ..spec.arrays import Array
from . import failures
from .batch import Batch
from .call import Attempt, Call
from .connections import Pool, Pools
from .endpoint import Endpoint, Http
from .messages import Message, Registration
from .shared import SdkRegion, SharedArrays

ArrayT = TypeVar("ArrayT")
Work = Callable[[Call], Awaitable[None]]

ALL_BUSY = "every connection of this client stayed in use"
_UNREGISTER_SECONDS = 5.0
_POLL_SECONDS = 0.001


class BaseClient(ABC, Generic[Http]):
    _http_class: type[Http]
    _semaphore_class: type

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        uds: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        timeout: float | httpx.Timeout | None = 120.0,
        retries: int = 5,
        concurrency: int = 4,
        **httpx_options: Any,
    ) -> None:
        """Connect lazily to the service at `url`, or on the Unix socket `uds`.

        `timeout` bounds each wait for the server, not a whole call, so it suits any tensor size.
        A 503 or a failed connection is tried again up to `retries` times. A batch that is split
        has `concurrency` parts in flight. Other keywords, such as `verify`, go to httpx.
        """
        if retries < 0 or concurrency < 1:
            raise InvalidSettingError("expected retries of at least 0, concurrency of at least 1")
        self._retries, self._concurrency = retries, concurrency
        self._settings: dict[str, Any] = dict(
            httpx_options, url=url, uds=uds, api_key=api_key, timeout=timeout
        )
        self._reset()

    def _reset(self) -> None:
        self._endpoint: Endpoint[Http] = Endpoint(self._http_class, **self._settings)
        self._pools: Pools[Http] = Pools(self._endpoint, self._semaphore_class)
        self._shared = SharedArrays()
        self._limits: dict[str, float] | None = None
        self._closed = False
        self.last_backend: str | None = None
        """The back end that computed the latest reply."""

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or copied client is a new one with the same settings."""
        return vars(self) | dict.fromkeys(("_endpoint", "_pools", "_shared"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __deepcopy__(self, _: object) -> Self:
        return copy.copy(self)  # settings such as a TLS context cannot be copied deeply

    # Each client supplies these.

    @abstractmethod
    def _loop(self) -> asyncio.AbstractEventLoop | None: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def _run(self, call: Call, work: Work, workers: int = 1) -> None:
        """Run `workers` copies of `work` until all finish or one fails, and then end the call."""

    @abstractmethod
    def _connection_slot(
        self, pool: Pool[Http], seconds: float | None
    ) -> AbstractAsyncContextManager[None]:
        """Hold one of the pool's connection slots, or raise `httpx.PoolTimeout`."""

    @abstractmethod
    async def _transfer(self, http: Http, attempt: Attempt) -> httpx.Response: ...

    @abstractmethod
    async def _disconnect(self, http: Http) -> None: ...

    # These do the work of the public methods.

    async def _ask(self, message: Message) -> dict[str, Any]:
        await self._run(self._new_call(), partial(self._send_with_retries, message=message))
        return message.result

    async def _compute(self, batch: Batch) -> Array:
        call, region = self._new_call(), batch.output_region
        if self._limits is None and batch.may_need_splitting:
            await self._run(self._new_call(), self._learn_limits)
        spans = batch.spans(self._limits or {}, self._concurrency)
        remaining = iter(spans)

        async def send_remaining(call: Call) -> None:
            for span in remaining:
                await self._send_span(call, batch, span)

        try:
            await self._run(call, send_remaining, min(len(spans), self._concurrency))
        except LrnError as error:
            if region and region.in_doubt:
                raise ConnectionFailedError(
                    f"{error.detail}; the shared array `out` may still be written, "
                    "so this client will not use it again"
                ) from error
            raise
        finally:
            # A signal handler's exception may have cut the earlier clean-up short. These lines
            # call no function, so Python cannot run a handler between them.
            call.ended = True
            if region and call.unanswered:
                region.in_doubt = True
        return batch.finish()

    async def _learn_limits(self, call: Call) -> None:
        message = Message("GET", "info")
        # Skip the request if another call learns the limits while this one waits for a connection.
        message.is_needed = lambda: self._limits is None
        with suppress(NotFoundError):  # a proxy may hide the route
            await self._send_with_retries(call, message)
        if self._limits is None:
            limits = message.result.get("limits")
            given = limits.items() if isinstance(limits, dict) else ()
            self._limits = {name: it for name, it in given if isinstance(it, int | float)}

    async def _share(self, region: SdkRegion, array: NDArray[Any]) -> NDArray[Any]:
        try:
            await self._run(self._new_call(), partial(self._register, region=region))
        except BaseException:
            self._shared.release(region)
            raise
        return array

    async def _unregister_released(self) -> None:
        """Unregister the released arrays now, rather than wait for the server to notice them."""

        async def unregister(call: Call) -> None:
            with suppress(LrnError, IndexError):
                while region := self._shared.released.popleft():
                    await self._send_with_retries(
                        call, Registration("unregister", region, region.generation)
                    )

        if self._shared.released and not self._closed:
            await self._run(Call(0, httpx.Timeout(_UNREGISTER_SECONDS)), unregister)

    async def _close(self) -> None:
        self._shared.release()
        try:
            await self._unregister_released()
        finally:
            self._closed = True
            self._pools.forget_closed_loops()
            if pool := self._pools.find(self._loop()):
                for http in pool.drain():
                    await self._disconnect(http)

    # These start and end a call.

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the client has been closed")

    def _new_call(self) -> Call:
        self._check_open()
        return Call(self._retries, self._endpoint.timeout)

    async def _end(self, call: Call) -> None:
        """Wait until nothing writes the output. If interrupted, finish waiting and then raise."""
        call.ended, interruption = True, None
        while call.writers or call.unanswered:
            try:
                await self._sleep(_POLL_SECONDS)
            except GeneratorExit:  # the coroutine is being destroyed, and can wait no more
                raise
            except BaseException as error:
                interruption = error
        if interruption:
            raise interruption

    # These send a call's requests, from a span of images down to a single attempt.

    async def _send_span(self, call: Call, batch: Batch, span: range) -> None:
        for restarts in itertools.count():
            part = batch.part(span)
            try:
                await self._send_with_retries(call, part)
                break
            except NotFoundError:  # the server has restarted, and knows no regions
                if not part.regions or restarts > call.retries:
                    raise
            except LimitExceededError:
                if len(span) == 1:
                    raise
                await self._send_span(call, batch, span[: len(span) // 2])
                await self._send_span(call, batch, span[len(span) // 2 :])
                return
            for region in part.regions:
                await self._register(call, region)
        with call.writing(part):  # so that `progress` is not called after the call has ended
            batch.report(span)

    async def _register(self, call: Call, region: SdkRegion) -> None:
        """Register a region. If its file has gone, its array travels in the body from now on."""
        try:
            if region.has_file():
                await self._send_with_retries(
                    call, Registration("register", region, region.generation)
                )
        except ConflictError:  # another call has registered it, or our reply was lost
            pass
        except MalformedRequestError:
            if region.has_file():
                raise
        if not region.has_file():
            region.is_shared = False

    async def _send_with_retries(self, call: Call, message: Message) -> None:
        """Send a message until it is answered, or until its retries are spent."""
        url, region = self._endpoint.urls.get(message.path, message.path), message.output_region
        for retried in itertools.count():
            attempt = Attempt(call, message, url)
            try:
                await (self._write_region(attempt, region) if region else self._exchange(attempt))
                return
            except LrnError as error:
                if attempt.response is not None:
                    error.request_id = attempt.response.headers.get("x-request-id")
                pause = failures.pause_before_retry(retried, error, attempt.response)
                if pause is None or retried >= call.retries or (region and region.in_doubt):
                    raise
            await self._sleep(pause)

    async def _write_region(self, attempt: Attempt, region: SdkRegion) -> None:
        """Send a request whose output is a region. Set `in_doubt` if the server may still write."""
        call, message = attempt.call, attempt.message
        # Only the blocking client defers Ctrl-C. On an event loop, that would affect other tasks.
        with nullcontext() if self._loop() else signals_deferred():
            try:
                await self._exchange(attempt)
            except BaseException as error:
                if (
                    message in call.unanswered
                    and not isinstance(error, GeneratorExit)
                    and not failures.is_timeout(error, attempt.response)
                    and await self._withdraw(region, message.regions[region])
                ):
                    call.unanswered.discard(message)
                raise
            finally:
                if message in call.unanswered:
                    region.in_doubt = True
                    call.unanswered.discard(message)

    async def _withdraw(self, region: SdkRegion, generation: int) -> bool:
        """Unregister a region, and return whether the server is known to have let go of it."""
        region.generation = max(region.generation, generation + 1)
        message = Registration("unregister", region, generation)
        for retried in range(self._retries + 3):  # extra tries: a dying server's lock lingers
            try:
                # The server answers this only once no request uses the region.
                await self._send_with_retries(Call(0, self._endpoint.timeout), message)
                return True
            except LrnError as error:
                if isinstance(error.__cause__, httpx.ConnectError) and not region.may_be_served():
                    return True
                pause = failures.pause_before_retry(retried, error, None)
                if pause is None or failures.is_timeout(error, None):
                    break
            await self._sleep(pause)
        return False

    async def _exchange(self, attempt: Attempt) -> None:
        call, message = attempt.call, attempt.message
        call.check()
        pool = self._pools.get(self._loop())
        try:
            async with self._connection_slot(pool, call.timeout.pool):
                call.check()
                if not isinstance(message, Registration):  # `_withdraw` must work after `close`
                    self._check_open()
                if not message.is_needed():
                    return
                http, complete = pool.take(), False
                try:
                    response = await self._transfer(http, attempt)
                    complete = True
                    self._endpoint.remember_cookies(http, response)
                finally:
                    attempt.close()
                    if not pool.give_back(http, complete and not (self._closed or call.ended)):
                        await self._disconnect(http)
        except httpx.RequestError as cause:
            raise failures.error_for(cause, self._endpoint) from cause
        if response.status_code != 200:
            raise failures.error_in(response, self._endpoint)
        self.last_backend = response.headers.get("lrn-backend", self.last_backend)
        with call.writing(message):
            message.finish()

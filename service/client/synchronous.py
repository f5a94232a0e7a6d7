"""The blocking client."""

import atexit
import itertools
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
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


class Client(BaseClient[httpx.Client]):
    """A client of the LRN service. Threads may share one."""

    _http_class, _transport_class = httpx.Client, httpx.HTTPTransport

    def lrn(
        self,
        x: Array,
        local_size: int,
        *,
        encoding: Encoding = "binary",
        out: Array | None = None,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> Array:
        """Normalise a NumPy array or a CPU PyTorch tensor, with `service.kernels.lrn`'s options.

        A batch beyond the server's limits is split along N. `progress(done, total)` counts images.
        """
        return self._run(Batch([x], local_size, encoding, out, progress, options, self._shared))

    def lrn_grad(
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
        return self._run(Batch([x, g], local_size, encoding, out, progress, options, self._shared))

    def shared_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """A zeroed NumPy array that the server reads and writes in place. It needs --shared-memory.

        x, y = client.shared_array(shape), client.shared_array(shape)
        client.lrn(x, 5, out=y)
        """
        self._unregister_dead()
        name, array = self._shared.create(shape, dtype)
        self._register(name)
        if self._shared.on_death is None:
            self._start_cleaner()
        return array

    def info(self) -> dict[str, Any]:
        """The server's version, back end and limits."""
        return dict(self._send(Call("GET", "info")))

    def validate(self, descriptor: Mapping[str, Any]) -> dict[str, Any]:
        """The descriptor normalised, with the byte lengths that it implies."""
        return dict(self._send(validation_call(descriptor)))

    def close(self) -> None:
        self._shared.release_all()
        while self._cleaners:
            thread, deaths = self._cleaners.pop()
            deaths.put(False)
            thread.join()
            atexit.unregister(self.close)
        self._unregister_dead()
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, batch: Batch) -> Array:
        if self._limits is None and batch.may_need_splitting:
            with suppress(NotFoundError):  # a proxy may hide the route
                self._limits = self.info().get("limits")
        spans = batch.spans(self._limits or {}, self._concurrency)
        if len(spans) == 1:
            self._send_span(batch, spans[0])
            return batch.result
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            for future in as_completed(
                [pool.submit(self._send_span, batch, span) for span in spans]
            ):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return batch.result

    def _send_span(self, batch: Batch, span: range) -> None:
        try:
            self._send_part(batch.part(span))
        except LimitExceededError:
            if len(span) == 1:
                raise
        else:
            batch.report(span)
            return
        for half in halves(span):
            self._send_span(batch, half)

    def _send_part(self, part: Part) -> None:
        try:
            self._send(part)
        except NotFoundError:
            if not part.places:
                raise
            for place in part.places.values():  # the server has restarted
                self._register(place.region)
            self._send(part)

    def _register(self, name: str) -> None:
        # A conflict means that another call has done it, or an attempt whose reply was lost.
        with suppress(ConflictError):
            self._send(self._shared.registration(name))

    def _start_cleaner(self) -> None:
        deaths: SimpleQueue[bool] = SimpleQueue()

        def clean() -> None:
            while deaths.get():
                self._unregister_dead()

        thread = threading.Thread(target=clean, name="lrn-regions", daemon=True)
        thread.start()
        self._cleaners.append((thread, deaths))
        self._shared.on_death = partial(deaths.put, True)
        atexit.register(self.close)

    def _unregister_dead(self) -> None:
        # A server that has gone holds no regions. RuntimeError means that the client is closed.
        with suppress(httpx.TransportError, RuntimeError):
            for path in self._shared.unregistrations():
                self._http.post(path, timeout=UNREGISTER_SECONDS)

    def _send(self, call: Call) -> Any:
        for attempt in itertools.count():
            response = None
            try:
                with self._http.stream(
                    call.method, call.path, headers=call.headers, content=call.body()
                ) as response:
                    if response.status_code != 200:
                        response.read()
                        raise error_in(response)
                    self._begin(call, response)
                    for piece in response.iter_raw():
                        call.feed(piece)
                call.finish()
                break
            except (httpx.TransportError, LrnError) as error:
                pause = self._pause(attempt, error, response)
            time.sleep(pause)
        return call.result

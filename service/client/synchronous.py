"""The blocking client."""

import itertools
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any, Self, Unpack

import httpx

from service.client.base import BaseClient, error_in, validation_call
from service.client.batch import Batch, Progress, halves
from service.client.calls import Call, Encoding
from service.errors import LimitExceededError, LrnError, NotFoundError
from service.spec.arrays import Array
from service.spec.parameters import Options


class Client(BaseClient[httpx.Client]):
    """A client of the LRN service. Threads may share one."""

    _http_class = httpx.Client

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
        return self._run(Batch([x], local_size, encoding, out, progress, options))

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
        return self._run(Batch([x, g], local_size, encoding, out, progress, options))

    def info(self) -> dict[str, Any]:
        """The server's version, back end and limits."""
        return dict(self._send(Call("GET", "info")))

    def validate(self, descriptor: Mapping[str, Any]) -> dict[str, Any]:
        """The descriptor normalised, with the byte lengths that it implies."""
        return dict(self._send(validation_call(descriptor)))

    def close(self) -> None:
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
            self._send(batch.part(span))
        except LimitExceededError:
            if len(span) == 1:
                raise
        else:
            batch.report(span)
            return
        for half in halves(span):
            self._send_span(batch, half)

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

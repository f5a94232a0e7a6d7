"""Prometheus metrics. Every label's values come from the server, never from a caller.

Only the event loop counts, so plain numbers do: the client library's locked counters would take as
long as a small request's LRN.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from service.server.engine import Engine
from service.server.exchange import Exchange

_BOUNDS = (0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_STAGES = ("queue", "upload", "compute", "download")


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests: Counter[tuple[str, int]] = Counter()
        self._refusals: Counter[str] = Counter()
        self._received = self._sent = 0
        self._buckets = {stage: [0] * (len(_BOUNDS) + 1) for stage in _STAGES}
        self._seconds = dict.fromkeys(_STAGES, 0.0)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def record(self, exchange: Exchange, route: str, status: int, code: str | None) -> None:
        self._requests[route, status] += 1
        self._received += exchange.upload.pace.moved
        self._sent += exchange.sent_bytes
        if code:
            self._refusals[code] += 1
        if exchange.backend:
            for stage, seconds in exchange.seconds.items():
                self._buckets[stage][bisect_left(_BOUNDS, seconds)] += 1
                self._seconds[stage] += seconds

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("lrn_requests", "Requests ended", labels=["route", "status"])
        for (route, status), count in self._requests.items():
            requests.add_metric([route, str(status)], count)
        refusals = CounterMetricFamily(
            "lrn_refusals", "Requests ended by an error", labels=["code"]
        )
        for code, count in self._refusals.items():
            refusals.add_metric([code], count)
        stages = HistogramMetricFamily("lrn_stage_seconds", "Time in each stage", labels=["stage"])
        for stage, counts in self._buckets.items():
            buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(counts), strict=True)
            stages.add_metric([stage], list(buckets), self._seconds[stage])
        admission, buffers = self._engine.admission, self._engine.buffers
        yield from (
            requests,
            refusals,
            stages,
            CounterMetricFamily("lrn_received_bytes", "Body bytes read", self._received),
            CounterMetricFamily("lrn_sent_bytes", "Body bytes written", self._sent),
            GaugeMetricFamily("lrn_budget_bytes", "The memory budget", admission.budget),
            GaugeMetricFamily("lrn_budget_used_bytes", "Bytes reserved", admission.used),
            GaugeMetricFamily("lrn_queue_length", "Requests waiting for memory", admission.waiting),
            GaugeMetricFamily(
                "lrn_idle_buffer_bytes", "Buffers kept for reuse", buffers.idle_bytes
            ),
        )

"""Prometheus metrics. Every label's values come from the server, never from a caller."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from itertools import accumulate
from typing import Any, NamedTuple

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

_BUCKETS = (0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_STAGES = ("queue", "upload", "compute", "download")


class Outcome(NamedTuple):
    """How a request ended. These are the access log's fields."""

    request_id: str
    method: str | None
    route: str  # a route's template or "other", never the caller's own text
    status: int
    code: str | None = None  # the error code, if the request was refused
    backend: str | None = None
    received_bytes: int = 0
    sent_bytes: int = 0
    seconds: float = 0.0


class _Histogram:
    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(_BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BUCKETS, seconds)] += 1
        self.sum += seconds


class Metrics:
    """One worker's counters and histograms. `metrics_page` reads the gauges at each scrape.

    Only the event loop updates them, so plain numbers are enough. prometheus_client's own counters
    would each take a lock, which slows a small request.
    """

    def __init__(self) -> None:
        self._process = ProcessCollector(registry=None)
        self._requests: Counter[tuple[str, int]] = Counter()
        self._refusals: Counter[tuple[str]] = Counter()
        self._received_bytes = self._sent_bytes = 0
        self._seconds: defaultdict[str, _Histogram] = defaultdict(_Histogram)
        self._stages = {stage: _Histogram() for stage in _STAGES}

    def count_request(self, outcome: Outcome) -> None:
        self._requests[outcome.route, outcome.status] += 1
        self._seconds[outcome.route].observe(outcome.seconds)
        self._received_bytes += outcome.received_bytes
        self._sent_bytes += outcome.sent_bytes
        if outcome.code:
            self._refusals[outcome.code,] += 1

    def count_stages(self, queue: float, upload: float, compute: float, download: float) -> None:
        stages = self._stages
        stages["queue"].observe(queue)
        stages["upload"].observe(upload)
        stages["compute"].observe(compute)
        stages["download"].observe(download)

    def counted(self) -> list[Metric]:
        """Return the counts as metrics. Any thread may call this, so tables are copied first."""
        return [
            *self._process.collect(),
            _counters("lrn_requests", "Requests ended", ["route", "status"], self._requests),
            _histograms(
                "lrn_request_seconds", "Time from headers to reply", "route", self._seconds
            ),
            _counters("lrn_refusals", "Requests ended by an error", ["code"], self._refusals),
            CounterMetricFamily("lrn_received_bytes", "Body bytes read", self._received_bytes),
            CounterMetricFamily("lrn_sent_bytes", "Body bytes written", self._sent_bytes),
            _histograms("lrn_stage_seconds", "Time in each stage", "stage", self._stages),
        ]


def _counters(name: str, text: str, labels: list[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(name, text, labels=labels)
    for values, count in dict(counts).items():
        family.add_metric(list(map(str, values)), count)
    return family


def _histograms(name: str, text: str, label: str, table: Mapping[str, _Histogram]) -> Metric:
    family = HistogramMetricFamily(name, text, labels=[label])
    bounds = [*map(str, _BUCKETS), "+Inf"]
    for value, each in dict(table).items():
        buckets = list(zip(bounds, accumulate(each.counts), strict=True))
        family.add_metric([value], buckets, each.sum)
    return family


def add_up(metrics: Iterable[Metric]) -> list[Metric]:
    """Merge several workers' metrics. Samples with the same name and labels become one."""
    totals: dict[str, Metric] = {}
    for metric in metrics:
        if (total := totals.get(metric.name)) is None:
            totals[metric.name] = copy(metric)
            continue
        combine = min if metric.name == "process_start_time_seconds" else sum
        samples = {(each.name, *each.labels.values()): each for each in total.samples}
        for sample in metric.samples:
            key = (sample.name, *sample.labels.values())
            values = [sample.value, samples[key].value] if key in samples else [sample.value]
            samples[key] = sample._replace(value=combine(values))
        total.samples = list(samples.values())
    return list(totals.values())

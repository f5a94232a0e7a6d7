"""Prometheus metrics. Every label's values come from the server, never from a caller."""

from collections.abc import Iterable
from copy import copy
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily

from service.errors import BackendUnavailableError
from service.version import __version__

if TYPE_CHECKING:
    from service.core.engine import Engine

_BUCKETS = (0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_STAGES = ("queue", "upload", "compute", "download")


class Metrics:
    """What one worker counts. Gauges are read only when asked for, and cost a request nothing."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, buckets=_BUCKETS, registry=registry)
        # Looking labels up takes longer than counting does, hence the caches.
        self._requests = cache(
            counter("lrn_requests", "Requests ended", ["route", "status"]).labels
        )
        self._seconds = cache(
            histogram("lrn_request_seconds", "Time from headers to reply", ["route"]).labels
        )
        self._refusals = counter("lrn_refusals", "Requests ended by an error", ["code"])
        self._received_bytes = counter("lrn_received_bytes", "Body bytes read")
        self._sent_bytes = counter("lrn_sent_bytes", "Body bytes written")
        stage_seconds = histogram("lrn_stage_seconds", "Time in each stage", ["stage"])
        self._stages = [stage_seconds.labels(stage) for stage in _STAGES]

    def count_request(
        self,
        route: str,
        status: int,
        code: str | None,
        received_bytes: int,
        sent_bytes: int,
        seconds: float,
    ) -> None:
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)
        self._received_bytes.inc(received_bytes)
        self._sent_bytes.inc(sent_bytes)
        if code:
            self._refusals.labels(code).inc()

    def count_stages(self, queue: float, upload: float, compute: float, download: float) -> None:
        stages = (queue, upload, compute, download)
        for histogram, seconds in zip(self._stages, stages, strict=True):
            histogram.observe(seconds)

    def counted(self) -> list[Metric]:
        return list(self._registry.collect())


def worker_metrics(engine: "Engine") -> list[Metric]:
    """Return the metrics that add up over workers."""
    admission = engine.admission
    gauges = (
        ("lrn_budget_bytes", "The memory budget", admission.budget),
        ("lrn_budget_used_bytes", "Bytes reserved", admission.used),
        ("lrn_queue_length", "Requests waiting for memory", admission.waiting),
        ("lrn_idle_buffer_bytes", "Buffers kept for reuse", engine.buffers.idle_bytes),
    )
    return [*engine.metrics.counted(), *(GaugeMetricFamily(*each) for each in gauges)]


def metrics_page(engine: "Engine") -> bytes:
    """Return the whole server's metrics in Prometheus's text format."""
    ready = GaugeMetricFamily("lrn_ready", "1 while /health/ready answers 200", _is_ready(engine))
    build = GaugeMetricFamily("lrn_build_info", "Always 1", labels=["version", "backend"])
    build.add_metric([__version__, engine.backend.name], 1)
    metrics = [build, ready, *engine.workers.total_metrics(partial(worker_metrics, engine))]
    return generate_latest(SimpleNamespace(collect=lambda: metrics))


def _is_ready(engine: "Engine") -> bool:
    try:
        engine.check_ready()
    except BackendUnavailableError:
        return False
    return True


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

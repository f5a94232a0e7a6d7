"""Prometheus metrics. Every label's values come from the server, never from a caller."""

from collections.abc import Iterable
from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
    multiprocess,
)

from service.core.workers import WorkerGroup

_BUCKETS = (0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_STAGES = ("queue", "upload", "compute", "download")


class Metrics:
    def __init__(self, workers: WorkerGroup) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._collector = _AllWorkers(workers) if workers.folder else registry
        counter = partial(Counter, registry=registry)
        gauge = partial(Gauge, registry=registry, multiprocess_mode="livesum")
        self.requests = counter("lrn_requests", "Requests ended", ["route", "status"])
        self.refusals = counter("lrn_refusals", "Requests ended by an error", ["code"])
        self.received_bytes = counter("lrn_received_bytes", "Body bytes read")
        self.sent_bytes = counter("lrn_sent_bytes", "Body bytes written")
        self.budget = gauge("lrn_budget_bytes", "The memory budget")
        self.budget_used = gauge("lrn_budget_used_bytes", "Bytes reserved")
        self.queue_length = gauge("lrn_queue_length", "Requests waiting for memory")
        self.idle_buffers = gauge("lrn_idle_buffer_bytes", "Buffers kept for reuse")
        seconds = Histogram(
            "lrn_stage_seconds",
            "Time in each stage",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.stage_seconds = {stage: seconds.labels(stage) for stage in _STAGES}

    def count_stages(self, queue: float, upload: float, compute: float, download: float) -> None:
        stages = (queue, upload, compute, download)
        for histogram, seconds in zip(self.stage_seconds.values(), stages, strict=True):
            histogram.observe(seconds)

    def as_text(self) -> bytes:
        return generate_latest(self._collector)


class _AllWorkers:
    """Adds up the files that prometheus_client keeps for each worker."""

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def collect(self) -> Iterable[Metric]:
        folder = self._workers.folder
        totals: dict[str, Metric] = {}
        for pid, alive in self._workers.members().items():
            if not alive:
                multiprocess.mark_process_dead(pid, folder)
                continue
            for metric in ProcessCollector(pid=partial(str, pid), registry=None).collect():
                total = totals.setdefault(metric.name, metric)
                if total is not metric:
                    combine = min if metric.name == "process_start_time_seconds" else sum
                    value = combine([total.samples[0].value, metric.samples[0].value])
                    total.samples = [total.samples[0]._replace(value=value)]
        return [*totals.values(), *multiprocess.MultiProcessCollector(None, folder).collect()]

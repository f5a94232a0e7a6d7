"""Prometheus metrics. Every label's values come from the server, never from a caller."""

from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_BUCKETS = (0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)
_STAGES = ("queue", "upload", "compute", "download")


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, registry=registry)
        gauge = partial(Gauge, registry=registry)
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

    def as_text(self) -> bytes:
        return generate_latest(self._registry)

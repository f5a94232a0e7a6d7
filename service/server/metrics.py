"""Prometheus metrics. Every label's values come from the server, never from a caller."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from service.server.engine import Engine
from service.server.exchange import Exchange

_BUCKETS = (0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("lrn_requests", "Requests ended", ["route", "status"], registry=registry)
        refusals = Counter(
            "lrn_refusals", "Requests ended by an error", ["code"], registry=registry
        )
        stages = Histogram(
            "lrn_stage_seconds",
            "Time in each stage",
            ["stage"],
            buckets=_BUCKETS,
            registry=registry,
        )
        # Looking a label up costs more than counting does.
        self._requests, self._refusals = cache(requests.labels), cache(refusals.labels)
        self._stages = cache(stages.labels)
        self._received = Counter("lrn_received_bytes", "Body bytes read", registry=registry)
        self._sent = Counter("lrn_sent_bytes", "Body bytes written", registry=registry)
        admission = engine.admission
        for name, description, read in (
            ("lrn_budget_bytes", "The memory budget", lambda: admission.budget),
            ("lrn_budget_used_bytes", "Bytes reserved by requests", lambda: admission.used),
            ("lrn_queue_length", "Requests waiting for memory", lambda: admission.waiting),
            ("lrn_idle_buffer_bytes", "Buffers kept for reuse", lambda: engine.buffers.idle_bytes),
        ):
            Gauge(name, description, registry=registry).set_function(read)

    def record(self, exchange: Exchange, route: str, status: int, code: str | None) -> None:
        self._requests(route, status).inc()
        self._received.inc(exchange.upload.pace.moved)
        self._sent.inc(exchange.sent_bytes)
        if code:
            self._refusals(code).inc()
        if exchange.backend:
            for stage, seconds in exchange.seconds.items():
                self._stages(stage).observe(seconds)

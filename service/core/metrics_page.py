"""The page at /metrics: the engine's counts and gauges, added up over the workers."""

from functools import partial
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from service.core.engine import Engine
from service.errors import BackendUnavailableError
from service.version import __version__


def worker_metrics(engine: Engine) -> list[Metric]:
    """Return those of this worker's metrics that can be summed with other workers'."""
    admission = engine.admission
    gauges = (
        ("lrn_budget_bytes", "The memory budget", admission.budget),
        ("lrn_budget_used_bytes", "Bytes reserved", admission.used),
        ("lrn_queue_length", "Requests waiting for memory", admission.waiting),
        ("lrn_idle_buffer_bytes", "Buffers kept for reuse", engine.buffers.idle_bytes),
    )
    return [*engine.metrics.counted(), *(GaugeMetricFamily(*each) for each in gauges)]


def metrics_page(engine: Engine) -> bytes:
    """Return the whole server's metrics in Prometheus's text format."""
    ready = GaugeMetricFamily("lrn_ready", "1 while /health/ready answers 200", _is_ready(engine))
    build = GaugeMetricFamily("lrn_build_info", "Always 1", labels=["version", "backend"])
    build.add_metric([__version__, engine.backend.name], 1)
    metrics = [build, ready, *engine.workers.total_metrics(partial(worker_metrics, engine))]
    return generate_latest(SimpleNamespace(collect=lambda: metrics))


def _is_ready(engine: Engine) -> bool:
    try:
        engine.check_ready()
    except BackendUnavailableError:
        return False
    return True

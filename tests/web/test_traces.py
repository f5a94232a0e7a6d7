"""Traces, from a real OpenTelemetry SDK to a collector on loopback."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests import requests
from tests.samples import tensor
from tests.servers import running_server, wait_until

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")

TRACE, CALLERS_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextmanager
def collector():
    """Yields its URL, and the bodies that it gets."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                bodies.append(body)
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_callers_trace_goes_on_through_a_request(monkeypatch, workers):
    request = requests.encode("binary", tensor((1, 4, 3, 3)))
    request["headers"] |= {
        "traceparent": f"00-{TRACE}-{CALLERS_SPAN}-01",
        "Authorization": "Bearer sesame",
    }
    with collector() as (url, bodies):
        monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "lrn")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # Where the server can be stopped gracefully, only its last flush sends the spans.
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000" if os.name == "posix" else "50")
        with running_server(backend="numpy", workers=workers, api_key="sesame") as server:
            assert server.http.post(**request).status_code == 200
            wait_until(lambda: os.name == "posix" or b"POST /lrn" in b"".join(bodies))
    (span,) = [
        span
        for body in bodies
        for resource in otlp.ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
        if span.parent_span_id.hex() == CALLERS_SPAN
    ]
    assert (span.name, span.trace_id.hex()) == ("POST /lrn", TRACE)
    attributes = {each.key: each.value for each in span.attributes}
    assert attributes["http.response.status_code"].int_value == 200
    assert b"sesame" not in b"".join(bodies)

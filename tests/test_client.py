"""Both clients, against real servers."""

import asyncio
import email.utils
import http.server
import threading
import time
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from service import AsyncClient, Client, errors, presets
from service.client import base, calls
from tests import oracle, requests
from tests.cases import quick_and_slow
from tests.samples import REGIONS, STRONG, channels_last, photograph_activations, tensor
from tests.servers import free_port

X = tensor((3, 7, 5, 6))
encodings = pytest.mark.parametrize("encoding", ["binary", "base64"])


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Calls one method of a new client."""

    def sync(url, method, *arguments, settings=(), **keywords):
        with Client(url, **dict(settings)) as client:
            return getattr(client, method)(*arguments, **keywords)

    async def awaited(url, method, *arguments, settings=(), **keywords):
        async with AsyncClient(url, **dict(settings)) as client:
            return await getattr(client, method)(*arguments, **keywords)

    return sync if request.param == "sync" else lambda *a, **k: asyncio.run(awaited(*a, **k))


@encodings
def test_real_activations(server, call, encoding):
    x = photograph_activations(3)
    oracle.check(call(server.url, "lrn", x, local_size=5, encoding=encoding), x, 5)


@encodings
@pytest.mark.parametrize("region", quick_and_slow(["channels"], ["spatial", "volume"]))
def test_any_layout_and_type(server, call, encoding, region):
    options = STRONG | REGIONS[region] | {"even_window": "BEHIND"}
    broadcast = np.broadcast_to(X[:1], X.shape)
    for x in (
        channels_last(X),
        np.asfortranarray(X),
        X[:, ::-2],
        X.astype(">f4"),
        X[:1, :, :1, :1].astype("f2"),
        broadcast,
    ):
        g = tensor(x.shape, x.dtype, seed=1)
        oracle.check(call(server.url, "lrn", x, 4, encoding=encoding, **options), x, 4, **options)
        oracle.check(
            call(server.url, "lrn_grad", x, g, 4, encoding=encoding, **options), x, 4, g, **options
        )


def test_out_and_presets(server, call):
    x = np.ascontiguousarray(X.transpose(0, 2, 3, 1))
    for out in (np.empty((*x.shape, 2), x.dtype)[..., 0], x):
        assert call(server.url, "lrn", x, out=out, **presets.tensorflow(1)) is out
        oracle.check(out.transpose(0, 3, 1, 2), X, 3, alpha=3, beta=0.5)


def test_channels_last_travels_with_no_copy(server):
    x = channels_last(tensor((16, 96, 55, 55)))
    out = np.empty_like(x)
    with Client(server.url) as client:
        tracemalloc.start()
        client.lrn(x, 5, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    oracle.check(out, x, 5)


def test_a_large_reply_is_read_in_large_pieces(server, call, monkeypatch):
    sizes, feed = [], calls.Part.feed
    monkeypatch.setattr(
        calls.Part, "feed", lambda part, piece: (sizes.append(len(piece)), feed(part, piece))
    )
    call(server.url, "lrn", tensor((16, 96, 55, 55)), 5)
    assert max(sizes) > 1 << 16


@encodings
def test_a_batch_beyond_the_limit_is_split(small_server, call, encoding):
    x, reports = channels_last(tensor((41, 16, 64, 64))), []
    refusals = small_server.metric("lrn_refusals_total")
    result = call(
        small_server.url,
        "lrn_grad",
        x,
        x,
        3,
        encoding=encoding,
        progress=lambda *each: reports.append(each),
        **STRONG,
    )
    oracle.check(result, x, 3, x, **STRONG)
    assert len(reports) > 10
    assert reports == sorted(reports)
    assert reports[-1] == (41, 41)
    assert small_server.metric("lrn_refusals_total") == refusals


def test_a_refused_batch_is_halved_where_the_limits_are_not_known(small_server, call, monkeypatch):
    monkeypatch.setattr("service.client.batch.Batch.may_need_splitting", False)
    x = tensor((11, 16, 64, 64))
    oracle.check(call(small_server.url, "lrn", x, 3, **STRONG), x, 3, **STRONG)


def test_errors_are_typed(small_server, call):
    url = small_server.url
    with pytest.raises(errors.LimitExceededError, match="LRN_MAX_TENSOR_BYTES"):
        call(url, "lrn", tensor((3, 96, 55, 55)), 5)
    with pytest.raises(errors.InvalidDescriptorError, match="LocalSize"):
        call(url, "validate", requests.descriptor(X, LocalSize=0))
    with pytest.raises(errors.NotFoundError):
        call(url + "/prefix", "info")
    with pytest.raises(errors.ConnectionFailedError, match="no reply"):
        call(f"http://127.0.0.1:{free_port()}", "info", settings={"retries": 1})
    with pytest.raises(ValueError, match="http://"):
        call("localhost:8000", "info")
    assert call(url, "validate", requests.descriptor(X))["input_bytes"] == X.nbytes


@contextmanager
def scripted(*steps):
    """A server that takes one step for each request. A 200 echoes the body."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(body := self.rfile.read(int(self.headers["Content-Length"])))
            status, headers = steps[len(bodies) - 1]
            if status == "hang up":
                return
            self.send_response(200 if status == "cut short" else status)
            for name, value in (
                {"Content-Length": len(body), "LRN-Backend": "echo"} | headers
            ).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(bytes(9) if status == "cut short" else body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """Records the waits between attempts, and skips them."""
    recorded, pause = [], base.BaseClient._pause
    monkeypatch.setattr(base.BaseClient, "_pause", lambda *each: recorded.append(pause(*each)) or 0)
    return recorded


def test_transient_failures_are_retried_with_back_off(call, pauses):
    later = email.utils.formatdate(time.time() + 60, usegmt=True)
    steps = [
        (503, {"Retry-After": "7"}),
        (503, {"Retry-After": later}),
        ("hang up", {}),
        ("cut short", {}),
        (502, {}),
        (200, {}),
    ]
    x = X.copy()
    with scripted(*steps) as (url, bodies):
        np.testing.assert_array_equal(call(url, "lrn", x, 3, out=x), X)
    assert bodies == [X.tobytes()] * 6
    bounds = [(7.05, 7.15), (40, 61), (0.2, 0.6), (0.4, 1.2), (0.8, 2.4)]
    assert all(low <= pause <= high for pause, (low, high) in zip(pauses, bounds, strict=True))


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="needs POSIX")
def test_a_retry_after_in_the_asctime_form_is_gmt(call, pauses, monkeypatch):
    later = time.asctime(time.gmtime(time.time() + 60))
    with (
        monkeypatch.context() as patch,
        scripted((503, {"Retry-After": later}), (200, {})) as (url, _),
    ):
        patch.setenv("TZ", "EST5")
        time.tzset()
        try:
            call(url, "lrn", X, 3)
        finally:
            patch.undo()
            time.tzset()
    assert 40 < pauses[0] < 61


def test_retries_end_and_other_errors_are_not_retried(call, pauses):
    with scripted(*[(503, {})] * 3, (422, {})) as (url, bodies):
        with pytest.raises(errors.OverloadedError):
            call(url, "lrn", X, 3, settings={"retries": 2})
        with pytest.raises(errors.InvalidDescriptorError):
            call(url, "lrn", X, 3)
    assert (len(bodies), len(pauses)) == (4, 2)

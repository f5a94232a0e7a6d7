"""No mix of clients may stall the server, starve a small request, or pass the memory bound."""

import gzip
import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

from service.api import Settings
from service.machine import file_limit, raise_file_limit
from service.server.connections.limits import ConnectionLimits
from tests import oracle, requests
from tests.cases import quick_and_slow
from tests.requests import assert_problem, head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import LRN, repeating, running_server, wait_until

MIB = 1 << 20
SMALL = tensor((1, 4, 32, 32))
PROBE = b"GET /health/live HTTP/1.1\r\n\r\n"


def pieces_of(body):
    return (body[at : at + (1 << 16)] for at in range(0, len(body), 1 << 16))


def status_of(server, request, seconds):
    """On a new connection, as a probe or a new client would ask."""
    with server.connect() as connection:
        connection.settimeout(seconds)
        connection.sendall(request)
        return read_reply(connection)[0]


@contextmanager
def promises_kept(server, budget, small_seconds=0.5):
    """Probes within 1 s, small requests in time, and memory within 1.25 times the budget."""
    before, small = server.memory(), head(SMALL) + SMALL.tobytes()
    with (
        repeating(server.memory) as memory,
        repeating(lambda: status_of(server, PROBE, 1)) as probes,
        repeating(lambda: status_of(server, small, small_seconds)) as smalls,
    ):
        yield
    print(f"grew by {(max(memory) - before) / budget:.2f} times the budget")
    assert set(probes) == set(smalls) == {200}
    assert max(memory) - before <= 1.25 * budget


@pytest.fixture(scope="module")
def tight():
    """Two of the requests below fit at once."""
    with running_server(
        backend="numpy", memory_budget_bytes="32MiB", queue_timeout_seconds=60, spool_bytes="80MiB"
    ) as server:
        yield server


@pytest.mark.parametrize("way", quick_and_slow(["chunked"], ["gzip", "utf-16", "short numbers"]))
def test_a_burst_whose_sizes_are_unknown_is_all_served(tight, way):
    x, form = tensor((1, 16, 200, 200)), "base64"
    if way == "short numbers":  # they need more than their length suggests
        x, form = np.sign(x[:, :, :150]), "flat"
    request = requests.encode(form, x)
    body = request["content"].replace(b".0, ", b",")
    if way == "gzip":
        body = gzip.compress(body, 1)
        request["headers"]["Content-Encoding"] = "gzip"
    elif way == "utf-16":
        body = body.decode().encode("utf-16")

    def call(_):
        content = body if way in ("gzip", "short numbers") else pieces_of(body)
        return tight.http.post(**request | {"content": content})

    with ThreadPoolExecutor(10) as pool:
        responses = list(pool.map(call, range(10)))
    assert len({(each.status_code, each.content) for each in responses}) == 1
    oracle.check(requests.decode(form, responses[0], x), x, 3, **STRONG)
    tight.wait_until_idle()


def test_a_stalled_chunked_upload_does_not_hold_up_another(tight):
    x = tensor((1, 16, 200, 200))
    request = requests.encode("base64", x)
    with tight.connect() as stalled:
        stalled.sendall(b"POST /lrn HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nfffff\r\n")
        stalled.sendall(request["content"][:900_000])
        wait_until(lambda: tight.metric("lrn_budget_used_bytes") > MIB)
        response = tight.http.post(**request | {"content": pieces_of(request["content"])})
        assert response.status_code == 200


@pytest.mark.slow
def test_the_spool_has_a_limit():
    large, x = tensor((1, 12, 500, 500)), tensor((1, 16, 200, 200))
    request = requests.encode("base64", x)
    with (
        running_server(backend="numpy", memory_budget_bytes="32MiB", spool_bytes="1MiB") as server,
        server.connect() as holder,
    ):
        holder.sendall(head(large) + bytes(MIB))
        wait_until(lambda: server.metric("lrn_budget_used_bytes") > MIB)
        response = server.http.post(**request | {"content": pieces_of(request["content"])})
        assert_problem(response, 503, "LRN_SPOOL_BYTES")


def test_slow_uploads_of_every_size_leave_room_for_a_small_request(tight):
    with ExitStack() as stack:
        for channels, count in ((5000, 3), (40, 20), (2, 100)):
            x = np.broadcast_to(np.float32(0), (1, channels, 25, 25))
            for _ in range(count):
                stack.enter_context(tight.connect()).sendall(head(x) + b"1234")
        wait_until(lambda: tight.metric("lrn_queue_length") > 10)
        assert status_of(tight, head(SMALL) + SMALL.tobytes(), 10) == 200
    wait_until(lambda: tight.metric("lrn_queue_length") == 0)


def test_long_headers_wait_once_and_are_then_read_to_their_end(tight):
    start = time.monotonic()
    assert status_of(tight, head(SMALL, Padding="x" * 100_000) + SMALL.tobytes(), 10) == 200
    assert time.monotonic() - start > 0.2


@pytest.mark.parametrize(("budget", "workers", "kept"), [(256, 1, 32), (256, 2, 16), (16, 1, 8)])
def test_unfinished_requests_hold_an_eighth_of_the_budget_or_8_mib(budget, workers, kept):
    limits = ConnectionLimits(Settings(memory_budget_bytes=budget * MIB, workers=workers))
    connections = [mock.Mock() for _ in range(40)]
    for connection in connections:
        limits.track(connection, MIB)
    assert [each.evict.called for each in connections] == [True] * (40 - kept) + [False] * kept


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a limit on open files")
def test_connections_never_use_up_the_open_files():
    few_files = ("sh", "-c", 'ulimit -n 200; exec "$@"', "sh", *LRN, "serve")
    with running_server(few_files, backend="numpy") as server, ExitStack() as stack:
        idle = []
        for _ in range(200):
            idle.append(stack.enter_context(server.connect()))
            idle[-1].sendall(PROBE)
            assert read_reply(idle[-1])[0] == 200
        assert sum(map(is_open, idle)) == 150


def is_open(connection):
    connection.setblocking(False)
    try:
        return connection.recv(1) != b""
    except BlockingIOError:
        return True


@pytest.mark.slow
def test_beyond_max_connections_the_oldest_idle_ones_make_room():
    large = tensor((1, 8, 200, 200))
    with running_server(backend="numpy", max_connections=6) as server, ExitStack() as stack:

        def uploading():
            connection = stack.enter_context(server.connect())
            connection.sendall(head(large, Expect="100-continue"))
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            connection.sendall(large.tobytes()[:-1])
            return connection

        busy = [uploading()]
        time.sleep(0.3)
        idle = [stack.enter_context(server.connect()) for _ in range(10)]
        assert status_of(server, PROBE, 10) == 200
        assert list(map(is_open, idle)) == [False] * 6 + [True] * 4
        busy += [uploading() for _ in range(5)]
        time.sleep(0.3)
        assert status_of(server, PROBE, 10) == 200
        assert status_of(server, head(SMALL) + SMALL.tobytes(), 10) == 503
        assert server.metric('lrn_refusals_total{code="overloaded"}') == 1
        for connection in busy:
            connection.sendall(large.tobytes()[-1:])
            assert read_reply(connection)[0] == 200


@pytest.mark.slow
@pytest.mark.serial
@pytest.mark.parametrize(
    ("count", "data"),
    [
        (20, b"GET /info HTTP/1.1\r\n\r\n" * 6500),
        (2000, b"GET /info HTTP/1.1\r\nX: " + b"x" * 120_000),
        (100, b"GET /info HTTP/1.1\r\n" + b"a:bc\r\n" * 10_000),
    ],
    ids=["pipelined", "unfinished headers", "many fields"],
)
def test_connections_count_against_the_memory_bound(count, data):
    raise_file_limit()
    if file_limit() < 2 * count:
        pytest.skip("too few file descriptors")
    with (
        running_server(backend="numpy", memory_budget_bytes="128MiB") as server,
        ExitStack() as stack,
        # The budget itself stays free. Any new connection waits its turn to be accepted, so behind
        # thousands of others a small request has only the probes' promise.
        promises_kept(server, 32 * MIB, small_seconds=1),
    ):
        for _ in range(count):
            with suppress(ConnectionError):
                stack.enter_context(server.connect()).sendall(data)
        time.sleep(1.5)


@pytest.mark.slow
@pytest.mark.serial
def test_mixed_traffic():
    budget = 128 * MIB
    large, medium = tensor((4, 96, 55, 55)), tensor((1, 96, 55, 55))
    nans = np.full((1, 96, 55, 55), np.nan, "f4")
    kinds = [requests.encode(form, large) for form in ("binary", "npy", "base64")]
    kinds += [requests.encode(form, x) for form in ("flat", "base64") for x in (medium, nans)]
    steep = requests.descriptor(large, Beta=60, Alpha=1e-4, Bias=1)
    kinds.append(kinds[0] | {"headers": requests.binary_headers(steep)})
    zipped = {
        "content": gzip.compress(kinds[2]["content"], 1),
        "headers": {"Content-Encoding": "gzip"},
    }
    kinds.append(kinds[2] | zipped)

    def call(number):
        request = kinds[number % len(kinds)]
        chunks = {"content": pieces_of(request["content"])} if number % 2 else {}
        with server.http.stream("POST", **request | chunks) as response:
            return number % len(kinds), response.status_code, hash(response.read())

    with running_server(memory_budget_bytes=budget, queue_timeout_seconds=120) as server:
        server.wait_until_compiled()
        with promises_kept(server, budget), ThreadPoolExecutor(32) as pool:
            answers = Counter(pool.map(call, range(16 * len(kinds))))
        server.wait_until_idle()
    assert sorted((kind, status) for kind, status, _ in answers) == [
        (kind, 200) for kind in range(len(kinds))
    ]


@pytest.mark.slow
@pytest.mark.serial
def test_a_small_request_does_not_wait_for_the_compiler_or_heavy_json(tmp_path, monkeypatch):
    for name in ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR"):
        monkeypatch.setenv(name, os.fspath(tmp_path / name))
    x = tensor((1, 8, 30, 30))
    negative = requests.encode("binary", x)
    negative["headers"] = requests.binary_headers(requests.descriptor(x, Bias=-1, Beta=2))
    heavy = json.dumps({"descriptor": requests.descriptor(tensor((6, 96, 55, 55)))}).encode()
    heavy = heavy[:-1] + b', "input": [%s]}' % (b"-0.8132165074348450," * (6 * 290400))[:-1]
    calls = [negative, requests.encode("binary", x, x), {"url": "/lrn", "content": heavy}] * 2
    with (
        running_server(memory_budget_bytes="1GiB") as server,
        promises_kept(server, 1024 * MIB),
        ThreadPoolExecutor(len(calls)) as pool,
    ):
        responses = list(pool.map(lambda each: server.http.post(**each), calls))
    assert {(each.status_code, each.headers["LRN-Backend"]) for each in responses} <= {
        (200, "numba"),
        (200, "cuda"),
    }

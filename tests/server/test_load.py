"""The server under floods, slow peers and aborted requests."""

import gzip
import http.client
import json
import random
import socket
import struct
import sys
import time
import urllib.error
import urllib.request
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest

from tests import oracle, requests
from tests.requests import assert_problem, head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import repeating, running_server, wait_until

MIB = 1 << 20


def checksum_of_reply(server, x):
    """Upload as a plain client does, all before it reads. The reply is not kept."""
    with server.connect() as connection:
        connection.settimeout(120)
        connection.sendall(head(x))
        connection.sendall(x)
        status, headers, body = read_reply(connection)
    assert status == 200 or headers["Retry-After"]
    return status, zlib.crc32(body) if status == 200 else json.loads(body)["code"]


@pytest.mark.slow
def test_a_flood_of_large_uploads():
    x, small = tensor((32, 96, 55, 55)), tensor((1, 8, 4, 4))
    with running_server(memory_budget_bytes="512MiB") as server:
        before = server.memory()
        first = server.http.post(**requests.encode("binary", x))
        oracle.check(requests.decode("binary", first, x), x, 3, **STRONG)
        with (
            repeating(server.memory) as memory,
            # An orchestrator's probe gives up after a second.
            repeating(lambda: server.http.get("/health/live", timeout=1).status_code) as probes,
            repeating(
                lambda: server.http.post(**requests.encode("binary", small)).status_code
            ) as smalls,
            ThreadPoolExecutor(200) as pool,
        ):
            answers = Counter(pool.map(lambda _: checksum_of_reply(server, x), range(200)))
        print(f"{answers}; grew by {(max(memory) - before) / MIB:.0f} MiB; {len(smalls)} small")
        assert set(answers) == {(200, zlib.crc32(first.content)), (503, "overloaded")}
        assert max(memory) - before <= 1.25 * 512 * MIB
        assert set(probes) == set(smalls) == {200}
        server.wait_until_idle()


@pytest.mark.slow
def test_slow_readers_get_their_own_bytes(numpy_server):
    server = numpy_server

    def call(seed):
        # No two requests have an element alike, and with Beta 0 the reply is the input.
        x = (np.arange(8 * 400 * 400, dtype="i4") + ((seed + 4) << 21)).view("f4")
        x = x.reshape(1, 8, 400, 400)
        headers = requests.binary_headers(requests.descriptor(x, Beta=0))
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            connection.connect(("127.0.0.1", server.port))
            connection.sendall(head(x, Connection="close", **headers) + x.tobytes())
            reply = bytearray()
            while piece := connection.recv(1 << 16):
                reply += piece
                time.sleep(seed % 4 / 1000)
        assert zlib.crc32(reply[-x.nbytes :]) == zlib.crc32(x)

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(call, range(72)))
    assert server.metric("lrn_idle_buffer_bytes") > 0  # so buffers were being reused


@pytest.fixture(scope="module")
def impatient():
    timeouts = {f"{stage}_timeout_seconds": 0.7 for stage in ("header", "upload", "download")}
    with running_server(backend="numpy", memory_budget_bytes="64MiB", **timeouts) as server:
        yield server


LARGE = tensor((1, 20, 500, 500))  # one such request fits in 64 MiB, and two do not


@pytest.mark.slow
def test_headers_have_a_deadline_and_a_size(impatient):
    with impatient.connect() as silent, impatient.connect() as slow, impatient.connect() as long:
        slow.sendall(b"POST /lrn HTTP/1.1\r\nHost:")
        long.sendall(b"POST /lrn HTTP/1.1\r\nHost: " + b"x" * (129 << 10))
        assert read_reply(long)[0] == 413
        status, _, body = read_reply(slow)
        assert (status, b"0.7 s" in body) == (408, True)
        assert silent.recv(1) == b""


def test_a_stalled_upload_gives_way(impatient):
    with impatient.connect() as stalled:
        stalled.sendall(head(LARGE) + bytes(MIB))
        wait_until(lambda: impatient.metric("lrn_budget_used_bytes") > 0)
        status, _, body = read_reply(stalled)
        assert (status, json.loads(body)["code"]) == (408, "upload_timeout")
        assert b"stalled for 0.7 s" in body
    assert checksum_of_reply(impatient, LARGE)[0] == 200


def test_a_dribbled_upload_gives_way(impatient):
    with impatient.connect() as connection:
        connection.sendall(head(LARGE))
        connection.settimeout(0.1)
        for _ in range(100):
            connection.sendall(b"x")
            try:
                connection.recv(1, socket.MSG_PEEK)
                break
            except TimeoutError:
                continue
        assert read_reply(connection)[0] == 408


sees_unsent_bytes = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TIOCOUTQ")


def test_a_stalled_download_gives_way(impatient):
    gone = 'lrn_requests_total{route="/lrn",status="499"}'
    before = impatient.metric(gone)
    with impatient.connect() as stalled:
        stalled.sendall(head(LARGE) + LARGE.tobytes())
        wait_until(lambda: impatient.metric(gone) > before, 10)  # the default would take 15 s
        assert impatient.metric("lrn_budget_used_bytes") == 0


@pytest.mark.slow
@sees_unsent_bytes
def test_a_slow_but_steady_download_is_not_a_stall(impatient):
    """The system takes megabytes at once, and no more until far longer than the timeout."""
    with impatient.connect() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        connection.sendall(head(LARGE) + LARGE.tobytes())
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            start = b"".join(time.sleep(0.05) or reply.read(32 << 10) for _ in range(40))
            assert len(start + reply.read()) == LARGE.nbytes


@pytest.mark.slow
@sees_unsent_bytes
def test_the_end_of_a_finished_reply_waits_for_a_reader_and_for_nobody_else(tmp_path):
    x = tensor((1, 20, 32, 32))  # three replies are a little more than a Unix socket holds
    request = head(x) + x.tobytes()
    with (
        running_server(backend="numpy", uds=tmp_path / "s", download_timeout_seconds=1) as server,
        server.connect() as steady,
        server.connect() as stalled,
    ):
        for connection in (steady, stalled):
            connection.sendall(2 * request + head(x, Connection="close") + x.tobytes())
        read = b"".join(iter(lambda: time.sleep(0.1) or steady.recv(12 << 10), b""))
        cut_short = b"".join(iter(lambda: stalled.recv(MIB), b""))
    assert len(cut_short) < 3 * x.nbytes < len(read)


@contextmanager
def budget_held(server):
    with server.connect() as holder:
        holder.sendall(head(LARGE) + bytes(MIB))
        wait_until(lambda: server.metric("lrn_budget_used_bytes") > 0)
        yield
    server.wait_until_idle()


@pytest.fixture(scope="module")
def crowded():
    with running_server(backend="numpy", memory_budget_bytes="64MiB", queue_size=0) as server:
        yield server


@pytest.mark.slow
def test_a_client_that_closes_after_one_request_gets_the_status_too(crowded):
    headers = requests.binary_headers(requests.descriptor(LARGE))
    request = urllib.request.Request(crowded.url + "/lrn", LARGE.tobytes(), headers)
    with budget_held(crowded), pytest.raises(urllib.error.HTTPError, match="503") as refusal:
        urllib.request.urlopen(request)
    with refusal.value as reply:
        assert b"queue is full" in reply.read()


@pytest.mark.slow
def test_the_queue_has_a_deadline():
    with (
        running_server(
            backend="numpy", memory_budget_bytes="64MiB", queue_timeout_seconds=0.1
        ) as server,
        budget_held(server),
        server.connect() as connection,
    ):
        connection.sendall(head(LARGE, Expect="100-continue"))
        status, _, body = read_reply(connection)
        assert (status, b"for 0.1 s" in body) == (503, True)


def test_a_refusal_comes_before_the_body_is_asked_for(crowded):
    too_large = np.broadcast_to(LARGE, (2, *LARGE.shape[1:]))
    with budget_held(crowded):
        for x, status in ((LARGE, b"503"), (too_large, b"413")):
            with crowded.connect() as connection:
                connection.sendall(head(x, Expect="100-continue"))
                assert connection.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.slow
def test_expansion_is_counted(crowded, small_server):
    broadcast = {"Sizes": [1, 16, 1024, 1024], "Strides": [0, 0, 0, 0]}
    body = {"descriptor": {"InputTensor": broadcast, "LocalSize": 3}, "input": "AAAAAA=="}
    assert_problem(crowded.http.post("/lrn", json=body), 413, "LRN_MEMORY_BUDGET_BYTES")
    bomb = {
        "content": gzip.compress(b"{" + b" " * 200 * MIB),
        "headers": {"Content-Encoding": "gzip"},
    }
    before = crowded.memory()
    assert_problem(crowded.http.post("/lrn", **bomb), 413, "LRN_MEMORY_BUDGET_BYTES")
    assert_problem(small_server.http.post("/lrn", **bomb), 413, "LRN_MAX_BODY_BYTES")
    assert crowded.memory() - before < 64 * MIB


@pytest.mark.slow
def test_memory_is_flat_after_a_soak():
    tensors = [tensor((batch, 16, 64, 64)) for batch in (1, 3, 8)]
    good = [requests.encode(form, x) for x in tensors for form in ("binary", "base64", "npy")]
    good.append(requests.encode("nested", tensors[0]))

    def one(server, seed):
        rng = random.Random(seed)
        request, x = rng.choice(good), rng.choice(tensors)
        if seed % 4 == 0:
            assert server.http.post(**request).status_code == 200
        elif seed % 4 == 1:
            assert server.http.post(
                **request | {"content": request["content"][:-9]}
            ).status_code in (400, 422)
        elif seed % 4 == 2:
            shape = (1, rng.randint(1, 50), rng.randint(1, 50), rng.randint(1, 50))
            assert server.http.post(**requests.encode("binary", tensor(shape))).status_code == 200
        else:
            whole = head(x) + x.tobytes()
            with server.connect() as connection:
                connection.sendall(whole[: rng.choice([20, 300, len(whole) // 2, len(whole)])])
                time.sleep(rng.random() / 200)
                connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randint(0, 1), 0)
                )

    with running_server(memory_budget_bytes="256MiB") as server, ThreadPoolExecutor(8) as pool:
        levels = []
        for start in range(0, 4000, 1000):
            list(pool.map(lambda seed: one(server, seed), range(start, start + 1000)))
            server.wait_until_idle()
            levels.append((server.memory() - server.metric("lrn_idle_buffer_bytes")) / MIB)
        print("MiB beside idle buffers after each round:", levels)
        assert levels[-1] - levels[1] < 12
        wait_until(lambda: server.metric("lrn_idle_buffer_bytes") == 0)


@pytest.mark.slow
def test_sigterm_finishes_what_is_in_flight_and_cuts_the_rest_off_at_the_timeout():
    x = tensor((1, 8, 100, 100))
    with (
        running_server(backend="numpy", drain_seconds=1, shutdown_timeout_seconds=2) as server,
        ExitStack() as stack,
    ):
        finishing, stuck = (stack.enter_context(server.connect()) for _ in range(2))
        for connection in (finishing, stuck):
            connection.sendall(head(x) + x.tobytes()[:100])
        wait_until(lambda: server.metric("lrn_budget_used_bytes") > 4 * x.nbytes)
        start = time.monotonic()
        server.process.terminate()
        wait_until(lambda: server.http.get("/health/ready").status_code == 503)
        assert server.http.get("/health/live").status_code == 200

        def refuses_connections():
            try:
                return not server.http.get("/health/live")
            except httpx.TransportError:
                return True

        wait_until(refuses_connections)
        finishing.sendall(x.tobytes()[100:])
        oracle.check(
            np.frombuffer(read_reply(finishing)[2], x.dtype).reshape(x.shape), x, 3, **STRONG
        )
        assert stuck.recv(1) == b""
        assert time.monotonic() - start > 2.9
        assert server.process.wait(10) == 0
        assert "did not stop in time" not in server.log()

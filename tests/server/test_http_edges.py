"""The corners of HTTP/1.x, on bare sockets."""

import asyncio
import itertools
import json
import os
import random
import re
import socket
import time
from contextlib import suppress

import numpy as np
import pytest
from uvicorn.server import ServerState

from service.api import Settings
from service.core.engine import Engine
from service.core.metrics_page import metrics_page
from service.server import serve
from tests import oracle, requests
from tests.requests import head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import running_server

X = tensor((1, 4, 3, 3))
PROBLEM = {"type", "title", "status", "code", "detail"}
ID = "[0-9a-f]+-[0-9a-f]+"  # one that the server made


def chunked(x, trailers=b"", start=None):
    start = start or head(x).replace(
        b"Content-Length: %d" % x.nbytes, b"Transfer-Encoding: chunked"
    )
    return start + b"%x\r\n%s\r\n0\r\n%s\r\n" % (x.nbytes, x.tobytes(), trailers)


def check_reply(replies, x):
    assert replies.readline().startswith(b"HTTP/1.1 200")
    while replies.readline().strip():
        pass
    oracle.check(np.frombuffer(replies.read(x.nbytes), x.dtype).reshape(x.shape), x, 3, **STRONG)


@pytest.mark.parametrize("path", ["/health/live", "/v2/health/ready", "/info", "/metrics"])
def test_head_is_get_without_the_body(small_server, path):
    response = small_server.http.head(path)
    assert (response.status_code, response.content) == (200, b"")
    assert int(response.headers["Content-Length"]) > 0
    assert small_server.http.post(path).headers["Allow"] == "GET, HEAD"


def test_a_long_numbers_reply_to_http_1_0_is_not_chunked(small_server):
    x = tensor((1, 20, 40, 40))
    body = requests.encode("flat", x)["content"]
    with small_server.connect() as connection:
        connection.sendall(
            b"POST /lrn HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        _, headers, reply = read_reply(connection)
    assert (headers["Transfer-Encoding"], headers["Content-Length"]) == (None, str(len(reply)))
    oracle.check(np.array(json.loads(reply)["output"], "f4").reshape(x.shape), x, 3, **STRONG)


@pytest.mark.parametrize("fields", [1, 1000])
@pytest.mark.parametrize(("size", "status"), [(130_000, 200), (140_000, 413), (3_000_000, 413)])
def test_the_limit_on_headers_is_exact(small_server, fields, size, status):
    padding = b"X: %s\r\n" % (b"x" * (size // fields - 5)) * fields
    with small_server.connect() as connection:
        connection.sendall(b"GET /info HTTP/1.1\r\n%s\r\n" % padding)
        assert read_reply(connection)[0] == status


def test_the_count_of_headers_is_limited(small_server):
    with small_server.connect() as connection:
        connection.sendall(b"GET /info HTTP/1.1\r\n%s\r\n" % (b"a: b\r\n" * 1001))
        status, _, body = read_reply(connection)
    assert (status, b"1000 fields" in body) == (413, True)


def test_trailers_are_ignored(small_server):
    trailer = b"LRN-Descriptor: %s\r\n" % json.dumps(requests.descriptor(X)).encode()
    bare = b"POST /lrn HTTP/1.1\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
    with small_server.connect() as connection:
        connection.sendall(chunked(X, trailer, bare % requests.BINARY.encode()))
        assert b"found it 0 times" in read_reply(connection)[2]
        connection.sendall(chunked(X, trailer))
        assert read_reply(connection)[0] == 200


@pytest.mark.parametrize("seed", range(6))
def test_pipelined_requests_cut_anywhere_are_answered_in_order(small_server, seed):
    rng = random.Random(seed)
    line_ends = np.frombuffer(b"\r\n\r\n" * 36, "f4").reshape(X.shape)
    tensors = [rng.choice([X, line_ends, tensor((1, 8, 40, 40))]) for _ in range(8)]
    upgrade = {"Connection": "upgrade", "Upgrade": "h2c"}
    stream = b"".join(
        rng.choice([head(x) + x.tobytes(), head(x, **upgrade) + x.tobytes() + b"\r\n", chunked(x)])
        for x in tensors
    )
    blank_lines = [at for at in range(len(stream)) if stream.startswith(b"\r\n\r\n", at)]
    cuts = sorted(
        {0, len(stream), *(rng.choice(blank_lines) + rng.randint(0, 4) for _ in range(40))}
    )
    with small_server.connect() as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start, end in itertools.pairwise(cuts):
            connection.sendall(stream[start:end])
            time.sleep(0.002)
        for x in tensors:
            check_reply(replies, x)


def test_a_long_pipeline_is_answered_whole(small_server):
    with small_server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall((head(X) + X.tobytes()) * 300)
        for _ in range(300):
            check_reply(replies, X)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"Expect": "100-continue"},
        {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"},
    ],
    ids=["plain", "expect", "upgrade"],
)
def test_a_connection_serves_one_request_after_another(small_server, more):
    with small_server.connect() as connection:
        for x in (X, tensor((1, 64, 55, 55)), X):
            connection.sendall(head(x, **more) + x.tobytes())
            result = np.frombuffer(read_reply(connection)[2], x.dtype).reshape(x.shape)
            oracle.check(result, x, 3, **STRONG)


@pytest.mark.slow
def test_mutated_framing_never_causes_a_server_error():
    chunked = (
        b"POST /lrn?LocalSize=3 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n"
    )
    tensor_json = {
        "name": "input",
        "shape": X.shape,
        "datatype": "FP32",
        "parameters": {"binary_data_size": X.nbytes},
    }
    prefix = json.dumps({"parameters": requests.SCALARS, "inputs": [tensor_json]}).encode()
    inference = b"POST /v2/models/lrn/infer HTTP/1.1\r\nInference-Header-Content-Length: %d\r\n"
    inference += b"Content-Length: %d\r\n\r\n"
    seeds = [
        head(X) + X.tobytes(),
        head(X, Connection="upgrade", Upgrade="h2c") + X.tobytes(),
        chunked % (len(requests.npy(X)), requests.npy(X)),
        inference % (len(prefix), len(prefix) + X.nbytes) + prefix + X.tobytes(),
    ]
    rng, statuses = random.Random(0), set()
    with running_server(
        backend="numpy", upload_timeout_seconds=0.02, header_timeout_seconds=0.05
    ) as server:
        for _ in range(600):
            data = bytearray(rng.choice(seeds))
            for _ in range(rng.randint(0, 2)):
                at = rng.randrange(len(data))
                data[at : at + rng.randint(0, 2)] = rng.choice(
                    [b"", b"9", b"-", b"\r\n", b'"', b"\xff", b"[", b"%", b"0"]
                )
            with (
                socket.create_connection(("127.0.0.1", server.port), 10) as connection,
                suppress(ConnectionError),
            ):
                connection.sendall(data)
                statuses.add(connection.recv(12)[9:])
        server.wait_until_idle()
    assert {b"200", b"400", b"422"} <= statuses
    assert not any(status.startswith(b"5") for status in statuses)


LONG_HEADERS = b"X-Request-ID: mine\r\n" + b"a: b\r\n" * 1000 + b"\r\n"


@pytest.mark.parametrize(
    ("data", "status", "code", "keys", "request_id"),
    [
        (b"GET /info HTTP/1.1\r\n" + LONG_HEADERS, 413, "limit_exceeded", PROBLEM, "mine"),
        (b"GET /v2?x HTTP/1.1\r\n" + LONG_HEADERS, 413, "limit_exceeded", {"error"}, "mine"),
        (b"GET /v2 HTTP/1.1\r\nX-Request-ID: \xff\r\n\0", 400, "malformed_request", {"error"}, ID),
        (b"\x16\x03\x01", 400, "malformed_request", PROBLEM, ID),
        (
            b"POST /lrn HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nno size\r\n",
            400,
            "malformed_request",
            PROBLEM,
            ID,
        ),
    ],
    ids=["fields", "fields under v2", "bad header under v2", "not HTTP", "bad chunk"],
)
def test_a_refusal_below_the_app_is_like_any_other(
    small_server, data, status, code, keys, request_id
):
    def counts():
        page = small_server.http.get("/metrics").text
        names = (f'lrn_refusals_total{{code="{code}"}}', 'lrn_requests_total{route="(?!/metrics).*')
        return np.array([sum(map(float, re.findall(rf"{it} (.*)", page))) for it in names])

    with small_server.connect() as connection:
        # Nothing of an earlier request may show in the refusal.
        connection.sendall(b"GET /v2 HTTP/1.1\r\nX-Request-ID: earlier\r\n\r\n")
        assert read_reply(connection)[0] == 200
        before = counts()
        connection.sendall(data)
        found, headers, body = read_reply(connection)
    assert (found, set(json.loads(body))) == (status, keys)
    assert re.fullmatch(request_id, headers["X-Request-ID"])
    assert headers["Date"].endswith("GMT")
    assert list(counts() - before) == [1, 1]


def test_tritonclient_can_read_a_refusal_below_the_app(small_server):
    triton = pytest.importorskip("tritonclient.http")
    with (
        triton.InferenceServerClient(f"127.0.0.1:{small_server.port}") as client,
        pytest.raises(triton.InferenceServerException, match=r"^\[413\] headers: expected at most"),
    ):
        client.get_server_metadata(headers={"Padding": "x" * 140_000})


@pytest.mark.skipif(os.name != "posix", reason="needs a write to fail at once")
def test_under_asyncios_own_loop_a_refused_client_may_have_gone():
    """That loop raises where uvloop does not, and it is the only one on Windows."""
    engine = Engine(Settings(backend="numpy"))
    config = serve._config(engine)

    async def evict_after_the_client_has_left():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            client = socket.create_connection(listener.getsockname())
            accepted, _ = listener.accept()
        state = ServerState()
        protocol = config.http(config=config, server_state=state, app_state={})
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, accepted)
        protocol.get_buffer(-1)[:3] = b"GET"
        protocol.buffer_updated(3)
        client.close()
        state.connections.pop().evict()
        await asyncio.sleep(0)

    asyncio.run(evict_after_the_client_has_left())
    assert b'lrn_refusals_total{code="overloaded"} 1.0' in metrics_page(engine)

"""The corners of HTTP/1.x, on bare sockets."""

import itertools
import json
import random
import socket
import time

import numpy as np
import pytest

from tests import oracle, requests
from tests.requests import head, read_reply
from tests.samples import STRONG, tensor

X = tensor((1, 4, 3, 3))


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

"""Keys, TLS, logs, metrics and the edges of HTTP."""

import json
import random
import socket
import ssl
from contextlib import suppress

import numpy as np
import psutil
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from service import Client, errors
from tests import oracle, requests
from tests.conftest import has_gpu
from tests.requests import assert_problem, head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import running_server, wait_until

KEY = "open-sesame"
X = tensor((1, 4, 3, 3))


@pytest.fixture(scope="module")
def guarded():
    with running_server(
        backend="numpy", api_key=KEY + "\n", log_format="json", access_log=True
    ) as server:
        yield server


def test_it_listens_on_loopback_and_says_what_it_runs_on(server):
    sockets = [each for each in psutil.net_connections() if each.pid == server.process.pid]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    info = server.http.get("/info").json()
    assert info["backend"] == ("cuda" if has_gpu() else "numba")
    assert has_gpu() or info["passed_over"]["cuda"] in server.log()
    assert "WARNING" not in server.log()


def test_the_key_guards_every_route_but_health(guarded):
    for path in (
        "/info",
        "/metrics",
        "/docs",
        "/openapi.json",
        "/v2",
        "/v2/models/lrn",
        "/lrn",
        "/x",
    ):
        for header in (None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY):
            response = guarded.http.get(path, headers={"Authorization": header} if header else {})
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    for path in ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"):
        assert guarded.http.get(path).status_code == 200
    with Client(guarded.url, api_key=KEY) as client:
        oracle.check(client.lrn(X, 3, **STRONG), X, 3, **STRONG)
    with Client(guarded.url) as client, pytest.raises(errors.UnauthorizedError):
        client.lrn(X, 3)


def test_the_key_is_checked_before_the_body_is_sent(guarded):
    with guarded.connect() as connection:
        connection.sendall(head(X))
        assert read_reply(connection)[0] == 401


def test_callers_text_reaches_no_log_line_or_label(guarded):
    authorised = {"Authorization": f"bearer {KEY}"}
    forged = guarded.http.get("/%0Aforged", headers=authorised | {"X-Request-ID": 'forged" x="y'})
    assert_problem(forged, 404)
    assert "forged" not in forged.headers["X-Request-ID"]
    request = requests.encode("base64", X)
    response = guarded.http.post(**request | {"headers": authorised | {"X-Request-ID": "trace-7"}})
    assert response.headers["X-Request-ID"] == "trace-7"
    wait_until(lambda: "trace-7" in guarded.log())
    entry = next(
        each
        for each in map(json.loads, guarded.log().splitlines())
        if each.get("request_id") == "trace-7"
    )
    assert (entry["route"], entry["status"], entry["backend"]) == ("/lrn", 200, "numpy")
    told = guarded.log() + guarded.http.get("/metrics", headers=authorised).text
    for secret in ("forged", KEY, json.loads(request["content"])["input"][:16]):
        assert secret not in told


def test_metrics_count_what_happened():
    with running_server(backend="numpy", memory_budget_bytes=50_000_000) as server:
        timing = server.http.post(**requests.encode("binary", X)).headers["Server-Timing"]
        server.http.post("/lrn", content=b"{")
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    assert [each.partition(";dur=")[0] for each in timing.split(", ")] == [
        "queue",
        "upload",
        "compute",
    ]
    values = {
        (each.name, *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }
    expected = {
        ("lrn_requests_total", "/lrn", "200"): 1,
        ("lrn_requests_total", "/lrn", "400"): 1,
        ("lrn_refusals_total", "malformed_request"): 1,
        ("lrn_received_bytes_total",): X.nbytes + 1,
        ("lrn_budget_bytes",): 50_000_000,
        ("lrn_budget_used_bytes",): 0,
        ("lrn_queue_length",): 0,
    } | {
        ("lrn_stage_seconds_count", stage): 1
        for stage in ("queue", "upload", "compute", "download")
    }
    assert {key: values.get(key) for key in expected} == expected


def test_tls_with_client_certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "cert.pem"
    )
    anonymous, known = (ssl.create_default_context(cafile=tmp_path / "ca.pem") for _ in range(2))
    authority.issue_cert("client").configure_cert(known)
    x = tensor((4, 96, 55, 55))
    with running_server(
        backend="numpy", ssl_certfile=tmp_path / "cert.pem", ssl_ca_certs=tmp_path / "ca.pem"
    ) as server:
        url = server.url.replace("http", "https")
        with Client(url, verify=known) as client:
            oracle.check(client.lrn(x, 3, **STRONG), x, 3, **STRONG)
        for verify in (anonymous, True):
            with (
                Client(url, verify=verify, retries=0) as client,
                pytest.raises(errors.ConnectionFailedError),
            ):
                client.info()


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"Expect": "100-continue"},
        {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"},
    ],
    ids=["plain", "expect", "upgrade"],
)
def test_a_connection_serves_one_request_after_another(server, more):
    with server.connect() as connection:
        for x in (X, tensor((1, 96, 55, 55)), X):
            connection.sendall(head(x, **more) + x.tobytes())
            result = np.frombuffer(read_reply(connection)[2], x.dtype).reshape(x.shape)
            oracle.check(result, x, 3, **STRONG)


def test_pipelined_requests_are_answered_in_order(server):
    tensors = [tensor((1, 8, side, side), seed=side) for side in (2, 40, 3, 50)]
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(b"".join(head(x) + x.tobytes() for x in tensors))
        for x in tensors:
            while replies.readline().strip():
                pass
            oracle.check(
                np.frombuffer(replies.read(x.nbytes), x.dtype).reshape(x.shape), x, 3, **STRONG
            )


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
        for _ in range(1500):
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

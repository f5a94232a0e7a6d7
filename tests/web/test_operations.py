"""Keys, TLS, logs, metrics and the way to the docs."""

import json
import ssl
import subprocess
import sys

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from service import Client, __version__, errors
from service.api import Settings, create_app
from tests import oracle, requests
from tests.conftest import has_gpu
from tests.requests import assert_problem, head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import LRN, ROOT, clean_environment, running_server, sockets_of, wait_until
from tests.web.test_embedding import caller

KEY = "open-sesame"
X = tensor((1, 4, 3, 3))


@pytest.fixture(scope="module")
def guarded():
    with running_server(
        backend="numpy", api_key=KEY + "\n", log_format="json", access_log=True
    ) as server:
        yield server


@pytest.mark.skipif(sys.platform == "win32", reason="psutil does not see the server's sockets")
def test_it_listens_on_loopback(server):
    sockets = sockets_of(server.process.pid)
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_it_says_what_it_runs_on(server):
    info = server.http.get("/info").json()
    assert info["backend"] == ("cuda" if has_gpu() else "numba")
    assert has_gpu() or info["passed_over"]["cuda"] in server.log()
    assert "WARNING" not in server.log()
    assert "request_id" not in server.log()  # the access log is off


def test_the_key_guards_every_route_but_health(guarded):
    assert json.loads(guarded.log().splitlines()[0])["message"].endswith("an API key is required")
    for path in (
        "/",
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
    call = caller(create_app(Settings(backend="numpy", memory_budget_bytes=50_000_000)))
    timing = call("POST", **requests.encode("binary", X)).headers["Server-Timing"]
    refusal = call("POST", "/lrn", content=b"{")
    families = text_string_to_metric_families(call("GET", "/metrics").text)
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
        ("lrn_sent_bytes_total",): X.nbytes + len(refusal.content),
        ("lrn_request_seconds_count", "/lrn"): 2,
        ("lrn_request_seconds_bucket", "30.0", "/lrn"): 2,
        ("lrn_build_info", "numpy", __version__): 1,
        ("lrn_ready",): 1,
        ("lrn_idle_buffer_bytes",): 0,
        ("lrn_budget_bytes",): 50_000_000,
        ("lrn_budget_used_bytes",): 0,
        ("lrn_queue_length",): 0,
    } | {
        ("lrn_stage_seconds_count", stage): 1
        for stage in ("queue", "upload", "compute", "download")
    }
    assert {key: values.get(key) for key in expected} == expected
    assert (
        values["lrn_request_seconds_sum", "/lrn"] > values["lrn_stage_seconds_sum", "compute"] > 0
    )


def test_the_root_leads_to_the_docs_under_any_prefix():
    def target(app, prefix, asked=None):
        response = caller(app, prefix)("GET", "/")
        assert response.is_redirect
        return response.url.join(asked or "").join(response.headers["Location"]).path

    app, host = create_app(Settings(backend="numpy")), FastAPI()
    host.mount("/a/b", app)
    assert (target(app, ""), target(host, "/a/b")) == ("/docs", "/a/b/docs")
    assert target(app, "", asked="/stripped/") == "/stripped/docs"
    behind_proxy = create_app(Settings(backend="numpy", root_path="/stripped"))
    assert target(behind_proxy, "", asked="/stripped") == "/stripped/docs"


@pytest.fixture
def authority(tmp_path):
    """Writes ca.pem, cert.pem and an encrypted key.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    (tmp_path / "key.pem").write_bytes(key)
    return authority


@pytest.mark.slow
@pytest.mark.usefixtures("authority")
def test_workers_do_not_ask_for_the_password_of_a_key(tmp_path):
    files = {"ssl_certfile": tmp_path / "cert.pem", "ssl_keyfile": tmp_path / "key.pem"}
    run = subprocess.run(
        [*LRN, "serve"],
        env=clean_environment(port=0, workers=2, **files),
        cwd=ROOT,
        start_new_session=True,  # with no terminal, OpenSSL asks on standard error
        capture_output=True,
        text=True,
        timeout=120,
    )
    outcome = (run.returncode, "TLS certificate" in run.stderr, "pass phrase" in run.stderr)
    assert outcome == (1, True, False), run.stderr


@pytest.mark.slow
def test_tls_with_an_encrypted_key_and_client_certificates(tmp_path, authority):
    anonymous, known = (ssl.create_default_context(cafile=tmp_path / "ca.pem") for _ in range(2))
    authority.issue_cert("client").configure_cert(known)
    x = tensor((4, 96, 55, 55))
    with running_server(
        backend="numpy",
        ssl_certfile=tmp_path / "cert.pem",
        ssl_ca_certs=tmp_path / "ca.pem",
        ssl_keyfile=tmp_path / "key.pem",
        ssl_keyfile_password="password",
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

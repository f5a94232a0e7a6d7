"""Settings, sockets and the first log lines at the start, and how one process ends."""

import asyncio
import os
import re
import socket
import stat
import subprocess
import sys
import time

import pytest
from pydantic import ValidationError

from service import AsyncClient, Client, __version__
from service.api import Settings
from service.core.engine import Engine
from service.core.settings import unknown_variables
from service.server import serve
from service.server.connections.listeners import bound_sockets
from tests import oracle
from tests.core.breakable import BREAKABLE
from tests.requests import head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import LRN, ROOT, clean_environment, running_server, wait_until

X = tensor((1, 8, 32, 32))

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs Unix sockets or SIGTERM")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LRN_")]:
        monkeypatch.delenv(name)


def test_the_log_opens_with_the_version_and_the_key(small_server):
    first, *rest = small_server.log().splitlines()
    assert first.endswith(f"INFO lrn-service {__version__} is starting; no API key is required")
    assert any(line.endswith(f"listening on {small_server.url}") for line in rest)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("LRN_APIKEY", "LRN_API_KEY"),
        ("LRN_API_KEY_FILE", "LRN_API_KEY"),
        ("lrn_key", "LRN_API_KEY"),
        ("LRN_SSL_CERT_FILE", "LRN_SSL_CERTFILE"),
        ("LRN_SSL_CA_CERT", "LRN_SSL_CA_CERTS"),
        ("LRN_SSL_PORT", "LRN_PORT"),
    ],
)
def test_a_misspelt_key_or_tls_variable_stops_the_start(monkeypatch, cli, name, nearest):
    monkeypatch.setenv(name, "sesame")
    with pytest.raises(ValidationError):  # so an embedded app does not start either
        Settings()
    code, said = cli("serve")
    assert (code, name.upper() in said.upper(), "sesame" in said) == (2, True, False)
    assert f"the nearest is {nearest} " in said


def test_the_variables_that_kubernetes_sets_for_services_are_ignored(monkeypatch):
    links = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP_SSL": "80",
        "PORT_80_TCP": "tcp://10.0.0.1:80",
        "PORT_80_TCP_ADDR": "10.0.0.1",
    }
    for service in ("LRN", "LRN_GPU", "LRN_KEYS", "LRN_SSL"):
        for name, value in links.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    monkeypatch.setenv("LRN_KEYS_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("lrn_api_key", "sesame")
    assert unknown_variables() == {}
    assert Settings().api_key.get_secret_value() == "sesame"


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("", {"LRN_API_KEY": " "}, "LRN_API_KEY: expected printable ASCII"),
        ("--threads 0", {"LRN_THREADS": "1"}, "--threads: "),
        ("--threads=", {}, "--threads: "),
        ("--uds=", {}, "--uds: expected the path"),
        ("--host=", {}, "--host: "),
        ("--ssl-certfile=", {}, "--ssl-certfile: "),
        ("", {"LRN_THREADS": "many"}, "LRN_THREADS: "),
        ("--workers 2 --shared-memory", {}, "a single worker"),
        ("--workers 3 --memory-budget-bytes 2MiB", {}, "each worker at least 1MiB"),
        ("", {"LRN_SSL_CA_CERTS": __file__}, "need ssl_certfile too"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, cli, flags, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, said = cli(f"serve {flags}")
    assert (code, words in said) == (2, True), said


def test_the_help_is_grouped_and_offers_no_secret_as_a_flag(cli):
    groups = re.split(r"\n\n(?=[\w ,]+:\n)", cli("serve --help")[1])[2:]
    flags = [re.findall(r"^  --([\w-]+)", group, re.MULTILINE) for group in groups]
    assert max(map(len, flags)) <= 8
    offered = {flag.replace("-", "_") for group in flags for flag in group}
    assert set(Settings.model_fields) - offered == {"api_key", "ssl_keyfile_password"}


@pytest.mark.slow
def test_the_log_level_keeps_only_the_warning_of_a_misspelt_variable():
    with running_server(backend="numpy", log_level="warning", queue_sise=1) as server:
        (line,) = server.log().splitlines()
    assert line.endswith("WARNING 'LRN_QUEUE_SISE' is not a setting; the nearest is LRN_QUEUE_SIZE")


def test_idle_connections_outlast_those_of_the_proxy():
    proxy = re.search(r"keepalive_timeout (\d+)s", (ROOT / "deploy/nginx.conf").read_text())
    assert serve._config(Engine(Settings())).timeout_keep_alive == 75 > int(proxy[1])


def test_every_address_of_a_name_gets_the_same_port():
    found = {each[4][0] for each in socket.getaddrinfo("localhost", 0)}
    with bound_sockets(Settings(host="localhost", port=0)) as sockets:
        hosts, ports = zip(*(each.getsockname()[:2] for each in sockets), strict=True)
    assert "127.0.0.1" in set(hosts) <= found
    assert len(set(ports)) == 1


def test_a_port_in_use_is_named(small_server):
    settings = Settings(port=small_server.port)
    with (
        pytest.raises(OSError, match=f"cannot listen on 127.0.0.1 port {settings.port}: "),
        bound_sockets(settings),
    ):
        pass


@needs_posix
@pytest.mark.parametrize("umask", [0o077, 0o007, 0o022])
def test_a_unix_sockets_mode_follows_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        with bound_sockets(Settings(uds=tmp_path / "s")):
            assert stat.S_IMODE((tmp_path / "s").stat().st_mode) == 0o777 & ~umask
    finally:
        os.umask(before)


@needs_posix
def test_a_server_removes_no_file_but_a_dead_socket_and_its_own(tmp_path):
    settings = Settings(uds=tmp_path / "s")
    settings.uds.write_text("mine")
    with pytest.raises(OSError, match="already in use"), bound_sockets(settings):
        pass
    assert settings.uds.read_text() == "mine"
    settings.uds.unlink()
    old = bound_sockets(settings)
    (listener,) = old.__enter__()
    listener.listen()
    with pytest.raises(OSError, match="already in use"), bound_sockets(settings):
        pass
    listener.close()  # it drains now, and its successor starts
    time.sleep(0.05)  # the clock of a file system is coarse
    with bound_sockets(settings):
        old.__exit__(None, None, None)
        assert settings.uds.is_socket()
    assert not settings.uds.exists()


@needs_posix
@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_unix_socket(tmp_path, workers):
    path = tmp_path / "s"

    async def call():
        async with AsyncClient(uds=str(path)) as client:
            return await client.lrn(X, 3, **STRONG)

    private = ("sh", "-c", 'umask 077; exec "$@"', "sh", *LRN, "serve")
    with running_server(private, backend="numpy", uds=path, workers=workers, ready=True):
        assert stat.S_IMODE(path.stat().st_mode) == 0o700
        with Client(uds=path) as client:
            oracle.check(client.lrn(X, 3, **STRONG), X, 3, **STRONG)
        oracle.check(asyncio.run(call()), X, 3, **STRONG)
        check = [sys.executable, "-I", ROOT / "deploy/healthcheck.py"]
        assert subprocess.call(check, env=clean_environment(uds=path)) == 0
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"workers": 2, "ssl_certfile": __file__}, "TLS certificate"),
        ({"workers": 2, "backend": "cuda"}, "cuda back end cannot run"),
        ({"backend": "cuda"}, "cuda back end cannot run"),
    ],
    ids=["certificate", "workers' back end", "back end"],
)
def test_a_start_that_cannot_work_says_why(settings, words):
    environment = clean_environment(port=0, **settings) | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [*LRN, "serve"], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    outcome = (run.returncode, words in run.stderr, "Traceback" in run.stderr)
    assert outcome == (1, True, False), run.stderr


@pytest.mark.slow
def test_a_server_that_has_failed_answers_what_is_in_flight_and_exits_with_1():
    with (
        running_server(BREAKABLE, backend="numpy", drain_seconds=600) as server,
        server.connect() as uploading,
    ):
        uploading.sendall(head(X, Expect="100-continue"))
        assert uploading.recv(100).startswith(b"HTTP/1.1 100")
        server.http.get("/fail")
        wait_until(lambda: not server.is_listening())
        uploading.sendall(X.tobytes())
        assert read_reply(uploading)[0] == 200
        assert server.process.wait(20) == 1
        assert "the device is lost" in server.log()


@needs_posix
@pytest.mark.slow
def test_a_hung_event_loop_does_not_outlast_the_shutdown_timeout():
    with (
        running_server(BREAKABLE, backend="numpy", shutdown_timeout_seconds=1) as server,
        server.connect() as connection,
    ):
        connection.sendall(b"GET /hang HTTP/1.1\r\n\r\n")
        wait_until(lambda: "hanging" in server.log())
        server.process.terminate()
        assert server.process.wait(15) == 0

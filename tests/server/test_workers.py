"""Several workers, Unix sockets, and the start."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from service import AsyncClient, Client
from tests import oracle, requests
from tests.requests import head, read_reply
from tests.samples import STRONG, tensor
from tests.server.faults import FAULTY
from tests.servers import LRN, ROOT, clean_environment, repeating, running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

X = tensor((1, 8, 32, 32))
NEW_CONNECTION = {"Connection": "close"}


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [each for each in children if is_running(each) and "spawn_main" in str(each.cmdline())]


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def connect_to(server, worker):
    """A connection that this worker has accepted, as the others are stopped meanwhile."""
    others = [each for each in workers_of(server) if each != worker]
    for each in others:
        each.suspend()
    try:
        connection = server.connect()
        connection.sendall(b"GET /health/live HTTP/1.1\r\n\r\n")
        assert read_reply(connection)[0] == 200
    finally:
        for each in others:
            each.resume()
    return connection


def test_budgets_are_totals_metrics_add_up_and_a_dead_worker_is_replaced():
    with (
        running_server(
            backend="numpy", workers=2, memory_budget_bytes="64MiB", ready=True
        ) as server,
        Client(server.url, headers=NEW_CONNECTION) as client,
    ):
        info = client.info()
        assert (info["workers"], info["limits"]["memory_budget_bytes"]) == (2, 64 << 20)
        assert info["limits"]["max_request_memory_bytes"] == 30 << 20
        first = workers_of(server)
        for worker in first:
            with connect_to(server, worker) as connection:
                connection.sendall(head(X) + X.tobytes())
                assert read_reply(connection)[0] == 200
        served = 'lrn_requests_total{route="/lrn",status="200"}'
        wait_until(lambda: server.metric(served) == 2)
        assert server.metric("lrn_budget_bytes") == 64 << 20
        resident = sum(each.memory_info().rss for each in first)
        assert server.metric("process_resident_memory_bytes") == pytest.approx(resident, rel=0.2)

        with repeating(lambda: client.lrn(X, 3, **STRONG).tobytes()) as results:
            first[0].kill()
            wait_until(lambda: len(set(workers_of(server)) - set(first)) == 1)
        server.http.close()
        server.http = httpx.Client(base_url=server.url, trust_env=False)
        assert server.is_ready()
        assert len(set(results)) == 1
        (replacement,) = set(workers_of(server)) - set(first)
        connect_to(server, replacement).close()
        assert server.metric("lrn_budget_bytes") == 64 << 20
        assert server.metric(served) >= 2


@pytest.mark.slow
def test_sigterm_drains_every_worker(tmp_path):
    with running_server(
        FAULTY, backend="numpy", workers=2, test_hold=tmp_path, ready=True
    ) as server:
        workers = workers_of(server)
        connections = [connect_to(server, each) for each in workers]
        for connection in connections:
            connection.sendall(head(X) + X.tobytes())
        wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
        server.process.terminate()
        wait_until(lambda: not server.is_listening())
        (tmp_path / "go").touch()
        for connection in connections:
            with connection:
                assert read_reply(connection)[0] == 200
        assert server.process.wait(20) == 0
        assert not any(map(is_running, workers))


@pytest.mark.slow
def test_only_a_crowded_worker_hands_a_connection_over():
    with running_server(backend="numpy", workers=2, ready=True) as server:
        worker = workers_of(server)[0]
        with connect_to(server, worker) as slow, connect_to(server, worker) as quick:
            quick.sendall(head(X) + X.tobytes())
            assert read_reply(quick)[1]["Connection"] is None
            slow.sendall(head(X, Expect="100-continue"))
            assert slow.recv(100).startswith(b"HTTP/1.1 100")
            quick.sendall(head(X) + X.tobytes())
            status, headers, body = read_reply(quick)
            assert (status, headers["Connection"], len(body)) == (200, "close", X.nbytes)


@pytest.mark.slow
def test_no_worker_outlives_a_killed_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with running_server(backend="numpy", workers=2, ready=True) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert list(tmp_path.glob("lrn-*"))
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)))
    assert not list(tmp_path.glob("lrn-*"))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_unix_socket(tmp_path, workers):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))

    async def call():
        async with AsyncClient(uds=str(path)) as client:
            return await client.lrn(X, 3, **STRONG)

    with running_server(backend="numpy", uds=path, workers=workers, ready=True):
        second = subprocess.run(
            [*LRN, "serve"],
            env=clean_environment(uds=path),
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert (second.returncode, "already in use" in second.stderr) == (1, True)
        with Client(uds=path) as client:
            oracle.check(client.lrn(X, 3, **STRONG), X, 3, **STRONG)
        oracle.check(asyncio.run(call()), X, 3, **STRONG)
        check = [sys.executable, "-I", ROOT / "deploy/healthcheck.py"]
        assert subprocess.call(check, env=clean_environment(uds=path)) == 0
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"workers": 2, "shared_memory": True}, 2, "a single worker"),
        ({"workers": 2, "ssl_certfile": __file__}, 1, "TLS certificate"),
        ({"workers": 2, "backend": "cuda"}, 1, "cuda back end cannot run"),
        ({"uds": __file__}, 1, "already in use"),
    ],
    ids=["shared memory", "certificate", "back end", "not a socket"],
)
def test_a_start_that_cannot_work_says_why(settings, code, words):
    environment = clean_environment(port=0, **settings) | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [*LRN, "serve"], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, words in run.stderr, "Traceback" in run.stderr) == (
        code,
        True,
        False,
    ), run.stderr


def cold_start(workers):
    """Returns how many compilers ran before the server was ready."""
    request, niceness = requests.encode("binary", X), {}

    def watch():
        for child in psutil.Process(server.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "child_main" in str(child.cmdline()):
                    niceness[child] = child.nice()

    with running_server(workers=workers, ready=False) as server:
        with repeating(watch):
            response = server.http.post(**request)
            assert (response.headers["LRN-Backend"], server.is_ready()) == ("numpy", False)
            wait_until(server.is_ready, 240)
            finished = [child for child in list(niceness) if not is_running(child)]
        oracle.check(requests.decode("binary", response, X), X, 3, **STRONG)
        request["headers"] |= NEW_CONNECTION
        assert {server.http.post(**request).headers["LRN-Backend"] for _ in range(8)} == {"numba"}
        assert "WARNING" not in server.log()
    return sum(niceness[child] == os.nice(0) for child in finished)


@pytest.mark.slow
def test_from_an_empty_cache_numpy_answers_and_workers_compile_each_kernel_once(
    tmp_path, monkeypatch
):
    counts = []
    for workers in (1, 2):
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / str(workers)))
        counts.append(cold_start(workers))
    assert counts[0] == counts[1] > 0


@pytest.mark.gpu
def test_a_worker_with_a_fatal_cuda_error_is_replaced():
    x = tensor((2, 96, 55, 55))
    with (
        running_server(
            FAULTY, backend="cuda", workers=2, gpu_memory_bytes="2GiB", ready=True, tracebacks=True
        ) as server,
        Client(server.url, headers=NEW_CONNECTION) as client,
    ):
        assert client.info()["limits"]["gpu_memory_bytes"] == 1 << 30
        first = workers_of(server)
        with repeating(lambda: client.lrn(x, 3, **STRONG).tobytes()) as results:
            first[0].send_signal(signal.SIGUSR1)
            wait_until(lambda: len(set(workers_of(server)) - set(first)) == 1, 60)
        (replacement,) = set(workers_of(server)) - set(first)
        connect_to(server, replacement).close()
        assert len(set(results)) == 1
        assert not is_running(first[0])


_FORK_DURING_A_FIRST_CALL = """
import os, signal, threading, numpy as np
from service.kernels import lrn, registry
x, loading, construct = np.ones((1, 3, 2, 2), "f4"), threading.Event(), registry.construct
registry.construct = lambda name: loading.set() or construct(name)
threading.Thread(target=lrn, args=(x, 3)).start()
loading.wait()
if os.fork() == 0:
    signal.alarm(120)
    os._exit(int(not lrn(x, 3).all()))
assert os.wait()[1] == 0
"""


def test_a_fork_while_another_thread_makes_its_first_call():
    subprocess.run([sys.executable, "-c", _FORK_DURING_A_FIRST_CALL], cwd=ROOT, check=True)

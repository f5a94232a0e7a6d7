"""Several workers: what they share, and what they survive."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from service import Client
from tests import oracle, requests
from tests.core.breakable import BREAKABLE
from tests.core.faults import FAULTY
from tests.deploy.load import steady_load
from tests.requests import head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import (
    ROOT,
    clean_environment,
    repeating,
    running_server,
    sockets_of,
    suspended,
    wait_until,
)

X = tensor((1, 8, 32, 32))
NEW_CONNECTION = {"Connection": "close"}
SERVED = 'lrn_requests_total{route="/lrn",status="200"}'

pytestmark = pytest.mark.slow
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")


def workers_of(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.Error):
            if is_running(child) and "spawn_main" in str(child.cmdline()):
                found.append(child)
    return found


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_listening(server, starts):
    wait_until(lambda: server.log().count("listening on") >= starts, 120)


def two_workers(command=BREAKABLE, **settings):
    return running_server(command, **{"backend": "numpy", "workers": 2, "ready": True} | settings)


def get(connection, path):
    connection.sendall(b"GET %s HTTP/1.1\r\n\r\n" % path.encode())
    status, _, body = read_reply(connection)
    assert status == 200
    return body


def connect_to(server, worker):
    """A connection that this worker has accepted, as the others are stopped meanwhile."""
    with suspended(*set(workers_of(server)) - {worker}):
        connection = server.connect()
        get(connection, "/health/live")
    return connection


def metric(server, name):
    """On a new connection, since a kept one may belong to a worker that is gone."""
    lines = server.http.get("/metrics", headers=NEW_CONNECTION).text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))


@pytest.fixture(scope="module")
def shared_pair():
    few_files = ("sh", "-c", 'ulimit -S -n 200; exec "$@"', "sh") if os.name == "posix" else ()
    with two_workers(
        (*few_files, *BREAKABLE, "--threads=7"), memory_budget_bytes="64MiB", threads=2
    ) as server:
        server.http.get("/health/live", headers=NEW_CONNECTION)  # drops the kept connection
        yield server


@pytest.fixture
def pair(shared_pair):
    """Two workers that both serve, whatever an earlier test did to them."""
    wait_until_listening(shared_pair, 2 + shared_pair.log().count("replacing it"))
    return shared_pair


def test_budgets_and_threads_are_totals(pair):
    info = pair.http.get("/info", headers=NEW_CONNECTION).json()
    assert (info["workers"], info["limits"]["memory_budget_bytes"]) == (2, 64 << 20)
    assert info["limits"]["max_request_memory_bytes"] == 30 << 20
    assert pair.log().count("CPU threads for a call: 3") >= 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_the_limit_on_open_files_is_raised_to_the_hard_one(pair):
    for worker in workers_of(pair):
        soft, hard = worker.rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard


def test_metrics_add_up(pair):
    workers, before = workers_of(pair), metric(pair, SERVED)
    for worker in workers:
        with connect_to(pair, worker) as connection:
            connection.sendall(head(X) + X.tobytes())
            assert read_reply(connection)[0] == 200
    wait_until(lambda: metric(pair, SERVED) == before + 2)
    assert metric(pair, 'lrn_request_seconds_count{route="/lrn"}') == before + 2
    assert metric(pair, "lrn_budget_bytes") == 64 << 20
    assert metric(pair, "lrn_build_info") == metric(pair, "lrn_ready") == 1
    if sys.platform == "linux":
        resident = sum(each.memory_info().rss for each in workers)
        assert metric(pair, "process_resident_memory_bytes") == pytest.approx(resident, rel=0.2)
        assert metric(pair, "process_start_time_seconds") < time.time()


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_each_worker_accepts_a_burst_as_one_process_does(pair, small_server):
    def listening(process):
        (inode,) = {
            os.readlink(f"/proc/{process.pid}/fd/{each.fd}")  # noqa: PTH115
            for each in sockets_of(process.pid)
            if each.status == "LISTEN"
        }
        links = []
        for entry in os.scandir(f"/proc/{process.pid}/fd"):
            with suppress(FileNotFoundError):
                links.append(os.readlink(entry))  # noqa: PTH115
        return links.count(inode)

    alone = listening(psutil.Process(small_server.process.pid))
    assert [listening(each) for each in workers_of(pair)] == [alone, alone]
    assert alone >= 16


def test_a_dead_worker_is_replaced_and_leaves_its_counts_but_not_its_locks(pair):
    victim, survivor = workers_of(pair)
    with connect_to(pair, victim) as doomed, connect_to(pair, survivor) as waiting:
        doomed.sendall(head(X) + X.tobytes())
        assert read_reply(doomed)[0] == 200
        assert get(doomed, "/agree") == get(waiting, "/agree") == b"%d" % victim.pid
        get(doomed, "/metrics")
        served = metric(pair, SERVED)
        get(doomed, "/lock")
        waiting.settimeout(0.5)
        with pytest.raises(TimeoutError):
            get(waiting, "/lock")
        victim.kill()
        waiting.settimeout(30)
        assert read_reply(waiting)[0] == 200
    wait_until(lambda: "replacing it" in pair.log())
    assert metric(pair, "lrn_ready") == 1
    wait_until_listening(pair, 2 + pair.log().count("replacing it"))
    assert metric(pair, SERVED) >= served >= 1
    wait_until(lambda: metric(pair, "lrn_budget_bytes") == 64 << 20)


def test_a_failed_worker_finishes_its_requests_and_is_replaced(pair):
    worker = workers_of(pair)[0]
    with connect_to(pair, worker) as uploading, connect_to(pair, worker) as other:
        uploading.sendall(head(X, Expect="100-continue"))
        assert uploading.recv(100).startswith(b"HTTP/1.1 100")
        get(other, "/fail")
        wait_until(lambda: "Waiting for connections to close" in pair.log())
        uploading.sendall(X.tobytes())
        assert read_reply(uploading)[0] == 200
    wait_until(lambda: f"worker {worker.pid} ended with 1; replacing it" in pair.log())


@needs_signals
def test_sigterm_drains_every_worker():
    with two_workers() as server, ExitStack() as stack:
        workers = workers_of(server)
        connections = [stack.enter_context(connect_to(server, each)) for each in workers]
        for connection in connections:
            connection.sendall(head(X, Expect="100-continue"))
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        wait_until(lambda: not server.is_listening())
        for connection in connections:
            connection.sendall(X.tobytes())
            assert read_reply(connection)[0] == 200
        assert server.process.wait(20) == 0
        assert not any(map(is_running, workers))


def test_workers_need_no_temporary_folder_and_none_outlives_a_killed_parent():
    # With this limit every write to a file fails, as on a full disk.
    no_writes = ("sh", "-c", 'ulimit -f 0; exec "$@" >/dev/null 2>&1', "sh")
    with two_workers(BREAKABLE if sys.platform == "win32" else no_writes + BREAKABLE) as server:
        assert server.http.post(**requests.encode("binary", X)).status_code == 200
        wait_until(lambda: metric(server, SERVED) == 1)
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)))


@needs_signals
def test_a_soak_with_a_killed_worker_a_hung_one_and_an_emptied_folder(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("HUNG_SECONDS", "4")

    def serve_on():
        goal = metric(server, SERVED) + 50
        wait_until(lambda: metric(server, SERVED) >= goal)
        assert server.http.get("/health/ready", headers=NEW_CONNECTION).status_code == 200

    with two_workers(shutdown_timeout_seconds=2) as server:
        server.http.get("/health/live", headers=NEW_CONNECTION)
        with steady_load(server.url, callers=4):
            serve_on()
            shutil.rmtree(folder)
            serve_on()
            workers_of(server)[0].kill()
            wait_until_listening(server, 3)
            serve_on()
            with server.connect() as connection:
                connection.sendall(b"GET /hang HTTP/1.1\r\n\r\n")
                wait_until_listening(server, 4)
            assert re.search(r"(?s)hanging in (\d+).*worker \1 does not respond", server.log())
            serve_on()
        workers = workers_of(server)
        workers[0].suspend()
        start = time.monotonic()
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert 2 < time.monotonic() - start < 6
        assert not any(map(is_running, workers))


def test_from_an_empty_cache_numpy_answers_and_each_kernel_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    request, niceness = requests.encode("binary", X), {}

    def watch():
        for child in psutil.Process(server.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "child_main" in str(child.cmdline()):
                    niceness[child] = child.nice()

    with running_server(workers=2, ready=False) as server:
        with repeating(watch):
            response = server.http.post(**request)
            assert (response.headers["LRN-Backend"], server.is_ready()) == ("numpy", False)
            wait_until(server.is_ready, 240)
            finished = [child for child in list(niceness) if not is_running(child)]
            kernels = len(list(tmp_path.rglob("*.nbc*")))
        oracle.check(requests.decode("binary", response, X), X, 3, **STRONG)
        request["headers"] |= NEW_CONNECTION
        assert {server.http.post(**request).headers["LRN-Backend"] for _ in range(8)} == {"numba"}
        assert "WARNING" not in server.log()
    assert 0 < sum(niceness[child] == psutil.Process().nice() for child in finished) <= kernels


@pytest.mark.gpu
@needs_signals
def test_a_worker_with_a_fatal_cuda_error_is_replaced():
    x = tensor((2, 96, 55, 55))
    with (
        two_workers(FAULTY, backend="cuda", gpu_memory_bytes="2GiB", tracebacks=True) as server,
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


def test_workers_that_crash_at_every_start_end_the_server():
    environment = clean_environment(port=0, workers=2, backend="numpy") | {"CRASH_AT_START": "1"}
    run = subprocess.run(BREAKABLE, cwd=ROOT, env=environment, capture_output=True, timeout=120)
    assert (run.returncode, run.stderr.count(b"replacing it")) == (1, 5), run.stderr

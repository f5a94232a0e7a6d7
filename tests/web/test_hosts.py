"""The app in other people's processes: started again, forked, and under other servers."""

import os
import re
import shlex
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from service.api import Settings, create_app
from tests import oracle, requests
from tests.kernels import test_backend_interface
from tests.kernels.test_backend_interface import PretendGpu
from tests.regions import shared_file
from tests.samples import STRONG, tensor
from tests.servers import ROOT, clean_environment, free_port, running_server, wait_until
from tests.web.test_embedding import KEY

with warnings.catch_warnings(action="ignore"):  # it would rather have httpx2
    from fastapi.testclient import TestClient

X = tensor((1, 8, 32, 32))  # large enough to be computed in a thread
MANUAL = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /dev/shm")
serving = test_backend_interface.serving


def check_a_call(client, x=X):
    response = client.post(**requests.encode("binary", x))
    oracle.check(requests.decode("binary", response, x), x, 3, **STRONG)
    return response


def run_python(script):
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_it_can_be_started_again_and_again_and_each_stop_ends_its_threads():
    before = set(threading.enumerate())
    app = create_app(Settings(backend="numpy"))
    for _ in range(3):
        with TestClient(app) as client:
            assert client.get("/health/ready").status_code == 200
            check_a_call(client)
        wait_until(lambda: set(threading.enumerate()) <= before)


def test_it_outlives_the_stop_of_a_second_host():
    app = create_app(Settings(backend="numpy"))
    with TestClient(app) as outer:
        with TestClient(app) as inner:
            check_a_call(inner)
        check_a_call(outer)


@needs_linux
def test_a_stop_lets_go_of_the_regions():
    app = create_app(Settings(backend="numpy", shared_memory=True, api_key="sesame"))

    def mappings():
        return sum(each.path == str(path) for each in psutil.Process().memory_maps(grouped=False))

    with shared_file(8) as (path, _):
        before = mappings()
        for _ in range(2):
            with TestClient(app, headers=KEY) as client:
                url = "/v2/systemsharedmemory/region/a/register"
                assert client.post(url, json={"key": path.name, "byte_size": 8}).status_code == 200
                assert mappings() == before + 1
            wait_until(lambda: mappings() == before)


def test_the_example_of_a_mounted_app(monkeypatch):
    monkeypatch.setenv("LRN_BACKEND", "numpy")
    (code,) = re.findall(r"```python\n([^`]*)```", MANUAL)
    exec(code, names := {})
    check_a_call(TestClient(names["host"], "http://host/normalise"))


@pytest.mark.slow
def test_importing_and_creating_the_app_leave_the_process_as_it_was():
    run_python("""
import gc, logging, multiprocessing, os, signal, sys, threading, time, warnings
# What these libraries do on import is not ours to change.
import fastapi, httpx, numba, numpy, prometheus_client, pydantic_settings, tqdm

def state():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(each) for each in signal.valid_signals()],
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "imports": (list(sys.path), list(sys.meta_path)),
        "NumPy": numpy.geterr(),
        "tqdm": dict(vars(tqdm.tqdm)),
        "metrics": [each.name for each in prometheus_client.REGISTRY.collect()],
        "threads": threading.enumerate(),
    }

before = state()
from service.api import Settings, create_app
app = create_app(Settings(backend="numba"))
deadline = time.monotonic() + 20  # the compiler's threads take a moment to end
while changed := [name for name, value in state().items() if value != before[name]]:
    assert time.monotonic() < deadline, changed
    time.sleep(0.02)
""")


@needs_linux
@pytest.mark.slow
def test_a_child_that_is_forked_from_a_running_app_serves_with_ids_of_its_own():
    printed = run_python("""
import os, signal
from tests.web.test_hosts import Settings, TestClient, check_a_call, create_app
client = TestClient(create_app(Settings(backend="numpy")))
for _ in range(3):
    check_a_call(client)
child = os.fork()
signal.alarm(30)
os.write(1, check_a_call(client).headers["x-request-id"].encode() + b" ")
os._exit(bool(child and os.wait()[1]))
""")
    assert len(set(printed.split())) == 2


def test_after_a_fork_an_app_on_a_gpu_says_why_it_cannot_serve(serving, monkeypatch):
    with serving(PretendGpu) as (_, call):
        monkeypatch.setattr(os, "getpid", lambda pid=os.getpid(): pid + 1)  # noqa: B008
        requests.assert_problem(call("GET", url="/health/ready"), 503, "fork", "--preload")
        requests.assert_problem(call("POST", **requests.encode("binary", X)), 503, "fork")


def manuals_command(program, port):
    (line,) = re.findall(rf"^{program} .*", MANUAL, re.MULTILINE)
    return [sys.executable, "-m", *shlex.split(line.replace(":8000", f":{port}"))]


@contextmanager
def host_server(program, without=None, **settings):
    port = free_port()
    command = [word for word in manuals_command(program, port) if word != without]
    with running_server(command, port, ready=True, **settings) as server:
        yield server


def check_both_workers(server, x, backend):
    """Call on new connections until two workers have answered. Their request ids differ."""
    seen = set()

    def call(_):
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            headers = check_a_call(client, x).headers
        assert headers["LRN-Backend"] == backend
        return headers["X-Request-ID"].partition("-")[0]

    with ThreadPoolExecutor(4) as pool:
        wait_until(lambda: seen.update(pool.map(call, range(8))) or len(seen) == 2, 120)


@pytest.fixture
def gunicorns_socket_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))


@needs_linux
@pytest.mark.slow
@pytest.mark.usefixtures("gunicorns_socket_elsewhere")
@pytest.mark.parametrize("program", ["gunicorn", "hypercorn"])
def test_another_server_computes_with_a_kernel_that_its_start_did_not_load(program):
    # Nothing prepares a window of 7, not even in the background.
    request = requests.encode("npy", X)
    request["params"] = requests.SCALARS | {"LocalSize": 7}
    with host_server(program, backend="numba") as server:
        response = server.http.post(**request)
        oracle.check(requests.decode("npy", response, X), X, 7, **STRONG)
        check_both_workers(server, X.astype("float16"), "numba")


@needs_linux
@pytest.mark.gpu
@pytest.mark.usefixtures("gunicorns_socket_elsewhere")
@pytest.mark.parametrize("backend", ["auto", "cuda"])
def test_with_cuda_a_forked_app_stops_and_says_why(backend):
    command, environment = manuals_command("gunicorn", 0), clean_environment(backend=backend)
    run = subprocess.run(
        command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (run.returncode != 0, "leave out --preload" in run.stderr) == (True, True), run.stderr


@needs_linux
@pytest.mark.gpu
@pytest.mark.usefixtures("gunicorns_socket_elsewhere")
@pytest.mark.parametrize("program", ["gunicorn", "hypercorn"])
def test_with_cuda_an_app_that_each_worker_creates_serves(program):
    with host_server(program, without="--preload", backend="cuda") as server:
        check_both_workers(server, X.astype("float16"), "cuda")

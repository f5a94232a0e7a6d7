import ctypes
import functools
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from service.cli import main
from tests.servers import running_server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    """Asks the driver, not the product: a broken CUDA back end must fail, not skip."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="also run the tests with heavy peers")
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


def pytest_runtest_setup(item):
    for group in ("peers", "slow"):
        if item.get_closest_marker(group) and not item.config.getoption(f"--{group}"):
            pytest.skip(f"runs with --{group}")
    if item.get_closest_marker("serial") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("runs alone, with -n0")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(
    scope="session", params=["numpy", "numba", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def server():
    with running_server(shared_memory=sys.platform == "linux") as running:
        yield running


@pytest.fixture(scope="session")
def small_server():
    with running_server(
        backend="numpy", max_tensor_bytes="1MiB", max_body_bytes="3MiB", memory_budget_bytes="24MiB"
    ) as running:
        yield running


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a fresh folder, and returns its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert printed.err.count("\n") == (code in (1, 2)), printed.err
        return code, printed.out + printed.err

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)

import ctypes
import functools
import gc
import os
import signal
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from service.cli import main
from service.signals import TERMINATION_SIGNALS
from tests.servers import running_server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and some tests need to press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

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


# The marks of tests that run only on request, each with the way to ask.
OPTIONAL = {"gpu": "an NVIDIA GPU", "peers": "--peers", "slow": "--slow", "serial": "--slow -n0"}
LEFT_OUT = pytest.StashKey[Counter]()


def can_run(mark, config):
    if mark == "gpu":
        return has_gpu()
    if mark == "serial":
        return not hasattr(config, "workerinput")
    return config.getoption(f"--{mark}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    closed = [mark for mark in OPTIONAL if not can_run(mark, config)]
    reasons = {item: next(filter(item.get_closest_marker, closed), None) for item in items}
    items[:] = [item for item in items if not reasons[item]]
    config.hook.pytest_deselected(items=[item for item in reasons if reasons[item]])
    config.stash[LEFT_OUT] = Counter(filter(None, reasons.values()))
    if hasattr(config, "workeroutput"):  # under xdist, only the workers collect
        config.workeroutput["left_out"] = dict(config.stash[LEFT_OUT])


def pytest_collection_finish():
    """Spare the garbage collector the libraries' objects, whose pages it would copy in a fork."""
    gc.collect()
    gc.freeze()


def pytest_testnodedown(node):
    node.config.stash[LEFT_OUT] = getattr(node, "workeroutput", {}).get("left_out", {})


def pytest_terminal_summary(terminalreporter, config):
    if counts := config.stash.get(LEFT_OUT, None):
        needs = (f"{counts[mark]} need {way}" for mark, way in OPTIONAL.items() if mark in counts)
        terminalreporter.line(f"Not run: {', '.join(needs)}.")


@pytest.fixture(autouse=True)
def _signal_handlers():
    """An interrupt that a test injects through the profiler can skip a `finally` block."""
    before = {number: signal.getsignal(number) for number in TERMINATION_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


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
def numpy_server():
    """For tests of HTTP itself. It never waits for a kernel to compile."""
    with running_server(backend="numpy", shared_memory=sys.platform == "linux") as running:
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
        if os.name == "nt":  # a traceback can keep a file mapped, and so locked
            gc.collect()
        printed = capsys.readouterr()
        assert printed.err.count("\n") == (code in (1, 2)), printed.err
        return code, printed.out + printed.err

    return run

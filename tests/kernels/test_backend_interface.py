"""The server needs nothing of a back end but what `Backend` declares."""

import asyncio
import re
import threading
from contextlib import closing, contextmanager

import httpx
import pytest

from service.api import Settings, create_app
from service.core.engine import MIN_GPU_ELEMENTS
from service.errors import BackendUnavailableError
from service.kernels import registry, threads
from tests import oracle, requests
from tests.kernels.plain_backend import PlainBackend
from tests.samples import STRONG, tensor
from tests.servers import ROOT, wait_until

X = tensor((2, 5, 4, 3))
LARGE = tensor((1, 4, 1, MIN_GPU_ELEMENTS // 4))


@pytest.fixture
def serving(monkeypatch):
    """Makes an app whose back ends are the given classes and then NumPy's."""
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(registry, "construct", registry.cache(registry.construct.__wrapped__))

    @contextmanager
    def serve(*classes, **settings):
        entries = {it.name: registry.Entry(f"{it.__module__}:{it.__name__}") for it in classes}
        entries["numpy"] = registry.BACKENDS["numpy"]
        cpus = (*(each.name for each in classes if not each.on_gpu), "numpy")
        monkeypatch.setattr(registry, "BACKENDS", entries)
        monkeypatch.setattr(registry, "CPU_BACKENDS", cpus)
        app = create_app(Settings(**settings))

        async def send(method, **arguments):
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(transport=transport, base_url="http://host") as client:
                return await client.request(method, **arguments)

        with closing(app.state.engine) as engine:
            yield engine, lambda method, **arguments: asyncio.run(send(method, **arguments))

    return serve


def backend_that_answers(call, *inputs):
    response = call("POST", **requests.encode("binary", *inputs))
    x, *gradient = inputs
    oracle.check(requests.decode("binary", response, x), x, 3, *gradient, **STRONG)
    return response.headers["LRN-Backend"]


def test_a_back_end_of_a_few_lines_serves_requests(serving):
    with serving(PlainBackend) as (_, call):
        assert call("GET", url="/health/ready").status_code == 200
        assert call("GET", url="/info").json()["backend"] == "plain"
        assert backend_that_answers(call, X) == "plain"
        assert backend_that_answers(call, LARGE) == "plain"
        assert backend_that_answers(call, X, tensor(X.shape, seed=1)) == "plain"


class PretendGpu(PlainBackend):
    name, on_gpu = "pretend", True
    failed = False

    def check_health(self):
        if self.failed:
            raise BackendUnavailableError("the device is gone")


class SlowToCompile(PlainBackend):
    name = "slow"

    def __init__(self):
        self.compiled = threading.Event()

    def is_warm(self, plan):
        return self.compiled.is_set()

    def compile(self, plan, background):
        assert self.compiled.wait(60)


def test_a_gpu_is_ready_before_the_back_end_for_small_tensors_has_compiled(serving):
    with serving(PretendGpu, SlowToCompile) as (engine, call):
        assert call("GET", url="/health/ready").status_code == 200
        assert [backend_that_answers(call, x) for x in (X, LARGE)] == ["numpy", "pretend"]
        registry.construct("slow").compiled.set()
        wait_until(lambda: engine.small_backend.name == "slow")
        assert [backend_that_answers(call, x) for x in (X, LARGE)] == ["slow", "pretend"]


def test_a_device_that_fails_while_idle_fails_the_health_check(serving):
    with serving(PretendGpu) as (engine, call):
        assert call("GET", url="/health/live").status_code == 200
        engine.backend.failed = True
        wait_until(lambda: engine.failure)
        requests.assert_problem(call("GET", url="/health/live"), 503, "the device is gone")


def test_the_setting_for_threads_reaches_the_kernels(serving):
    with serving(PlainBackend, threads=37) as (engine, _):
        assert threads.thread_count() == engine.threads == 37


def test_core_names_no_back_end():
    names = "|".join(registry.BACKENDS)
    for path in (ROOT / "service/core").glob("*.py"):
        assert not re.findall(rf"""["']({names})["']|kernels\.({names})""", path.read_text())


class Broken(PlainBackend):
    def run(self, plan, inputs, out):
        raise RuntimeError("a bug")


def test_in_process_a_broken_back_end_is_passed_over_with_one_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(registry._logger, "warning", lambda text, *it: warnings.append(text % it))
    monkeypatch.setattr(registry, "_loaded", {})
    monkeypatch.setattr(registry, "CPU_BACKENDS", names := ("absent", "broken", "numpy"))
    monkeypatch.setitem(registry.BACKENDS, "absent", registry.Entry("not_installed:Backend"))
    monkeypatch.setitem(registry.BACKENDS, "broken", registry.Entry(f"{__name__}:Broken"))
    assert [registry.choose("auto", names).backend.name for _ in range(2)] == ["numpy"] * 2
    assert warnings == ["the broken back end is installed but cannot run: RuntimeError: a bug"]

"""The engine's own threads: the pools for work, and the housekeeper."""

import asyncio
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from service.core import engine as engine_module
from service.core.engine import Engine
from service.core.settings import Settings
from service.errors import BackendUnavailableError
from service.kernels import threads
from tests.kernels import test_backend_interface
from tests.kernels.plain_backend import PlainBackend
from tests.regions import shared_file
from tests.servers import repeating, wait_until
from tests.web.test_embedding import KEY

KIB, MIB = 1 << 10, 1 << 20

serving = test_backend_interface.serving


@pytest.fixture
def engine():
    with closing(Engine(Settings(backend="numpy"))) as made:
        yield made


@pytest.mark.parametrize(
    ("long", "short"),
    [
        ((256 * KIB + 1, False), (256 * KIB, False)),
        ((16 * MIB + 1, False), (16 * MIB, False)),
        ((MIB, True), (MIB, False)),
        ((MIB, True), (KIB, True)),
    ],
)
def test_short_work_never_waits_behind_long_work(engine, long, short):
    release = threading.Event()

    async def run():
        held = [asyncio.create_task(engine.in_thread(release.wait, *long)) for _ in range(20)]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(engine.in_thread(lambda: "done", *short), 20)
        finally:
            release.set()
            await asyncio.gather(*held)

    assert asyncio.run(run()) == "done"


def test_work_that_holds_the_gil_gets_one_thread_and_other_work_several(engine):
    async def threads_used(work, holds_gil):
        calls = [engine.in_thread(work, MIB, holds_gil) for _ in range(2)]
        return len(set(await asyncio.gather(*calls)))

    def meet(barrier):
        with suppress(threading.BrokenBarrierError):
            barrier.wait()
        return threading.get_ident()

    assert asyncio.run(threads_used(partial(meet, threading.Barrier(2, timeout=20)), False)) == 2
    assert asyncio.run(threads_used(partial(meet, threading.Barrier(2, timeout=0.1)), True)) == 1


@pytest.mark.parametrize(("total", "workers", "each"), [(9, 2, 4), (2, 3, 1), (None, 2, 3)])
def test_workers_share_the_threads(monkeypatch, total, workers, each):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(engine_module, "default_thread_count", lambda: 6)
    group = SimpleNamespace(size=workers)
    with closing(Engine(Settings(threads=total), group)):
        assert threads.thread_count() == each


class SlowToUnpin(PlainBackend):
    """Letting go of a region takes a while, as it does on a GPU, and may fail."""

    def __init__(self):
        self.unpinned, self.is_lost = 0, False

    @contextmanager
    def pinned(self, memory):
        yield True
        time.sleep(0.03)
        self.unpinned += 1
        assert self.unpinned > 1, "the first one fails"

    def check_health(self):
        if self.is_lost:
            raise BackendUnavailableError("the device is lost")


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
def test_a_lost_device_is_noticed_although_cleanups_fail_and_keep_coming(serving, caplog):
    def use_a_region():
        url, region = "/v2/systemsharedmemory/region/a", {"key": path.name, "byte_size": 8}
        assert call("POST", url=f"{url}/register", json=region, headers=KEY).status_code == 200
        assert call("POST", url=f"{url}/unregister", headers=KEY).status_code == 200

    with (
        serving(SlowToUnpin, shared_memory=True, api_key="sesame") as (engine, call),
        shared_file(8) as (path, _),
        repeating(use_a_region),
    ):
        wait_until(lambda: engine.backend.unpinned > 1)
        assert "the first one fails" in caplog.text
        engine.backend.is_lost = True
        wait_until(lambda: call("GET", url="/health/live").status_code == 503)

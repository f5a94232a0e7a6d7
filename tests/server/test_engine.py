"""The engine's own threads: the pools for work, and the housekeeper."""

import asyncio
import threading
import time
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from service.core import engine as engine_module
from service.core.engine import Engine
from service.core.settings import Settings
from service.kernels import threads
from tests.servers import repeating, wait_until

KIB, MIB = 1 << 10, 1 << 20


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


def test_a_chore_that_fails_does_not_end_the_housekeeping(engine, monkeypatch):
    logged, done = [], []
    monkeypatch.setattr(engine_module._logger, "exception", logged.append)
    engine._chores.put(lambda: 1 / 0)
    engine._chores.put(lambda: done.append(True))
    engine.start()
    wait_until(lambda: done)
    assert logged == ["housekeeping failed"]


def test_a_stream_of_chores_does_not_keep_the_device_from_being_checked(engine, monkeypatch):
    checked = threading.Event()
    monkeypatch.setattr(engine.backend, "check_health", checked.set)
    engine.start()
    with repeating(lambda: engine._chores.put(lambda: time.sleep(0.03))):
        assert checked.wait(20)

"""A threaded call on the CPU, through Ctrl-C, forks and the end of the main thread."""

import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

from service.kernels import lrn, registry, threads
from service.kernels.numba import backend as numba_backend
from service.kernels.numba import thread_pool
from tests.kernels.plain_backend import PlainBackend
from tests.samples import tensor
from tests.servers import ROOT


def interrupt_at(step, steps):
    """A trace function that raises KeyboardInterrupt before one bytecode, as a signal may."""

    def trace(frame, event, _):
        if frame.f_code.co_filename != thread_pool.__file__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.fixture
def helpers(monkeypatch):
    monkeypatch.setattr(thread_pool, "_helpers", thread_pool._Helpers())


def test_nothing_is_written_after_an_interruption_at_any_bytecode():
    def write(log):
        time.sleep(0.002 if threading.current_thread().daemon else 0.0005)
        log.append("written")
        return True

    ended, tracer = [], sys.gettrace()
    thread_pool.run_all([partial(write, [])] * 3)  # which starts the helpers
    for step in range(400):
        log = []
        sys.settrace(interrupt_at(step, count()))
        try:
            assert thread_pool.run_all([partial(write, log)] * 3)
            assert len(log) == 3
        except KeyboardInterrupt:
            ended.append((log, len(log)))
        finally:
            sys.settrace(tracer)
    time.sleep(0.05)
    assert len(ended) > 100
    assert [len(log) for log, _ in ended] == [length for _, length in ended]
    # Every helper still answers: these three can only finish together.
    together = threading.Barrier(3, timeout=30)
    assert thread_pool.run_all([lambda: together.wait() >= 0] * 3)


def test_a_helpers_error_reaches_the_caller():
    together = threading.Barrier(2, timeout=30)
    with pytest.raises(ZeroDivisionError):
        thread_pool.run_all([lambda: together.wait() >= 0, lambda: together.wait() / 0])


def test_the_caller_does_it_all_when_no_thread_can_start(helpers, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    seen = []
    assert not thread_pool.run_all([partial(seen.append, at) for at in range(4)])
    assert seen == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def large():
    return tensor((8, 96, 55, 55))


@pytest.mark.parametrize(("setting", "bound", "expected"), [(3, 9, 3), (3, 2, 2), (1, 9, 1)])
def test_the_count_of_threads_bounds_a_call(large, monkeypatch, setting, bound, expected):
    shares = [1]
    monkeypatch.setattr(threads, "_chosen", setting)
    monkeypatch.setattr(numba_backend, "run_all", lambda works: not shares.append(len(works)))
    with threads.limit_threads(bound):
        lrn(large, 5, backend="numba")
    assert shares[-1] == expected


def test_callers_at_once_get_their_own_results_and_no_helper_keeps_them(large, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 3)
    expected = [hash(lrn(large, size, backend="numba").tobytes()) for size in range(1, 5)]

    def call(size):
        result = lrn(large, size, backend="numba")
        return hash(result.tobytes()), weakref.ref(result)

    with ThreadPoolExecutor(4) as pool:
        hashes, results = zip(*pool.map(call, [1, 2, 3, 4] * 3), strict=True)
    assert list(hashes) == expected * 3
    assert [each() for each in results] == [None] * 12


_MISHAPS = """
import os, random, signal, threading, time, numpy as np
from service.kernels import lrn

x = np.random.default_rng(0).standard_normal((8, 96, 55, 55), np.float32)
expected, out = lrn(x, 5, backend="numba"), np.empty_like(x)

def report(name):
    right = np.array_equal(lrn(x, 5, backend="numba"), expected)
    helpers = sum(it.name == "lrn-numba" for it in threading.enumerate())
    print(name, right, helpers, flush=True)

def interrupt(_, frame):
    while frame and frame.f_code is not lrn.__code__:
        frame = frame.f_back
    if frame:
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
random.seed(0)
interrupted = 0
while interrupted < 60:
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3), 5e-4)
        lrn(x, 5, out=out, backend="numba")
    except KeyboardInterrupt:
        interrupted += 1
    out[...] = 0
    time.sleep(0.003)
    assert not out.any()
signal.setitimer(signal.ITIMER_REAL, 0)
report("interrupted")

busy = True
def keep_calling():
    while busy:
        lrn(x, 5, backend="numba")
    threading.main_thread().join()
    report("outliving")

threading.Thread(target=keep_calling).start()
for _ in range(3):
    if os.fork() == 0:
        report("forked")
        os._exit(0)
    os.wait()
busy = False
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and interval timers")
def test_signals_forks_and_a_thread_that_outlives_the_main_one():
    printed = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", _MISHAPS],
        cwd=ROOT,
        env=os.environ | {"LRN_THREADS": "3"},
        text=True,
        timeout=240,
    )
    names = ["interrupted", *["forked"] * 3, "outliving"]
    assert printed.splitlines() == [f"{name} True 2" for name in names]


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


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_makes_its_first_call():
    subprocess.run([sys.executable, "-c", _FORK_DURING_A_FIRST_CALL], cwd=ROOT, check=True)


class InterruptedWhileLoading(PlainBackend):
    loaded = False

    def __init__(self):
        signal.raise_signal(signal.SIGINT)
        type(self).loaded = True


def test_ctrl_c_waits_until_a_back_end_has_been_imported(monkeypatch):
    entry = registry.Entry(f"{__name__}:InterruptedWhileLoading")
    monkeypatch.setitem(registry.BACKENDS, "slow", entry)
    with pytest.raises(KeyboardInterrupt):
        registry.choose("slow")
    assert InterruptedWhileLoading.loaded
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

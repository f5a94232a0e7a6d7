"""Signals that come during a step which must not be cut short."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from service.signals import TERMINATION_SIGNALS, signals_deferred
from tests.servers import ROOT

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX's signals")


def test_each_signal_is_delivered_after_the_block_even_if_another_raises():
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append("terminated"))

    def step():
        with signals_deferred(TERMINATION_SIGNALS):
            with signals_deferred():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGINT):
                    signal.raise_signal(number)
            events.append("finished")

    with pytest.raises(KeyboardInterrupt):
        step()
    assert events == ["finished", "terminated"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupted_step_keeps_no_array_alive(request):
    arrays = []

    def step():
        array = np.zeros(1)
        arrays.append(weakref.ref(array))
        with signals_deferred():
            signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was lost")

    request.addfinalizer(gc.enable)
    gc.disable()
    with suppress(KeyboardInterrupt):
        step()
    assert arrays[0]() is None


def test_a_signal_is_held_only_while_the_condition_is_true():
    events = []
    signal.signal(signal.SIGINT, lambda *_: events.append("interrupted"))
    with signals_deferred(only_if=lambda: "interrupted" in events):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("finished")
    assert events == ["interrupted", "finished", "interrupted"]


def test_another_thread_leaves_the_handlers_alone():
    def step():
        with signals_deferred():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(step).result() is signal.default_int_handler


@posix
def test_an_event_loop_sees_a_signal_once():
    async def main():
        seen = []
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, seen.append, "interrupted")
        with signals_deferred():
            signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(0.01)
        return seen

    assert asyncio.run(main()) == ["interrupted"]


_TERMINATED = """
import os, signal
from service.signals import signals_deferred

with signals_deferred([signal.SIGTERM]):
    is_parent = os.fork()
    signal.raise_signal(signal.SIGTERM)
    print(is_parent and os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@posix
def test_a_fatal_signal_waits_for_the_block_but_not_in_a_forked_child():
    ended = subprocess.run([sys.executable, "-c", _TERMINATED], cwd=ROOT, capture_output=True)
    assert (ended.returncode, ended.stdout) == (-signal.SIGTERM, b"-15\n")

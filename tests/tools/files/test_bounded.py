"""The child process in which untrusted files are read."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from service.errors import LimitExceededError, MalformedRequestError
from service.tools.files.bounded import Limits, read_bounded

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and signals")


def read(function, *arguments, seconds=60):
    limits = Limits(seconds, 100 << 20)
    return read_bounded(Path("m.onnx"), "a model", limits, partial(function, *arguments))


def test_a_result_or_an_error_comes_back():
    assert read(int, "7") == 7
    with pytest.raises(MalformedRequestError, match="cannot be read as a model: invalid literal"):
        read(int, "seven")


def test_a_loop_in_native_code_is_ended():
    with pytest.raises(LimitExceededError, match="within 1 s and 100 MiB"):
        read(sum, range(10**15), seconds=1)


@linux
def test_memory_is_limited():
    # It needs a new process, since a fork of this one can also use all that the tests have freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert len(fresh.submit(read, bytes, 10 << 20).result()) == 10 << 20
        with pytest.raises(LimitExceededError, match="100 MiB"):
            fresh.submit(read, bytearray, 200 << 20).result()


@linux
def test_an_interrupt_ends_the_child():
    def interrupt_the_parent():
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)

    before = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        read(interrupt_the_parent)
    assert set(psutil.Process().children()) <= before


ORPHANED = """
import os, signal, time
from service.tools.files.bounded import Limits, read_bounded

def kill_the_parent():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)

read_bounded("m.onnx", "a model", Limits(1, 1 << 30), kill_the_parent)
"""


@linux
def test_the_child_of_a_killed_command_ends_at_its_limit():
    # The pipes close only when the child has gone too.
    done = subprocess.run([sys.executable, "-c", ORPHANED], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")

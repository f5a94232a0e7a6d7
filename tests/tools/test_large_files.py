"""Memory, progress and signals, with the command in a process of its own."""

import math
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import as_strided

from service.spec.parameters import Parameters
from service.tools import run
from service.tools.files import blocks
from tests import oracle
from tests.cases import quick_and_slow
from tests.samples import REGIONS, STRONG, tensor
from tests.servers import LRN
from tests.tools.files.test_tensor_files import SAVERS

FLAGS = "--local-size 3 --alpha 2.5 --bias 1.5"
LIMIT = 200e6

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and page counts")


def watched(line):
    """The exit code, the most memory that was resident, and what a terminal would show."""
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    os.set_blocking(screen, False)
    process, peak, shown = psutil.Popen([*LRN, *line.split()], stderr=terminal), 0, b""
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(terminal):
        while True:
            shown += reader.read(1 << 16) or b""
            try:
                return process.wait(0.01), peak, shown
            except psutil.TimeoutExpired:
                peak = max(peak, process.memory_info().rss)


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "fortran"),
    [((200, 96, 55, 55), True), ((1, 96, 800, 750), False)],
    ids=["a batch in Fortran order", "one image"],
)
def test_bounded_memory_and_progress(tmp_path, shape, fortran):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    plane = tensor((96, 1, shape[3]))
    np.lib.format.open_memmap(x, "w+", np.float32, shape, fortran)[:] = plane
    assert x.stat().st_size > LIMIT
    lines = [f"run {x} -o {y} --backend numpy", f"compare {x} {y}"]
    for line in lines if fortran else lines[:1]:  # float64 is slow, and both use the same blocks
        code, peak, shown = watched(f"{line} {FLAGS}")
        assert (code, peak < LIMIT, b"block/s" in shown) == (0, True, True), (peak, shown)
    oracle.check(np.load(y, "r")[-1:, :, -1:], plane[None], 3, **STRONG)
    x.unlink()
    y.unlink()


@linux
@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_bounded_memory_from_an_archive(tmp_path, suffix):
    x, y = tmp_path / f"x.{suffix}", tmp_path / "y.npy"
    SAVERS[suffix](x, np.zeros((200, 96, 55, 55), np.float32))
    code, peak, _ = watched(f"run {x}:conv1/out:0 -o {y} {FLAGS} --backend numpy")
    assert (code, peak < LIMIT) == (0, True), peak
    x.unlink()
    y.unlink()


def test_a_file_beyond_the_servers_limit(cli, small_server):
    x = tensor((20, 96, 15, 15))
    np.save("x.npy", x)
    assert cli(f"run x.npy -o y.npy {FLAGS} --url {small_server.url}") == (0, "")
    oracle.check(np.load("y.npy"), x, 3, **STRONG)


@pytest.mark.parametrize("region", REGIONS)
def test_run_joins_the_blocks_of_one_image(cli, monkeypatch, region):
    monkeypatch.setattr(run, "_BLOCK_BYTES", 4000)
    x, g = tensor((1, 40, 37, 35)), tensor((1, 40, 37, 35), seed=1)
    np.save("x.npy", np.asfortranarray(x))
    np.save("g.npy", g)
    flag = {"spatial": "--no-cross-channel", "volume": "--cross-channel-region VOLUME"}
    line = f"run x.npy -o y.npy --gradient g.npy {FLAGS} {flag.get(region, '')} --backend numpy"
    assert cli(line) == (0, "")
    oracle.check(np.load("y.npy"), x, 3, g, **STRONG, **REGIONS[region])


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 2, 3, 1), (2, 3, 1, 0)])
def test_blocks_have_long_runs_in_files_of_different_orders(order):
    """Otherwise each block touches every page of one file, and the time grows with the square."""
    sizes = (16000, 96, 55, 55)
    strides = [4 * math.prod(sizes[axis] for axis in order[order.index(n) + 1 :]) for n in range(4)]
    x = as_strided(np.empty(1, np.float32), sizes, strides)
    y = as_strided(x, sizes, [4 * math.prod(sizes[n + 1 :]) for n in range(4)])
    parts = blocks.cut(y, Parameters(5), False, 2 << 20, [x])
    assert sum(y[part.core].size for part in parts) == y.size
    for array in (x, y):
        first, run_bytes = array[parts[0].core], 4
        for stride, size in sorted(zip(first.strides, first.shape, strict=True)):
            run_bytes *= size if stride == run_bytes else 1
        assert (run_bytes >= 1024, first.size <= 2 << 20) == (True, True), first.shape


# The command, stopped by a signal once its output file has been made.
INTERRUPTED = """
import os, sys
from service import cli, kernels
kernels.lrn = lambda x, **_: os.kill(os.getpid(), int(sys.argv[1])) or x
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.parametrize("name", quick_and_slow(["SIGTERM"], ["SIGHUP", "SIGKILL"]))
def test_a_killed_command_loses_nothing(tmp_path, name):
    if not (number := getattr(signal, name, None)):
        pytest.skip(f"this system has no {name}")
    np.save(tmp_path / "x.npy", tensor((2, 6, 4, 5)))
    (tmp_path / "y.npy").write_text("precious")
    line = ["run", tmp_path / "x.npy", "-o", tmp_path / "y.npy", *FLAGS.split()]
    process = subprocess.run([sys.executable, "-c", INTERRUPTED, str(int(number)), *line])
    assert abs(process.returncode) == number
    left = {each.name[:5] for each in tmp_path.iterdir()} - {"x.npy", "y.npy"}
    # Only a process that cannot handle its signal leaves its hidden folder.
    assert left == ({".lrn-"} if name == "SIGKILL" or os.name == "nt" else set())
    assert (tmp_path / "y.npy").read_text() == "precious"

"""Memory, progress and signals, with the command in a process of its own."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from service.cli import run
from tests import oracle
from tests.cli.test_tensor_files import SAVERS
from tests.samples import REGIONS, STRONG, tensor
from tests.servers import LRN, running_server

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
    [((300, 96, 55, 55), False), ((300, 96, 55, 55), True), ((1, 96, 990, 880), False)],
    ids=["batch", "Fortran order", "one image"],
)
def test_bounded_memory_and_progress(tmp_path, shape, fortran):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    plane = tensor((96, 1, shape[3]))
    np.lib.format.open_memmap(x, "w+", np.float32, shape, fortran)[:] = plane
    assert x.stat().st_size > 1.5 * LIMIT
    for line in (f"run {x} -o {y} --backend numpy", f"compare {x} {y}"):
        code, peak, shown = watched(f"{line} {FLAGS}")
        assert (code, peak < LIMIT, b"block/s" in shown) == (0, True, True), (peak, shown)
    oracle.check(np.load(y, "r")[-1:, :, -1:], plane[None], 3, **STRONG)
    x.unlink()
    y.unlink()


@linux
@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_bounded_memory_from_an_archive(tmp_path, suffix):
    x = tmp_path / f"x.{suffix}"
    SAVERS[suffix](x, np.zeros((300, 96, 55, 55), np.float32))
    code, peak, _ = watched(f"compare {x}:conv1/out:0 {x}:conv1/out:0 {FLAGS} --json")
    x.unlink()
    assert (code, peak < LIMIT) == (0, True), peak


@pytest.mark.slow
def test_a_file_beyond_the_servers_limit(cli):
    x = tensor((20, 96, 55, 55))
    np.save("x.npy", x)
    with running_server(backend="numpy", max_tensor_bytes="4MiB") as server:
        assert cli(f"run x.npy -o y.npy {FLAGS} --url {server.url}") == (0, "")
    oracle.check(np.load("y.npy"), x, 3, **STRONG)


@pytest.mark.parametrize("region", REGIONS)
def test_run_joins_the_blocks_of_one_image(cli, monkeypatch, region):
    monkeypatch.setattr(run, "_BLOCK_BYTES", 4000)
    monkeypatch.setattr(run.blocks, "_MAPPED_BYTES", 30_000)
    x, g = tensor((1, 40, 37, 35)), tensor((1, 40, 37, 35), seed=1)
    np.save("x.npy", np.asfortranarray(x))
    np.save("g.npy", g)
    flag = {"spatial": "--no-cross-channel", "volume": "--cross-channel-region VOLUME"}
    line = f"run x.npy -o y.npy --gradient g.npy {FLAGS} {flag.get(region, '')} --backend numpy"
    assert cli(line) == (0, "")
    oracle.check(np.load("y.npy"), x, 3, g, **STRONG, **REGIONS[region])


@linux
@pytest.mark.parametrize(
    ("name", "nohup"),
    [
        ("SIGHUP", False),
        pytest.param("SIGTERM", False, marks=pytest.mark.slow),
        pytest.param("SIGHUP", True, marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_no_temporary_file(tmp_path, name, nohup):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (100, 96, 55, 55))
    line = f"run {tmp_path}/x.npy -o {tmp_path}/y.npy {FLAGS} --backend numpy"
    number, handler = getattr(signal, name), signal.SIG_IGN if nohup else signal.SIG_DFL
    with subprocess.Popen(
        [*LRN, *line.split()], preexec_fn=lambda: signal.signal(number, handler)
    ) as process:
        while not list(tmp_path.glob(".lrn-*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(number)
    left = sorted(each.name for each in tmp_path.iterdir())
    assert (process.returncode, left) == (
        (0, ["x.npy", "y.npy"]) if nohup else (128 + number, ["x.npy"])
    )

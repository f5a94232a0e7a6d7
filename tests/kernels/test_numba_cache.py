"""Whatever happens to the disk cache, a kernel is compiled again and gives the right result."""

import errno
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from service.kernels.numba import cache
from service.kernels.plan import make_plan
from service.kernels.registry import choose
from service.spec.data_types import DataType
from service.spec.parameters import Parameters
from tests.servers import ROOT


def double(value):
    return 2 * value


def kernel(argument=numba.int64):
    """As a new process has it."""
    return cache.Kernel(numba.njit(double), (argument,))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_load_never_compiles_and_each_signature_has_its_own_file(folder):
    assert not kernel().load()
    assert not files(folder)
    kernel().compile()
    assert not kernel(numba.float64).load()
    kernel(numba.float64).compile()
    assert len(files(folder)) == 2
    whole, real = kernel(), kernel(numba.float64)
    assert whole.load()
    assert real.load()
    assert (whole(2), real(0.25)) == (4, 0.5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: data[:500] + bytes(64) + data[564:],
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    ],
    ids=["empty", "half", "last-byte", "zeros", "hole", "one-bit"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    kernel().compile()
    (path,) = files(folder)
    path.write_bytes(damage(path.read_bytes()))
    again = kernel()
    assert not again.load()
    again.compile()
    assert again(21) == 42
    assert kernel().load()


def test_a_full_disk_costs_only_a_warning(folder, monkeypatch):
    def write_some(path, data):
        path.write_text("cut short")
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    monkeypatch.setattr(Path, "write_bytes", write_some)
    monkeypatch.setattr(cache._logger, "warning", lambda text, error: warnings.append(text % error))
    unsaved = kernel()
    unsaved.compile()
    assert unsaved(21) == 42
    assert "No space left" in warnings[0]
    assert not files(folder)


def test_a_file_from_other_sources_is_replaced(folder, monkeypatch):
    kernel().compile()
    monkeypatch.setattr(cache, "_STAMP", bytes(32))
    assert not kernel().load()
    kernel().compile()
    assert kernel().load()
    assert len(files(folder)) == 1


def test_every_source_file_counts(tmp_path, monkeypatch):
    copy = shutil.copytree(
        ROOT / "service/kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("*.nbc")
    )
    monkeypatch.setattr(cache, "__file__", str(copy / "numba/cache.py"))
    stamps = [cache._source_stamp()]
    for path in (*copy.glob("numba/*.py"), copy / "plan.py"):
        path.write_text(path.read_text() + "\n")
        stamps.append(cache._source_stamp())
    assert len(set(stamps)) == len(stamps) > 4


@pytest.mark.slow
def test_another_process_loads_what_this_one_compiled():
    plan = make_plan(Parameters(3), (1, 3, 8, 8), (0, 1, 2, 3), DataType.FLOAT32, False)
    choose("numba").backend.compile(plan)
    script = (
        "import pickle, sys; from service.kernels.numba.backend import NumbaBackend\n"
        "backend, plan = NumbaBackend(), pickle.load(sys.stdin.buffer)\n"
        "from service.kernels.numba.passes import passes_for\n"
        "before, loaded = backend.is_warm(plan), [it.kernel.load() for it in passes_for(plan)]\n"
        "print(before, all(loaded), backend.is_warm(plan))"
    )
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, input=pickle.dumps(plan), cwd=ROOT)
    assert printed.split() == [b"False", b"True", b"True"]

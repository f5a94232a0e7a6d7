"""Whatever happens to the disk cache, a kernel is compiled again and gives the right result."""

import errno
import importlib
import pickle
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import numba
import pytest

from service.kernels.numba import backend, cache, internals, processor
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
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    monkeypatch.setattr(Path, "replace", fail)
    monkeypatch.setattr(cache._logger, "warning", lambda text, error: warnings.append(text % error))
    unsaved = kernel()
    unsaved.compile()
    assert unsaved(21) == 42
    assert "No space left" in warnings[0]
    assert not files(folder)


def test_a_file_from_other_sources_is_not_used(folder, monkeypatch):
    kernel().compile()
    monkeypatch.setattr(cache, "_STAMP", bytes(32))
    assert not kernel().load()


def test_every_source_file_and_the_processor_count(tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(ROOT / "service/kernels", tmp_path / "kernels", ignore=ignored)
    monkeypatch.setattr(cache, "_PACKAGE", copy / "numba")
    stamps = [cache._stamp()]
    assert stamps == [cache._STAMP]  # so a cache can be filled under another path
    for path in (*copy.glob("numba/*.py"), copy / "plan.py"):
        path.write_bytes(path.read_bytes() + b"\n")
        stamps.append(cache._stamp())
    monkeypatch.setattr(processor, "TARGET", (*processor.TARGET[:2], "+other"))
    stamps.append(cache._stamp())
    assert len(set(stamps)) == len(stamps) > 4


def make_read_only(monkeypatch, *folders):
    """Permissions would not stop root."""
    touch = Path.touch

    def refuse(path):
        if any(each in path.parents for each in folders):
            raise OSError(errno.EROFS, "Read-only file system")
        touch(path)

    monkeypatch.setattr(Path, "touch", refuse)


def test_a_read_only_cache_is_used_and_new_kernels_go_to_the_next_folder(folder, monkeypatch):
    named, package, user = (folder / name for name in ("named", "package", "user"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(named))
    monkeypatch.setattr(cache, "_PACKAGE", package)
    monkeypatch.setenv("XDG_CACHE_HOME", str(user))
    kernel().compile()
    make_read_only(monkeypatch, named, package)
    assert kernel().load()
    kernel(numba.float64).compile()
    assert kernel(numba.float64).load()
    assert [len(files(each)) for each in (named, package, user)] == [1, 0, 1]


def test_with_no_writable_folder_no_child_compiles_in_vain(folder, monkeypatch):
    make_read_only(monkeypatch, *cache._folders())
    unsaved, children = kernel(), []
    monkeypatch.setattr(backend, "passes_for", lambda _: [SimpleNamespace(kernel=unsaved)])
    monkeypatch.setattr(backend, "compile_in_child", lambda *_: children.append(1))
    backend.NumbaBackend().compile(None, background=False)
    assert (unsaved(21), children, files(folder)) == (42, [], [])


@pytest.mark.parametrize("path", internals.PRIVATE_NAMES.values(), ids=internals.PRIVATE_NAMES)
def test_without_a_private_name_the_public_way_is_taken(folder, monkeypatch, request, path):
    warnings = []
    request.addfinalizer(lambda: vars(internals).update(before))
    before = dict(vars(internals))
    owner, name = re.fullmatch(r"(.*)[:.](\w+)", path).groups()
    owner = resolve_name(owner)
    monkeypatch.setattr(internals._logger, "warning", lambda text, *it: warnings.append(text % it))
    with monkeypatch.context() as patch:  # Numba itself needs the name back
        places = (owner, *getattr(owner, "__mro__", type(owner).__mro__))
        for place in {each for each in places if name in vars(each)}:
            patch.delattr(place, name)
        importlib.reload(internals)
    public = kernel()
    public.compile()
    assert (public(21), files(folder), internals.LEAN_OPTIONS) == (42, [], {})
    assert len(warnings) == 1
    assert name in warnings[0]


def test_only_one_module_imports_numbas_internals():
    for path in (ROOT / "service").rglob("*.py"):
        assert path.name == "internals.py" or b"numba.core" not in path.read_bytes(), path


@pytest.mark.slow
def test_the_kernels_are_right_by_the_public_way():
    script = """
import numba.core.compiler, numpy as np
del numba.core.compiler.CompileResult._rebuild
from service.kernels.numba.passes import passes_for
from tests.kernels.test_numba_kernels import plan_for
x, out = np.full((2, 1, 1, 1, 1), 3, np.float32)
first, _ = passes_for(plan_for(x, 1, False, alpha=1, beta=1))
first.kernel.compile()
assert first.run((x, out), 0, 1)
print(out.item())
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.stderr.count("\n") == run.stderr.count("changed its internals") == 1, run.stderr
    assert float(run.stdout) == pytest.approx(0.3)


@pytest.mark.slow
def test_another_process_loads_what_this_one_compiled():
    plan = make_plan(Parameters(3), (1, 3, 8, 8), (0, 1, 2, 3), DataType.FLOAT32, False)
    choose("numba").backend.compile(plan, background=False)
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


def test_ctrl_c_waits_until_a_kernel_has_compiled(folder, monkeypatch):
    monkeypatch.setattr(cache, "_read", lambda _: signal.raise_signal(signal.SIGINT))
    interrupted = kernel()
    with pytest.raises(KeyboardInterrupt):
        interrupted.compile()
    assert interrupted(21) == 42

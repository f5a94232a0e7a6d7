"""Loading a cached kernel runs its code, so no other user may have a say in what is loaded."""

import gzip
import hashlib
import os
import pickle
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numba
import pytest

from service import Client
from service.kernels.cuda import disk_cache
from service.kernels.numba import cache
from service.kernels.numba.passes import passes_for
from service.kernels.plan import make_plan
from service.spec.data_types import DataType
from service.spec.parameters import Parameters
from tests import oracle
from tests.kernels.test_numba_cache import files, kernel
from tests.samples import tensor
from tests.servers import ROOT, running_server

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's owners and modes")
needs_root = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="needs root, to act as a second user"
)

SECOND_USER = 54321


@pytest.fixture
def folder(monkeypatch):
    """A folder that the group may write, under the umask 007. It holds every place for a cache."""
    umask = os.umask(0o007)
    with tempfile.TemporaryDirectory() as name:  # a second user cannot enter pytest's own
        folder = Path(name).resolve()
        folder.chmod(0o770)
        monkeypatch.setattr(numba.config, "CACHE_DIR", str(folder / "numba"))
        monkeypatch.setattr(cache, "_PACKAGE", folder / "package")
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "user"))
        monkeypatch.setenv("CUPY_CACHE_DIR", str(folder / "cupy/kernels"))
        monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
        yield folder
    os.umask(umask)


@contextmanager
def as_second_user():
    """The second user is in root's group."""
    os.seteuid(SECOND_USER)
    try:
        yield
    finally:
        os.seteuid(0)


def writable_by_others(folder):
    return [each for each in folder.rglob("*") if each.stat().st_mode & 0o022]


def test_only_its_owner_can_write_the_cache_whatever_the_umask(folder):
    os.umask(0)
    kernel().compile()
    assert kernel().load()
    assert writable_by_others(folder) == []


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def replace_by_a_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o644)


@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda path: path.chmod(0o664), id="the group's file"),
        pytest.param(lambda path: path.chmod(0o646), id="anybody's file"),
        pytest.param(lambda path: path.parent.chmod(0o775), id="the group's folder"),
        pytest.param(lambda path: path.parent.chmod(0o1777), id="a sticky folder"),
        pytest.param(lambda path: os.chown(path, SECOND_USER, -1), id="owner", marks=needs_root),
        pytest.param(
            lambda path: os.chown(path.parent, SECOND_USER, -1), id="owner's", marks=needs_root
        ),
        replace_by_a_link,
        replace_by_a_pipe,
    ],
)
def test_a_file_that_another_user_could_have_written_costs_one_compile(folder, expose):
    kernel().compile()
    expose(*files(folder))
    again = kernel()
    assert not again.load()
    again.compile()
    assert again(21) == 42
    assert kernel().load()


def test_a_folder_that_is_passed_over_is_named_once(folder, monkeypatch):
    warnings = []
    monkeypatch.setattr(cache._logger, "warning", lambda text, path: warnings.append(text % path))
    (exposed := cache.writable_folder()).chmod(0o777)
    kernel().compile()
    assert [str(exposed) in each for each in warnings] == [True]


def test_a_volume_that_anybody_can_write_still_holds_a_cache(folder):
    """Kubernetes mounts an emptyDir that way, and release 2.0.0 left such folders."""
    (named := folder / "numba/lrn-service").mkdir(parents=True)
    for each in (folder, named.parent, named):
        each.chmod(0o777)
    kernel().compile()
    assert kernel().load()
    assert len(files(named)) == 1


@needs_root
def test_a_cache_that_root_filled_serves_another_user(folder):
    kernel().compile()
    loaded = kernel()
    with as_second_user():
        assert loaded.load()
    assert loaded(21) == 42


class LeavesMark:
    """Unpickling this creates a folder, which shows that it was loaded."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


@needs_root
@pytest.mark.slow
def test_a_second_user_cannot_make_the_server_load_their_file(folder, monkeypatch):
    # A test that compiles here must not set this: Numba would reread its settings in a later one.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder / "numba"))
    x, mark, ours = tensor((1, 7, 5, 6)), folder / "loaded", cache.writable_folder()
    plan = make_plan(Parameters(5), x.shape, (0, 1, 2, 3), DataType.FLOAT32, False)
    paths = [ours / each.kernel._file_name for each in passes_for(plan)]
    theirs = gzip.compress(pickle.dumps(LeavesMark(mark)))
    with as_second_user():
        with suppress(PermissionError):
            paths[0].write_bytes(theirs)
        assert not paths[0].exists()
        # They can write the outermost folder, so they can put a whole cache of their own there.
        (folder / "numba").rename(folder / "moved")
        ours.mkdir(0o755, parents=True)
        for path in paths:
            path.write_bytes(theirs)
            path.chmod(0o644)
    with running_server(backend="numba") as server, Client(server.url) as client:
        oracle.check(client.lrn(x, 5), x, 5)
        assert f"{ours} is not used" in server.log()
    assert not mark.exists()


_LOAD_CUDA = """
import os
from service.kernels import registry
try:
    registry.construct("cuda")
except ImportError:
    print(os.environ.get("CUPY_CACHE_IN_MEMORY"))
"""

# All that matters here of CuPy: its import creates the cache, by the umask.
_CUPY = "import os; os.makedirs(os.environ['CUPY_CACHE_DIR'], exist_ok=True); raise ImportError"


@pytest.mark.parametrize("exposed", [None, "cupy", "cupy/kernels", "cupy/kernels/a.cubin"])
def test_cupys_cache_is_turned_off_if_another_user_can_change_it(folder, tmp_path, exposed):
    folder.chmod(0o777 | stat.S_ISVTX)
    (tmp_path / "cupy.py").write_text(_CUPY)
    if exposed:
        for each in ("cupy", "cupy/kernels"):
            (folder / each).mkdir(0o700)
        (folder / "cupy/kernels/a.cubin").touch(0o600)
        (folder / exposed).chmod(0o770)
    run = subprocess.run(
        [sys.executable, "-c", _LOAD_CUDA],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    if exposed:
        assert run.stdout == "1\n"
        assert run.stderr.endswith(f"another user can write {folder / exposed}\n")
    else:
        assert (run.stdout, run.stderr, writable_by_others(folder)) == ("None\n", "", [])


def test_a_cache_that_cupy_cannot_have_does_not_cost_the_back_end(folder, monkeypatch):
    (folder / "cupy").touch()  # no folder can be made in a file
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(disk_cache, "find_spec", bool)
    disk_cache.protect()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"


_ON_THE_GPU = """
from service.kernels import lrn
from tests import oracle
from tests.samples import tensor
x = tensor((2, 7, 5, 6))
oracle.check(lrn(x, 5, backend="cuda"), x, 5)
"""


@pytest.mark.gpu
def test_cupy_loads_nothing_from_a_cache_that_another_user_can_write(folder):
    folder.chmod(0o700)
    subprocess.run([sys.executable, "-c", _ON_THE_GPU], cwd=ROOT, check=True)
    kernels = list(folder.rglob("*.cubin"))
    assert kernels
    assert writable_by_others(folder) == []
    for path in kernels:  # CuPy accepts this checksum, and then fails to load what follows it
        path.write_bytes(hashlib.sha1(b"no kernel").hexdigest().encode() + b"no kernel")
    kernels[0].parent.chmod(0o770)
    subprocess.run([sys.executable, "-c", _ON_THE_GPU], cwd=ROOT, check=True)

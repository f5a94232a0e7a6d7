"""An input and an output that are two mappings of one file overlap, at different addresses."""

import mmap
import tracemalloc

import numpy as np
import pytest

from service import Client
from service.kernels import lrn
from tests import oracle
from tests.samples import STRONG, tensor

X = tensor((4, 40, 30, 30))


@pytest.fixture
def path(tmp_path):
    X.tofile(tmp_path / "x.bin")
    return tmp_path / "x.bin"


def torch():
    return pytest.importorskip("torch")


def over_mmap(path):
    with path.open("r+b") as file:
        return np.ndarray(X.shape, X.dtype, mmap.mmap(file.fileno(), 0))


MAPPED = {
    "mmap": over_mmap,
    "memoryview": lambda path: np.frombuffer(over_mmap(path).data, X.dtype).reshape(X.shape),
    "memmap": lambda path: np.memmap(path, X.dtype, "r+", shape=X.shape),
    "from_dlpack": lambda path: np.from_dlpack(over_mmap(path)),
    "from_file": lambda path: torch().from_file(str(path), True, X.size).view(X.shape),
    "from_numpy": lambda path: torch().from_numpy(over_mmap(path)),
    "frombuffer": lambda path: (
        torch().frombuffer(over_mmap(path).base, dtype=torch().float32).view(X.shape)
    ),
}


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("kind", MAPPED)
def test_one_file_mapped_twice(backend, path, kind, shift):
    x, out = MAPPED[kind](path)[: 4 - shift], MAPPED[kind](path)[shift:]
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        pytest.skip("this NumPy makes read-only arrays from DLPack")
    lrn(x, 5, out=out, backend=backend, **STRONG)
    oracle.check(np.asarray(out), X[: 4 - shift], 5, **STRONG)


def test_a_split_batch_of_the_sdk_in_a_file_that_is_mapped_twice(server, path):
    x, out = (MAPPED["from_numpy"](path) for _ in range(2))
    with Client(server.url, concurrency=1) as client:
        client._limits = {"max_tensor_bytes": X[0].nbytes}
        client.lrn(x[:3], 5, out=out[1:], **STRONG)
    oracle.check(out[1:].numpy(), X[:3], 5, **STRONG)


def is_copied(x, out):
    """Whether a later call on these arrays allocates as much as its input."""
    lrn(x, 5, out=out, backend="numba")
    tracemalloc.start()
    lrn(x, 5, out=out, backend="numba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak >= x.nbytes


OWNING = {
    "array": X.copy,
    "view": lambda: np.tile(X, (2, 1, 1, 1))[4:].view(np.ndarray),
    "tensor": lambda: torch().tensor(X),
    "result": lambda: lrn(torch().from_numpy(X), 5),
}


@pytest.mark.parametrize("kind", OWNING)
def test_nothing_is_copied_if_either_array_owns_its_memory(path, kind):
    owning, mapped = OWNING[kind](), over_mmap(path)
    assert not is_copied(owning, mapped)
    assert not is_copied(mapped, owning)
    assert not is_copied(owning[:2], owning[2:])
    assert is_copied(owning[:2], owning[1:3])


def test_nothing_is_copied_between_the_halves_of_one_mapping(path):
    x = over_mmap(path)
    assert not is_copied(x[:2], x[2:])


def test_a_tensor_stops_owning_its_memory_when_it_is_shared(path):
    x, mapped = torch().tensor(X), over_mmap(path)
    assert not is_copied(x, mapped)
    assert is_copied(x.share_memory_(), mapped)
    assert is_copied(torch().tensor(X).share_memory_(), mapped)

"""An input and an output that are two mappings of one file overlap, at different addresses."""

import mmap
import os
import sys

import numpy as np
import pytest

from service.kernels import lrn
from service.spec import arrays
from tests import oracle
from tests.samples import STRONG, tensor

X = tensor((4, 40, 30, 30))


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


def is_copied(x, out):
    [source] = arrays.copy_if_overlapping(out, [x])
    return not np.shares_memory(source, x)


@pytest.mark.parametrize("shift", [0, 1])
def test_one_file_mapped_twice(backend, path, shift):
    x, out = np.load(path, "r"), np.load(path, "r+")
    lrn(x[: 4 - shift], 5, out=out[shift:], backend=backend, **STRONG)
    oracle.check(np.load(path)[shift:], X[: 4 - shift], 5, **STRONG)


def over_mmap(path):
    with path.open("r+b") as file:
        return np.ndarray(X.shape, X.dtype, mmap.mmap(file.fileno(), 0))


def over_memoryview(path):
    return np.frombuffer(memoryview(over_mmap(path).base), X.dtype).reshape(X.shape)


def as_memmap(path):
    return np.memmap(path, X.dtype, "r+", shape=X.shape)


def as_tensor(path):
    torch = pytest.importorskip("torch")
    return torch.from_file(str(path), shared=True, size=X.size).view(X.shape)


@pytest.mark.parametrize("map_out", [over_mmap, as_tensor])
@pytest.mark.parametrize("map_input", [over_memoryview, as_memmap, as_tensor])
def test_mappings_that_do_not_name_their_file(backend, tmp_path, map_input, map_out):
    X.tofile(path := tmp_path / "x.bin")
    lrn(map_input(path)[:3], 5, out=map_out(path)[1:], backend=backend, **STRONG)
    oracle.check(np.fromfile(path, X.dtype).reshape(X.shape)[1:], X[:3], 5, **STRONG)


@pytest.mark.parametrize("mapped", [over_mmap, over_memoryview, as_tensor])
def test_one_mapping_alone_causes_no_copy(tmp_path, mapped):
    X.tofile(path := tmp_path / "x.bin")
    x = np.asarray(mapped(path))
    assert not is_copied(x[:2], x[2:])
    assert not is_copied(x, X.copy())
    assert not is_copied(X, x)


def test_only_views_of_the_same_bytes_are_copied(path):
    x, out = np.load(path, "r"), np.load(path, "r+")
    assert is_copied(np.asarray(x)[:2], out[1:3].view(np.ndarray))
    assert is_copied(x[1:2], np.memmap(path, "f4", "r+", x.offset + X[0].nbytes, X[:1].shape))
    assert not is_copied(x[:2], out[2:])
    assert not is_copied(x[:1], np.memmap(path, "f4", "r+", x.offset + X[0].nbytes, X[:1].shape))


def test_a_view_of_another_file_is_not_copied(path):
    np.save(other := path.with_name("other.npy"), X)
    assert not is_copied(np.load(path, "r"), np.load(other, "r+"))


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be removed")
def test_a_file_with_two_names_or_none(path):
    os.link(path, link := path.with_name("link.npy"))
    x, out = np.load(path, "r"), np.load(link, "r+")
    assert is_copied(x, out)
    link.unlink()
    assert is_copied(x, out)

"""An input and an output that are two mappings of one file overlap, at different addresses."""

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
    [source] = arrays.apart_from(out, [x])
    return not np.shares_memory(source, x)


@pytest.mark.parametrize("shift", [0, 1])
def test_one_file_mapped_twice(backend, path, shift):
    x, out = np.load(path, "r"), np.load(path, "r+")
    lrn(x[: 4 - shift], 5, out=out[shift:], backend=backend, **STRONG)
    oracle.check(np.load(path)[shift:], X[: 4 - shift], 5, **STRONG)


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

import mmap
import os
from pathlib import Path

import numpy as np
import pytest

from service.tools.files import file_arrays, tensors
from tests import oracle
from tests.samples import tensor


@pytest.mark.parametrize("call_bytes", [0, 40, 4096])
def test_any_view_is_read_and_written_as_numpy_would(tmp_path, monkeypatch, call_bytes):
    monkeypatch.setattr(file_arrays, "_CALL_BYTES", call_bytes)
    monkeypatch.setattr(file_arrays, "_PIECE_ELEMENTS", 7)
    random, expected = np.random.default_rng(0), tensor((4, 5, 6, 7))
    with (tmp_path / "x").open("w+b", buffering=0) as file:
        file.write(b"odd" + expected.tobytes())
        memory = file_arrays.MappedFile(file, "x")
    stored = np.ndarray(expected.shape, np.float32, memory, 3)
    for _ in range(50):
        box = tuple(slice(random.integers(3), None, random.integers(1, 3)) for _ in range(4))
        order = random.permutation(4)
        view, model = (each[box].transpose(order) for each in (stored, expected))
        np.testing.assert_array_equal(file_arrays.read(view), model)
        assert sorted(np.concatenate([*file_arrays.pieces(view)])) == sorted(model.flat)
        model[...] = random.standard_normal(model.shape)
        file_arrays.write(view, model)
        assert (tmp_path / "x").read_bytes() == b"odd" + expected.tobytes()
    file_arrays.close(stored)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be cut")
@pytest.mark.parametrize("cut", ["x.npy", "y.npy"])
@pytest.mark.parametrize(
    "line",
    [
        "run x.npy --gradient y.npy -o z.npy --size 3 --backend numpy",
        "compare x.npy y.npy --size 3",
        "identify x.npy y.npy --size 3",
    ],
)
def test_a_file_that_is_cut_short_once_open_is_one_error(cli, monkeypatch, line, cut):
    """Touching the lost pages would end the tests with SIGBUS."""
    x = tensor((2, 6, 9, mmap.PAGESIZE // 64))
    np.save("x.npy", np.asfortranarray(x.astype(float)))
    np.save("y.npy", oracle.lrn(x, 3))
    check_type = tensors._check_type

    def check_and_cut(name, type_name):
        check_type(name, type_name)
        if name == cut:
            os.truncate(name, 200)

    monkeypatch.setattr(tensors, "_check_type", check_and_cut)
    assert cli(line) == (1, f"lrn: error: {cut}: the file changed while it was being read\n")
    assert not Path("z.npy").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be replaced")
@pytest.mark.parametrize(
    "command", ["run x.npy -o y.npy", "compare x.npy x.npy", "identify x.npy x.npy"]
)
def test_a_file_that_is_written_meanwhile_is_one_error(cli, monkeypatch, command):
    np.save("x.npy", tensor((1, 4, 3, 3)))
    read, times = file_arrays.read, iter(range(10**6))
    monkeypatch.setattr(
        file_arrays, "read", lambda *given: os.utime("x.npy", (0, next(times))) or read(*given)
    )
    backend = " --backend numpy" * command.startswith("run")
    assert "x.npy: the file changed" in cli(f"{command} --size 3{backend}")[1]

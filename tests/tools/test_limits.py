"""The manual's limits on the commands' files, values and errors."""

import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from service.tools.models import probes
from tests import oracle
from tests.onnx_models import patches_the_reader
from tests.samples import tensor
from tests.servers import error_in_new_process
from tests.tools.models.test_rewrite import save_layer


@pytest.mark.skipif(os.name == "nt", reason="the file would not be sparse")
def test_a_pytorch_file_beyond_2_gib_is_not_loaded(cli):
    with Path("x.pt").open("wb") as file:
        file.truncate((2 << 30) + 1)
    code, printed = cli("run x.pt -o y.npy --size 3")
    assert (code, f"at most {2 << 30} bytes" in printed) == (1, True), printed


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
def test_the_time_and_memory_for_a_pytorch_file_grow_with_its_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch = pytest.importorskip("torch")
    torch.save(torch.zeros(3 << 20, dtype=torch.uint8), "large.pt")
    one_gib_of_zeros = b"\x80\x02cbuiltins\nbytearray\nJ\0\0\0\x40\x85R."
    with zipfile.ZipFile("large.pt") as large, zipfile.ZipFile("x.pt", "w") as archive:
        for name in large.namelist():
            pickled = name.endswith("data.pkl")
            archive.writestr(name, one_gib_of_zeros if pickled else large.read(name))
    printed = error_in_new_process("run x.pt -o y.npy --size 3")
    assert f"within {5 + 3} s and {512 + 4 * 3} MiB" in printed


@pytest.mark.parametrize(
    ("value", "refused"), [(1e100, False), (1.1e100, True), (1.1e-100, False), (0.9e-100, True)]
)
def test_the_float64_values_that_compare_takes(cli, value, refused):
    np.save("x.npy", np.full((1, 1, 1, 1), value))
    np.save("y.npy", np.ones((1, 1, 1, 1)))
    code, printed = cli("compare x.npy y.npy --size 1 --alpha 1 --beta 0.5 --bias 0")
    assert code == (1 if refused else 0), printed


def test_identify_takes_an_absolute_tolerance(cli):
    x = tensor((1, 8, 5, 6))
    y = oracle.lrn(x, 3, alpha=1).astype(np.float32)
    y[0, 4, 2, 2] += 0.001
    np.save("x.npy", x)
    np.save("y.npy", y)
    line = "identify x.npy y.npy --layout NCHW --size 3 --alpha 1 --beta 0.75 --bias 1"
    assert [cli(f"{line} --atol {atol}")[0] for atol in (0.0005, 0.002)] == [3, 0]


@patches_the_reader
@pytest.mark.parametrize(
    ("type_name", "bound"), [("float", 1e-5), ("float16", 2**-10), ("bfloat16", 2**-7)]
)
@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_rewrite_keeps_a_new_layer_only_within_the_operators_bounds(
    cli, monkeypatch, type_name, bound, factor
):
    monkeypatch.setattr(probes, "layer_error", lambda *_: factor * bound)
    save_layer(declared=f"{type_name}[2, 8, 3, 4]")
    code, printed = cli("rewrite m.onnx -o out.onnx")
    assert (code, "y: rewritten" in printed) == ((0, True) if factor < 1 else (3, False)), printed

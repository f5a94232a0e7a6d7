"""Whole models, rewritten or exported, in the runtimes that they are meant for."""

import functools
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from service.cli import main
from tests.onnx_models import LIGHT, operators, rewritten
from tests.peers import runtimes
from tests.peers.networks import Network

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.timeout(func_only=True),  # installing onnx2tf can take longer than a test may
]

ONNX2TF = "onnx2tf==1.29.24"
RUNTIMES = ["onnxruntime", "openvino", "opencv", "ncnn", "tract", "mnn", "tflite"]
EXPORTERS = ["torchscript", "dynamo"]
WRITERS = ["rewrite", *EXPORTERS]
USUAL = Network()
DYNAMIC_BATCH = Network(shape=("batch", 3, 12, 10))
# Between them, these have every step of the portable form, and every spelling of Pad and Slice.
UNUSUAL = {
    "opset 7": Network(opset=7),
    "opset 9": Network(opset=9),
    "opset 10": Network(opset=10),
    "opset 11": Network(opset=11),
    "dynamic batch": DYNAMIC_BATCH,
    "even size": Network(size=4),
    "long window and other beta": Network(size=11, beta=0.6, bias=2.5),
    "window past the channels": Network(size=61),
    "large beta": Network(alpha=1e-5, beta=2.0),
    "tiny bias": Network(alpha=1.0, beta=0.5, bias=1e-8),
}


class Case(NamedTuple):
    model: Path
    x: np.ndarray
    exact: np.ndarray


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """Writes a network in the portable form, with one of the WRITERS."""

    @functools.cache
    def write(network, writer):
        path = tmp_path_factory.mktemp(writer) / "model.onnx"
        if writer == "rewrite":
            network.save(path)
            assert main(["rewrite", str(path), "-o", str(path)]) == 0
        else:
            network.export(path, dynamo=writer == "dynamo")
        assert not {"LRN", "AveragePool"} & set(operators(path))
        even_window = "AHEAD" if writer == "rewrite" else "BEHIND"
        return Case(path, network.input(), network.exact(even_window))

    return write


@pytest.fixture(scope="module")
def onnx2tf_python(pytestconfig):
    """onnx2tf pins old versions of NumPy and ONNX, so it has an environment in pytest's cache."""
    folder = pytestconfig.cache.mkdir("onnx2tf")
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    subprocess.run([python, "-m", "pip", "install", "--quiet", ONNX2TF], check=True)
    return python


@pytest.fixture
def error_in(request, runtime):
    """Runs a case in the runtime, and gives its largest error relative to the largest output."""
    python = request.getfixturevalue("onnx2tf_python") if runtime == "tflite" else sys.executable

    def measure(case):
        y = runtimes.run(runtime, case.model, case.x, python)
        assert y.shape == case.exact.shape
        error = np.abs(y - case.exact).max() / np.abs(case.exact).max()
        print(f"Relative error in {runtime}: {error:.1e}")  # pytest's -rP shows this
        return error

    return measure


def float32_bound(runtime):
    # MNN's own arithmetic is less exact on some processors, with an LRN node too.
    return 1e-3 if runtime == "mnn" else 1e-5


def test_the_networks_squares_would_overflow_float16():
    assert 700 < USUAL.activations().max() < 2000


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_float32(portable, error_in, runtime, writer):
    assert error_in(portable(USUAL, writer)) < float32_bound(runtime)


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_unusual_models_are_right_after_a_rewrite(portable, error_in, runtime, name):
    assert error_in(portable(UNUSUAL[name], "rewrite")) < float32_bound(runtime)


@pytest.mark.parametrize("writer", EXPORTERS)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_export_with_a_dynamic_batch(portable, error_in, runtime, writer):
    assert error_in(portable(DYNAMIC_BATCH, writer)) < float32_bound(runtime)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("runtime", ["tract_f16", "openvino_f16"])
def test_a_runtime_that_converts_to_float16(portable, error_in, runtime, writer):
    if runtime == "openvino_f16":
        capabilities = runtimes.openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if "FP16" not in capabilities:
            pytest.skip("this processor has no float16 arithmetic, so OpenVINO ignores the hint")
    error = error_in(portable(USUAL, writer))
    assert 1e-5 < error < 0.01  # a smaller error would mean that it computed in float32


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("runtime", ["tract"])
def test_a_file_converted_to_float16(portable, error_in, tmp_path, writer):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, x, exact = portable(USUAL, writer)
    onnx.save(convert_float_to_float16(onnx.load(model)), tmp_path / "half.onnx")
    assert error_in(Case(tmp_path / "half.onnx", x.astype(np.float16), exact)) < 0.01


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "opencv", "tract", "mnn"])
def test_a_model_that_is_float16_already(portable, error_in, writer):
    assert error_in(portable(Network(dtype="f2"), writer)) < 0.01


def rten_convert(path):
    """Return the converter's complaints. It exits with 0 even when it drops an attribute."""
    code = "from rten_convert.converter import main; main()"
    command = [sys.executable, "-c", code, path, "model.rten"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr or Path("model.rten").stat().st_size
    return done.stderr


@pytest.mark.parametrize("writer", WRITERS)
def test_rten_converts_the_portable_form(portable, tmp_path, monkeypatch, writer):
    monkeypatch.chdir(tmp_path)
    assert rten_convert(portable(USUAL, writer).model) == ""


def test_rten_converts_inception_once_it_is_portable_at_a_newer_opset(cli):
    inception = LIGHT / "light_inception_v1.onnx"
    assert 'Unsupported operator "LRN"' in rten_convert(inception)
    assert list(rewritten(cli, source=inception).values()) == [None, None]
    assert "pads" in rten_convert("out.onnx")
    assert list(rewritten(cli, "--opset 13", source=inception).values()) == [None, None]
    assert rten_convert("out.onnx") == ""


@pytest.mark.parametrize(
    ("network", "becomes_a_node"),
    [
        pytest.param(USUAL, True, id="usual"),
        pytest.param(Network(size=11, beta=0.6, bias=2.5), True, id="bias that is not whole"),
        pytest.param(Network(bias=0.5), True, id="bias below one"),
        pytest.param(UNUSUAL["even size"], False, id="even size"),
        pytest.param(UNUSUAL["tiny bias"], False, id="tiny bias"),
        pytest.param(Network(beta=-0.5), False, id="negative beta"),
    ],
)
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_to_lrn_keeps_a_model_right(cli, portable, error_in, network, becomes_a_node):
    case = portable(network, "rewrite")
    code, _ = cli(f"rewrite {case.model} -o out.onnx --to lrn")
    assert error_in(case._replace(model="out.onnx")) < 1e-5
    assert (code, operators("out.onnx").count("LRN")) == ((0, 1) if becomes_a_node else (3, 0))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_to_lrn_makes_pytorchs_own_layer_one_node(cli, capsys, error_in, dynamo):
    network = Network(bias=1.5)
    network.export("m.onnx", dynamo, replace=False)
    capsys.readouterr()
    assert list(rewritten(cli, "--to lrn").values()) == [None]
    assert operators("out.onnx") == ["Conv", "Relu", "LRN", "Mul", "Conv"]
    assert error_in(Case("out.onnx", network.input(), network.exact())) < 1e-5
    steps = runtimes.compiled_by_openvino("out.onnx", "f32").get_runtime_model().get_ops()
    assert [each.get_rt_info()["layerType"].astype(str) for each in steps].count("Lrn") == 1


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_model_that_is_quantized_first(cli, error_in, runtime):
    USUAL.save_quantized("m.onnx")
    assert list(rewritten(cli, "--verify").values()) == [None]
    x = USUAL.input()
    # Rounding can move a value to the next of its 256 steps.
    assert error_in(Case("out.onnx", x, runtimes.run(runtime, "m.onnx", x))) < 0.01

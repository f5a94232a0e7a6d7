"""Rewritten models, in the runtimes that could not take them before."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import oracle
from tests.onnx_models import LIGHT, operators, rewritten
from tests.samples import tensor

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def test_rten_takes_inception_once_it_is_portable(cli):
    def convert(path):
        code = "from rten_convert.converter import main; main()"
        return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)

    model = onnx.load(LIGHT / "light_inception_v1.onnx")
    onnx.save(onnx.version_converter.convert_version(model, 13), "m.onnx")
    assert 'Unsupported operator "LRN"' in convert("m.onnx").stderr
    assert list(rewritten(cli).values()) == [None, None]
    done = convert("out.onnx")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("dynamo", [False, True])
def test_openvino_computes_pytorchs_export_in_one_node(cli, capsys, monkeypatch, dynamo):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # OpenVINO then uses a stub
    import openvino
    import torch

    x, layer = tensor((2, 8, 3, 4)), torch.nn.LocalResponseNorm(5, 0.5, 0.75, 1.5).eval()
    torch.onnx.export(layer, (torch.from_numpy(x),), "m.onnx", dynamo=dynamo)
    capsys.readouterr()
    assert list(rewritten(cli, "--to lrn").values()) == [None]
    assert operators("out.onnx") == ["LRN", "Mul"]
    options = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model("out.onnx", "CPU", options)
    steps = [
        each.get_rt_info()["layerType"].astype(str)
        for each in compiled.get_runtime_model().get_ops()
    ]
    assert steps.count("Lrn") == 1
    oracle.check(np.asarray(compiled(x)[0]), x, 5, alpha=0.5, bias=1.5)

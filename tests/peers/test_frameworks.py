"""The presets, the gradient and the commands against the frameworks themselves."""

import json

import numpy as np
import pytest

from benchmarks import peers
from service import Client, errors, presets
from service.kernels import lrn, lrn_grad
from tests import oracle
from tests.samples import STRONG, tensor
from tests.tools.conformance.test_vectors import cases, written
from tests.tools.identify.test_identify import identify
from tests.tools.models.test_check import DATA, layers

# Their imports warn of their own deprecations.
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

X = tensor((2, 16, 11, 13))


def assert_same(arguments, expected):
    np.testing.assert_allclose(lrn(X, **arguments), expected, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 21])
@pytest.mark.parametrize("arguments", [{}, {"alpha": 2, "beta": 0.6, "k": 3}])
def test_pytorch(size, arguments):
    assert_same(presets.pytorch(size, **arguments), peers.pytorch(size, **arguments)(X))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 18])
@pytest.mark.parametrize("side", ["AHEAD", "BEHIND"])
@pytest.mark.parametrize(
    ("axes", "region"),
    [
        ([1], {}),
        ([2, 3], {"cross_channel": False}),
        ([1, 2, 3], {"cross_channel_region": "VOLUME"}),
    ],
)
def test_the_gradient_matches_autograd(backend, size, side, axes, region):
    import torch

    g, x = tensor(X.shape, seed=1), torch.tensor(X, dtype=torch.float64, requires_grad=True)
    if side == "BEHIND" and axes == [1]:
        y = torch.nn.functional.local_response_norm(x, size, 2.5, 0.75, 1.5)
    else:
        sums, sides = x * x, [(size - 1) // 2, size // 2][:: 1 if side == "AHEAD" else -1]
        for axis in axes:
            sums = (
                torch.nn.functional.pad(sums, [0, 0] * (3 - axis) + sides)
                .unfold(axis, size, 1)
                .sum(-1)
            )
        y = x / (1.5 + 2.5 / size * sums) ** 0.75
    y.backward(torch.from_numpy(g).double())
    options = STRONG | region | {"even_window": side}
    np.testing.assert_allclose(oracle.lrn_grad(X, g, size, **options), x.grad, atol=1e-12)
    np.testing.assert_allclose(lrn_grad(X, g, size, backend=backend, **options), x.grad, atol=5e-6)


def test_cpu_tensors_come_back_as_tensors(server):
    import torch

    x = torch.from_numpy(X).to(memory_format=torch.channels_last)
    with Client(server.url) as client:
        for operate in (lrn, client.lrn):
            result = operate(x, 3, **STRONG)
            assert result.stride() == x.stride()
            oracle.check(result.numpy(), X, 3, **STRONG)
            out = torch.empty(X.shape)
            oracle.check(operate(x, 3, out=out, **STRONG).numpy(), X, 3, **STRONG)
        with pytest.raises(errors.InvalidTensorError, match="float32 or float16"):
            client.lrn(x.bfloat16(), 3)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"depth_radius": 0}, {"depth_radius": 2, "bias": 2, "alpha": 0.1, "beta": 0.75}],
)
def test_tensorflow(arguments):
    import tensorflow

    assert_same(
        presets.tensorflow(**arguments), tensorflow.nn.local_response_normalization(X, **arguments)
    )


@pytest.mark.parametrize("axes", [[1], [2, 3]])
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_openvino(axes, size):
    arguments = {"axes": axes, "size": size, "alpha": 2.5, "beta": 0.6, "bias": 2.0}
    assert_same(presets.openvino(**arguments), peers.openvino(X.shape, **arguments)(X))


def test_where_openvinos_cpu_plugin_differs():
    """It cuts bias to a whole number, and takes axes [1, 2, 3] for [2, 3]. The docs say so."""
    actual = peers.openvino(X.shape, [1, 2, 3], 3, 2.5, 0.6, 1.9)(X)
    assert_same(presets.openvino([2, 3], 2.5, 0.6, 1, 3), actual)


@pytest.mark.parametrize(
    "arguments",
    # OpenCV, unlike Caffe, defaults alpha to 0.0001 and ignores k across channels too.
    [
        {"alpha": 1},
        {"local_size": 3, "alpha": 0.2, "beta": 0.6},
        {"local_size": 3, "alpha": 1, "k": 2, "norm_region": "WITHIN_CHANNEL"},
    ],
)
def test_caffe_as_opencv_imports_it(arguments, tmp_path):
    import cv2

    fields = " ".join(f"{name}: {value}" for name, value in arguments.items())
    (tmp_path / "net.prototxt").write_text(
        f'input: "x" {" ".join(f"input_dim: {size}" for size in X.shape)}\n'
        f'layer {{ name: "y" type: "LRN" bottom: "x" top: "y" lrn_param {{ {fields} }} }}'
    )
    network = cv2.dnn.readNetFromCaffe(str(tmp_path / "net.prototxt"))
    network.setInput(X)
    assert_same(presets.caffe(**arguments), network.forward())


@pytest.mark.parametrize(
    ("make", "flags", "framework", "unlike"),
    [
        (lambda: peers.pytorch(4, alpha=0.5), "--size 4", "PyTorch", "ONNX"),
        (lambda: peers.pytorch(6, alpha=1e-3, k=2), "", "PyTorch", "ONNX"),
        (
            lambda: peers.openvino(X.shape, [1], 4, 0.5, 0.75, 1),
            "--size 4 --alpha 0.5",
            "OpenVINO",
            "PyTorch",
        ),
        (
            lambda: peers.openvino(X.shape, [2, 3], 3, 0.5, 0.6, 1),
            "--alpha 0.5",
            "OpenVINO",
            "DirectML",
        ),
    ],
)
def test_identify_on_real_outputs(cli, make, flags, framework, unlike):
    code, text, _ = identify(cli, X, make()(X), flags)
    best = text.splitlines()[1]
    assert (code, framework in best, unlike in best) == (0, True, False), text


def test_a_caffe_models_sizes_are_those_that_opencv_infers(cli):
    import cv2

    network = cv2.dnn.readNetFromCaffe(str(DATA / "model.prototxt"))
    for name, shape in (("conv1", (8, 3, 5, 5)), ("conv2", (4, 8, 3, 1))):
        network.getLayer(name).blobs = [tensor(shape)]
    _, inputs, _ = network.getLayersShapes([(2, 3, 41, 37)])
    for name, (sizes, *_) in layers(cli, DATA / "model.prototxt").items():
        assert np.ravel(inputs[network.getLayerId(name)]).tolist() == sizes


def on_onnx_runtime(inputs, parameters):
    import onnxruntime
    from onnx import helper

    (x,), (size, *values) = inputs, parameters[:4]
    data_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = ([helper.make_tensor_value_info(name, data_type, x.shape)] for name in "xy")
    attributes = dict(zip(("alpha", "beta", "bias"), map(float, values), strict=True))
    graph = helper.make_graph(
        [helper.make_node("LRN", "x", "y", size=size, **attributes)], "lrn", *ends
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def on_pytorch(inputs, parameters):
    import torch

    x = torch.tensor(inputs[0], requires_grad=True)
    y = torch.nn.functional.local_response_norm(x, *parameters[:4])
    if len(inputs) == 1:
        return y.detach().numpy()
    y.backward(torch.tensor(inputs[1]))
    return x.grad.numpy()


@pytest.mark.parametrize(
    ("implementation", "prefix", "failing"),
    [
        (on_onnx_runtime, "forward-float32", ["nan", "outliers", "overflow", "underflow"]),
        (on_onnx_runtime, "forward-float16", ["nan", "outliers"]),
        (on_pytorch, "forward-float32", ["overflow", "underflow"]),
        (on_pytorch, "gradient-float32", ["overflow", "underflow"]),
    ],
)
def test_the_vectors_give_the_results_in_the_manual(
    cli, tmp_path, capsys, implementation, prefix, failing
):
    for path, inputs, parameters in cases(written(tmp_path), f"{prefix}-channels"):
        if parameters.local_size % 2 and min(parameters.alpha, parameters.beta) > 0:
            np.save(path / "output.npy", implementation(inputs, parameters))
    capsys.readouterr()
    results = json.loads(cli("compare . --json")[1])["cases"]
    judged = {name: each["mismatches"] for name, each in results.items() if "error" not in each}
    assert len(judged) == 34
    assert [name.rpartition("-")[2] for name, wrong in judged.items() if wrong] == failing

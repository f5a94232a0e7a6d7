"""Both of PyTorch's ONNX exporters write plain operators, which ONNX Runtime computes rightly."""

import io
from collections import Counter
from functools import partial

import numpy as np
import pytest

from service import kernels, presets
from tests import oracle, samples
from tests.torch_layer.helpers import STRONG, Calling, ours, quiet_pytorch, tensor, torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = quiet_pytorch

SHAPE = (2, 7, 5, 6)
LAYERS = [
    ours.LocalResponseNorm(5, **STRONG),
    ours.LocalResponseNorm(4, 1, 0.5, 1),
    ours.LocalResponseNorm(3, beta=-0.25),
    ours.LocalResponseNorm(1, **STRONG),
    lambda x: ours.local_response_norm(x.flatten(2), 3, **STRONG).reshape_as(x),
    lambda x: ours.local_response_norm(x[:, :, None], 3, 1, 1, 2)[:, :, 0],
    partial(ours.lrn, **presets.tensorflow(2)),
    partial(kernels.lrn, local_size=3, **samples.STRONG),
    *(partial(ours.lrn, local_size=4, **samples.STRONG, **it) for it in samples.REGIONS.values()),
]


def side_by_side(functions):
    return Calling(lambda x: torch.stack([each(x) for each in functions])).eval()


def exported(model, x, dynamo=False, **options):
    """With any batch size."""
    if dynamo:
        pytest.importorskip("onnxscript")
        options = {"dynamic_shapes": ({0: "batch"},), "verbose": False}
        return torch.onnx.export(model, (x,), input_names=["x"], **options).model_proto
    file, options = io.BytesIO(), options | {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def operators_of(proto):
    return [node.op_type for node in proto.graph.node]


def assert_computes(proto, function, x):
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    assert not {"LRN", "AveragePool", "Conv"} & set(operators_of(proto))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (result,) = session.run(None, {"x": x.numpy()})
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if x.dtype == torch.float32 else {}
    torch.testing.assert_close(torch.from_numpy(result), function(x), equal_nan=True, **tolerance)


def with_outliers(batch=3):
    """ONNX Runtime's LRN node is wrong in all the channels after one of these."""
    x = tensor((batch, *SHAPE[1:]), seed=2)
    x[0, 0, 0, 0], x[1, 1, 2, 3] = 1e5, torch.nan
    return x


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_call_becomes_plain_operators(dynamo):
    model = side_by_side([*LAYERS, lambda x: kernels.lrn_grad(x, x.tanh(), 4, **samples.STRONG)])
    assert_computes(exported(model, tensor(SHAPE), dynamo), model, with_outliers())


@pytest.mark.parametrize("opset", [7, 9, 10, 18])
def test_a_model_that_was_traced_earlier(opset):
    model, file = side_by_side(LAYERS), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, tensor(SHAPE)), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_computes(exported(traced, tensor(SHAPE), opset_version=opset), model, with_outliers())


@pytest.mark.slow
def test_a_program_that_was_exported_earlier():
    pytest.importorskip("onnxscript")
    model = side_by_side([LAYERS[0], lambda x: kernels.lrn_grad(x, x.tanh(), 2, alpha=1)])
    program = torch.export.export(model, (tensor(SHAPE),))
    proto = torch.onnx.export(program, input_names=["x"], verbose=False).model_proto
    assert_computes(proto, model, with_outliers(SHAPE[0]))


def steps(proto):
    """Each operator that touches the data, with its mode and how far its inputs are from x."""
    depths, found = {"x": 0}, Counter()
    for node in proto.graph.node:
        if inputs := [depths[name] for name in node.input if name in depths]:
            depths[node.output[0]] = max(inputs) + 1
            modes = [each.s for each in node.attribute if each.name == "mode"]
            found[node.op_type, *modes, *inputs] += 1
    return found


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("size", "alpha", "beta", "bias", "scale"),
    [
        (5, 1e-4, 0.75, 1, 3000),
        (5, 1, 0.5, 1e-8, 1),  # an optimiser takes this bias for zero
        (5, 100, 0.5, 1, 5e18),  # alpha times the squares would overflow
        (11, 0.25, 2, 1.5, 1e9),  # so would the power
    ],
)
def test_the_exporters_write_what_rewrite_writes(cli, dynamo, size, alpha, beta, bias, scale):
    from tests.onnx_models import in_float16, in_onnxruntime, rewritten
    from tests.tools.models.test_rewrite import save_layer

    save_layer(size, alpha, beta, bias, declared="float[n, 7, 5, 6]")
    rewritten(cli)
    layer = ours.LocalResponseNorm(size, alpha, beta, bias).eval()
    onnx.save(exported(layer, tensor(SHAPE), dynamo), "exported.onnx")
    assert steps(onnx.load("exported.onnx")) == steps(onnx.load("out.onnx"))
    assert set(rewritten(cli, "", "exported.onnx", "again.onnx").values()) == {
        "it is portable already"
    }

    x = np.random.default_rng(0).uniform(-scale, scale, SHAPE).clip(0).astype(np.float32)
    x[0, :, 0] = 0
    options = {"alpha": alpha, "beta": beta, "bias": bias}
    for path in ("exported.onnx", "out.onnx"):
        oracle.check(in_onnxruntime(path, x=x), x, size, **options)
        if alpha == 1e-4:
            np.testing.assert_allclose(in_float16(path, x), oracle.lrn(x, size), rtol=0.01)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_long_window_suits_any_number_of_channels(dynamo):
    layer, file = ours.LocalResponseNorm(41, alpha=10).eval(), io.BytesIO()
    if dynamo:
        program = torch.onnx.export(
            layer, (tensor(SHAPE),), input_names=["x"], dynamic_shapes=({1: "c"},), verbose=False
        )
        proto = program.model_proto
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": [1]}, "dynamo": False}
        torch.onnx.export(layer, (tensor(SHAPE),), file, **options)
        proto = onnx.load_from_string(file.getvalue())
    assert_computes(proto, layer, tensor((2, 50, 5, 6)))


@pytest.mark.parametrize("traced", [False, True])
def test_float16_is_computed_in_float32(traced):
    from onnx.reference import ReferenceEvaluator  # ONNX Runtime would widen it anyway

    layer, x = ours.LocalResponseNorm(5), torch.full(SHAPE, 300, dtype=torch.float16)
    proto = exported(torch.jit.trace(layer, x) if traced else layer, x)
    (result,) = ReferenceEvaluator(proto).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), layer(x))


def test_a_long_window_takes_few_nodes_and_the_usual_beta_no_power():
    layer = ours.LocalResponseNorm(1023, alpha=100)
    proto = exported(layer, tensor(SHAPE))
    assert operators_of(proto).count("Slice") < 30
    assert "Pow" not in operators_of(proto)
    assert_computes(proto, layer, tensor(SHAPE))

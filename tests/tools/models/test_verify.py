"""`lrn rewrite --verify` says whether the whole model still gives its old outputs."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from service.tools.models import forms, probes
from tests.onnx_models import patches_the_reader, save
from tests.samples import tensor

pytest.importorskip("onnxruntime")

X = tensor((2, 3, 6, 5))
NETWORK = """
    main (float[n, 3, 6, 5] x) => (float[n, 4, 6, 5] y) {
        c = Conv (x, first)  r = Relu (c)
        norm = LRN <size = 5, alpha = 0.0001> (r)
        y = Conv (norm, last)
    }"""
TWO_INPUTS = {"5] x)": "5] x, int64[1] k)", "r = Relu (c)": "f = Cast <to = 1> (k)  r = Mul (c, f)"}


def save_network(changes=(), dtype=np.float32, **options):
    text = NETWORK
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    model = save(text)
    for name, shape in (("first", (16, 3, 1, 1)), ("last", (4, 16, 1, 1))):
        weights = np.random.default_rng(0).normal(0, 0.5, shape).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    onnx.save(model, "m.onnx", **options)


def verified(cli, flags="", line="m.onnx -o out.onnx"):
    code, printed = cli(f"rewrite {line} --json --verify {flags}")
    assert code in (0, 3, 4), printed
    return code, json.loads(printed)["verification"]


@pytest.fixture
def _wrong_window(monkeypatch):
    """A fault that the trial of the single layer has missed."""

    def wrong(parameters, context):
        return forms.portable(parameters._replace(local_size=3), context)

    monkeypatch.setitem(forms.FORMS, "portable", wrong)
    monkeypatch.setattr(probes, "layer_error", lambda *_: 0.0)


def test_each_outputs_difference_and_both_times_are_given(cli):
    save_network({"5] y)": "5] y, float[n, 16, 6, 5] c)"})
    code, result = verified(cli)
    assert (code, result["reason"], list(result["outputs"])) == (0, None, ["y", "c"])
    assert 0 < result["outputs"]["y"]["difference"] < 1e-5
    assert result["outputs"]["c"] == {"difference": 0, "bound": 1e-4}
    assert min(result["seconds"]["old"], result["seconds"]["new"]) > 0


@patches_the_reader
@pytest.mark.usefixtures("_wrong_window")
@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_differs_is_not_written(cli, external):
    save_network(save_as_external_data=external, size_threshold=0)
    Path("out.onnx").write_text("precious")
    before = sorted(Path().iterdir())
    code, printed = cli("rewrite m.onnx -o out.onnx --verify")
    assert (code, "Nothing was written" in printed) == (3, True), printed
    assert (sorted(Path().iterdir()), Path("out.onnx").read_text()) == (before, "precious")
    assert verified(cli, "--rtol 0.9")[0] == 0


def test_rtol_can_also_be_stricter(cli):
    save_network()
    assert (verified(cli, "--rtol 1e-12")[0], Path("out.onnx").exists()) == (3, False)


@patches_the_reader
def test_a_new_model_that_cannot_be_run_is_not_written(cli, monkeypatch):
    save_network()
    node = onnx.helper.make_node("Unheard", [forms.INPUT], ["result"])
    monkeypatch.setitem(forms.FORMS, "portable", lambda *_: [node])
    monkeypatch.setattr(probes, "layer_error", lambda *_: 0.0)
    code, result = verified(cli)
    assert (code, "the new model" in result["reason"], Path("out.onnx").exists()) == (
        3,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"size = 5": "size = 4"}, "size_ % 2 == 1"),
        ({"y = Conv (norm, last)": "z = Conv (norm, last)  y = Sub (z, z)"}, "only zeros"),
    ],
)
def test_a_model_that_shows_nothing_is_written_with_exit_code_4(cli, changes, words):
    save_network(changes)
    code, result = verified(cli)
    assert (code, words in result["reason"], Path("out.onnx").exists()) == (4, True, True), result


@pytest.mark.parametrize("output", ["out.onnx", "m.onnx", "other/out.onnx"])
def test_external_weights(cli, output):
    save_network(save_as_external_data=True, size_threshold=0)
    Path("other").mkdir()
    assert verified(cli, line=f"m.onnx -o {output}")[0] == 0


def test_a_float16_model(cli):
    save_network({"float[": "float16["}, np.float16)
    code, result = verified(cli)
    assert (code, result["outputs"]["y"]["bound"] < 0.02) == (0, True), result


QUANTIZED = {
    "n, 3, 6, 5": "n, 3, h, w",
    "n, 4, 6, 5": "n, 4, h, w",
    "y = Conv (norm, last)": """step = Constant <value = float {0.7}> ()
        q = QuantizeLinear (norm, step)  d = DequantizeLinear (q, step)  y = Conv (d, last)""",
}


def test_in_a_quantized_model_rounding_explains_a_step(cli):
    save_network(QUANTIZED)
    code, result = verified(cli)
    assert code == 0
    assert 1e-4 < result["outputs"]["y"]["difference"] < result["outputs"]["y"]["bound"] < 0.05


@patches_the_reader
@pytest.mark.usefixtures("_wrong_window")
@pytest.mark.parametrize(
    ("changes", "dtype"), [(QUANTIZED, np.float32), ({"float[": "float16["}, np.float16)]
)
def test_rounding_does_not_explain_a_wrong_window(cli, changes, dtype):
    save_network(changes, dtype)
    assert verified(cli)[0] == 3


@patches_the_reader
@pytest.mark.usefixtures("_wrong_window")
def test_the_users_inputs_are_the_ones_that_run(cli):
    save_network(TWO_INPUTS)
    for k, code in ((1, 0), (100, 3)):  # the window matters only for large values
        np.savez("inputs.npz", k=np.array([k], np.int32), x=X.astype(np.float64) / 100)
        assert verified(cli, "inputs.npz")[0] == code


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "two.npz:x"])
def test_a_single_input_needs_no_name(cli, name):
    save_network()
    np.save("x.npy", X)
    np.savez("x.npz", images=X)
    np.savez("two.npz", x=X, labels=np.ones(2))
    assert verified(cli, name)[0] == 0


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": X}, "'k'"),
        ({"x": X[:, :2], "k": [1]}, "has the shape (n, 3, 6, 5), found (2, 2, 6, 5)"),
        ({"x": X[0], "k": [1]}, "found (3, 6, 5)"),
        ({"x": X, "k": [1.5]}, "int64, which cannot hold"),
        ({"x": 1e300 * X.astype("f8"), "k": [1]}, "float32, which cannot hold"),
        ({"x": X, "k": ["a"]}, "k"),
        (None, "inputs.npz"),
    ],
    ids=["missing", "size", "rank", "fraction", "overflow", "text", "no file"],
)
def test_bad_inputs_get_a_clear_error_and_no_output(cli, arrays, words):
    save_network(TWO_INPUTS)
    if arrays:
        np.savez("inputs.npz", **arrays)
    code, printed = cli("rewrite m.onnx -o out.onnx --verify inputs.npz")
    assert (code, words in printed, Path("out.onnx").exists()) == (1, True, False), printed


def test_inputs_cannot_be_seeded_without_their_rank(cli):
    save_network({"float[n, 3, 6, 5]": "float[]"})
    code, printed = cli("rewrite m.onnx -o out.onnx --verify")
    assert (code, "give INPUTS" in printed) == (1, True), printed


def test_rtol_without_verify_is_wrong_usage(cli):
    assert cli("rewrite m.onnx -o out.onnx --rtol 0.1")[0] == 2

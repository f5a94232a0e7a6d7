"""What `lrn rewrite` writes, and what it keeps."""

import itertools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from onnx import helper, numpy_helper

from service.tools.models import forms
from tests import oracle
from tests.onnx_models import (
    LIGHT,
    function,
    in_float16,
    in_onnxruntime,
    in_reference,
    operators,
    patches_the_reader,
    rewritten,
    save,
    session,
)
from tests.samples import tensor
from tests.servers import ROOT
from tests.test_readme import MEASURED

TYPES = {"float": np.float32, "float16": np.float16, "bfloat16": bfloat16, "double": np.float64}
X = tensor((2, 8, 3, 4))


def save_layer(size=5, alpha=0.5, beta=0.75, bias=2.0, declared="float[2, 8, 3, 4]", opset=17):
    given = f"size = {size}, alpha = {alpha:.9e}, beta = {beta:.9e}, bias = {bias:.9e}"
    return save(f"main ({declared} x) => ({declared} y) {{ y = LRN <{given}> (x) }}", opset)


@pytest.mark.parametrize("run", [in_reference, in_onnxruntime])
@settings(max_examples=25)
@given(data=st.data())
def test_the_portable_form_is_within_the_operators_bounds(cli, run, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    type_name = pick(*TYPES) if run is in_reference else pick("float", "float16")
    opset = data.draw(st.integers(13 if type_name == "bfloat16" else 7, 23))
    shape = [2, data.draw(st.integers(1, 20)), *[3, 1, 2][: pick(1, 2, 3)]]
    sizes = ", ".join(pick(str(size), f"d{axis}", "?") for axis, size in enumerate(shape))
    size = pick(*range(1, 14), 32, 101)
    options = {"alpha": pick(1e-4, 1, 11), "beta": pick(0.75, 0.5, 1, 0.6, 2, 0, -0.5)}
    options["bias"] = pick(1, 1.5, 0, 1e-6)
    save_layer(size, **options, declared=f"{type_name}[{pick(sizes, sizes, '')}]", opset=opset)
    assert rewritten(cli) == {"y": None}
    assert "LRN" not in operators("out.onnx")

    # Each pixel has its own magnitude, up to the largest whose square fits.
    rng, reach = np.random.default_rng(size), 15 if type_name == "float16" else 62
    magnitudes = 2.0 ** rng.choice([-reach, -3, 0, 5, reach], [2, 1, *shape[2:]])
    x = (rng.uniform(1, 1.99, shape) * rng.choice([-1, 1], shape) * magnitudes).astype(
        TYPES[type_name]
    )
    with np.errstate(all="ignore"):
        y = run("out.onnx", x=x)
    assert y.dtype == x.dtype
    oracle.check_in_range(y, x, size, **options)


@pytest.mark.parametrize(
    "layer",
    [
        {"size": 5, "alpha": 1e-4, "bias": 1},  # GoogLeNet
        {"size": 5, "alpha": 5e-4, "bias": 2},  # AlexNet, as its paper has it
        {"size": 9, "alpha": 1e-3, "bias": 1},  # TensorFlow's CIFAR-10 tutorial
        {"size": 3, "alpha": 5e-5, "bias": 1, "beta": 0.6},
        {"size": 11, "alpha": 5e-3, "bias": 1, "beta": 0.5},
    ],
)
def test_the_portable_form_stays_right_in_float16(cli, layer):
    save_layer(**layer)
    rewritten(cli)
    # Each pixel has its own magnitude, from 0.01 to 10,000.
    magnitudes = np.geomspace(0.01, 10_000, 48).reshape(2, 1, 4, 6)
    x = (np.random.default_rng(0).uniform(0.9, 1, (2, 8, 4, 6)) * magnitudes).astype(np.float16)
    options = dict(layer)
    expected = oracle.lrn(x, options.pop("size"), **options)
    np.testing.assert_allclose(in_float16("out.onnx", x), expected, rtol=0.01)


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 23])
@pytest.mark.parametrize("declared", ["float[2, 8, 3, 4]", "float16[n, c, h, w]"])
def test_both_forms_are_valid_and_lead_back(cli, opset, declared):
    save_layer(7, declared=declared, opset=opset)
    listed = cli("check m.onnx")
    assert rewritten(cli) == rewritten(cli, "--to lrn", "out.onnx", "back.onnx") == {"y": None}
    for path in ("out.onnx", "back.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert cli(f"check {path}") == listed
    assert operators("back.onnx") == ["LRN"]


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 1e-4, "beta": 2, "bias": 0, "declared": "float16[2, 8, 3, 4]"},
        {"alpha": -0.01, "beta": 0.75, "bias": 2},
        {"alpha": 1, "beta": 3, "bias": -100},
        {"alpha": 0, "beta": 0.6, "bias": 2},
    ],
)
def test_unusual_parameters_are_confirmed(cli, options):
    save_layer(**options)
    assert rewritten(cli) == {"y": None}
    assert cli("check out.onnx") == cli("check m.onnx")


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e15])
def test_an_outlier_stays_in_its_own_windows(cli, outlier):
    save_layer(3)
    rewritten(cli)
    x = X.copy()
    x[0, 3, 1, 1] = outlier
    with np.errstate(invalid="ignore"):
        oracle.check(in_reference("out.onnx", x=x), x, 3, alpha=0.5, bias=2)


@pytest.mark.parametrize(
    ("size", "channels", "most"), [(2**32 - 1, 8, 30), (4096, "c", 50), (4095, "c", 70)]
)
def test_a_large_size_takes_few_nodes(cli, size, channels, most):
    save_layer(size, alpha=size / 4, declared=f"float[2, {channels}, 3, 4]")
    assert rewritten(cli) == {"y": None}
    assert len(operators("out.onnx")) <= most
    oracle.check(in_reference("out.onnx", x=X), X, size, alpha=size / 4, bias=2)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float", "LRN Mul"), ("float16", "Cast LRN Mul Cast")]
)
def test_a_bias_that_is_not_whole_becomes_a_factor(cli, dtype, expected):
    save_layer(bias=1.5, declared=f"{dtype}[2, 8, 3, 4]")
    assert rewritten(cli, "--to lrn") == {"y": None}
    assert operators("out.onnx") == expected.split()
    assert '"Bias": 1.0' in cli("check out.onnx")[1]
    x = X.astype(TYPES[dtype])
    oracle.check(in_reference("out.onnx", x=x), x, 5, alpha=0.5, bias=1.5)


@pytest.mark.parametrize(
    ("layer", "flags", "code", "words"),
    [
        ({"opset": 6}, "", 3, "opset is below 7; add --opset"),
        ({"size": 0}, "", 3, "size: expected"),
        ({"size": 4097, "declared": "float[2, c, 3, 4]"}, "", 3, "fixed number of channels"),
        ({"declared": "float[8]"}, "", 3, "no channels"),
        ({"declared": "int32[2, 8, 3, 4]"}, "", 3, "float type"),
        ({"bias": -1, "alpha": -1}, "", 3, "seeded data"),
        ({"bias": -0.5}, "--to lrn", 0, "bias below"),
        ({}, "--to lrn", 0, "LRN node already"),
    ],
)
def test_a_layer_that_is_left_gets_its_reason(cli, layer, flags, code, words):
    model = save_layer(**layer)
    found, printed = cli(f"rewrite m.onnx -o out.onnx {flags}")
    assert (found, printed.startswith("y: left as it is")) == (code, True), printed
    assert words in printed
    assert onnx.load("out.onnx") == model


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"size": 4}, "even size"),
        ({"declared": "float[2, 8, 12]"}, "four axes"),
        ({"declared": "float[2, 8, 3, 2, 2]"}, "four axes"),
        ({"declared": "double[2, 8, 3, 4]"}, "only in float32 and float16"),
        ({"declared": "bfloat16[2, 8, 3, 4]"}, "only in float32 and float16"),
        ({"beta": -0.5}, "positive alpha and beta"),
        ({"alpha": -0.01}, "positive alpha and beta"),
        ({"alpha": 1, "bias": 1e-8}, "bias below alpha / size"),
        ({"alpha": 1, "bias": 0.199}, "bias below alpha / size"),
    ],
)
def test_no_node_is_written_that_a_runtime_would_get_wrong(cli, layer, words):
    save_layer(**layer)
    rewritten(cli)
    code, printed = cli("rewrite out.onnx -o back.onnx --to lrn")
    assert (code, words in printed) == (3, True), printed
    assert onnx.load("back.onnx") == onnx.load("out.onnx")


def test_a_model_that_release_2_0_rewrote_is_brought_up_to_date(cli):
    stored = ROOT / "tests/data/onnx/rewritten.onnx"
    assert rewritten(cli, source=stored) == dict.fromkeys("abcdefg")
    assert cli("check out.onnx") == cli(f"check {stored}")
    inputs = {"x": X, "h": X.astype(np.float16), "u": X[:, :, 0]}
    for old, new in zip(
        *(session(it).run(None, inputs) for it in (stored, "out.onnx")), strict=True
    ):
        np.testing.assert_allclose(new, old, rtol=2**-10 if old.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize(("old", "new", "ir_version"), [(6, 13, 3), (9, 13, 4), (17, 11, 8)])
def test_the_opset_is_converted_first(cli, old, new, ir_version):
    text = "main (float[2, 8, 3, 4] x) => (float[2, 8, 3, 4] y) { y = LRN <size = 3> (x) }"
    save(text, old, ir_version=ir_version)
    assert rewritten(cli, f"--opset {new}") == {"y": None}
    assert onnx.load("out.onnx").opset_import[0].version == new
    oracle.check(in_onnxruntime("out.onnx", x=100 * X), 100 * X, 3)


def test_a_conversion_that_fails_gives_its_reason_and_no_file(cli):
    save("main (float[2, 8, 3, 4] x) => (y) { g = Gelu (x)  y = LRN <size = 3> (g) }", 20)
    code, printed = cli("rewrite m.onnx -o out.onnx --opset 13")
    assert (code, "opset 13" in printed, "Gelu" in printed) == (1, True, True), printed
    assert not Path("out.onnx").exists()


@patches_the_reader
def test_a_wrong_form_is_not_written(cli, monkeypatch):
    def wrong(parameters, place):
        return forms.portable(parameters._replace(even_window="BEHIND"), place)

    monkeypatch.setitem(forms.FORMS, "portable", wrong)
    save_layer(4, alpha=1.25e-4)
    assert "would be off by" in rewritten(cli)["y"]


def test_a_model_without_lrn_is_still_written(cli):
    model = save("main (float[2] x) => (float[2] y) { y = Relu (x) }")
    assert cli("rewrite m.onnx -o out.onnx") == (0, "No LRN was found in m.onnx.\n")
    assert onnx.load("out.onnx") == model
    assert rewritten(cli) == {}


def test_all_else_is_kept_and_no_name_collides(cli):
    model = save("""
        main (float[n, 8, 3, 4] x) => (float[n, 8, 3, 4] z) <float[1] spare = {1}> {
            z = Add (y, "y/Mul_0")
            [norm] y = LRN <size = 3, alpha = 0.5> ("y/Mul_0")
            ["y/Mul_0_2"] "y/Mul_0" = Relu (x)
        }""")
    helper.set_model_props(model, {"author": "\u00e9"})
    model.doc_string = model.graph.doc_string = model.graph.node[1].doc_string = "kept"
    values = numpy_helper.from_array(np.ones(1, "f"), "y/Mul_0_3")
    indices = numpy_helper.from_array(np.zeros(1, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    onnx.save(model, "m.onnx")
    assert rewritten(cli) == {"norm": None}
    onnx.checker.check_model("out.onnx")  # it needs sorted nodes, and each name only once
    result = onnx.load("out.onnx")
    first, *_, layer, last = result.graph.node
    assert (last, first) == (model.graph.node[0], model.graph.node[2])
    assert (layer.name, layer.doc_string) == ("norm", "kept")
    assert len({node.name for node in result.graph.node}) == len(result.graph.node)
    del result.graph.node[:], model.graph.node[:]
    assert result == model


NESTED = (
    """
    main (float[2, 8, 3, 4] x, bool c, int64 n) => (float[2, 8, 3, 4] z) {
        a = local.outer <n = 3> (x)
        b = local.outer <n = 3> (a)
        y = If (c) <
            then_branch = yes () => (float[2, 8, 3, 4] p) { p = local.outer <n = 7> (b) },
            else_branch = no () => (float[2, 8, 3, 4] q) { q = LRN <size = 5, alpha = 0.5> (b) }>
        z = Loop (n, , y) <body = turn (int64 i, bool go, v) => (bool on, w) {
            on = Identity (go)
            w = LRN <size = 3, alpha = 0.5> (v)
        }>
    }"""
    + function(
        "outer <n> (i) => (o) { t = local.inner <n: int = @n> (i)  o = local.other (t) }", 13
    )
    + function(
        """inner <n, a: float = 0.25> (i) => (o) {
        [norm] o = LRN <size: int = @n, alpha: float = @a> (i) }""",
        13,
    )
    + function("other (i) => (o) { o = Neg (i) }", 13)
)


@pytest.mark.parametrize(
    ("flags", "layers", "functions"),
    [
        ("", "norm norm#2 norm#3 q w", "outer outer_2 inner inner_2 other"),
        ("--layer norm#3", "norm#3", "outer outer_2 inner inner_2 other"),
        ("--layer q", "q", "outer inner other"),
    ],
)
def test_subgraphs_and_functions(cli, flags, layers, functions):
    model = save(NESTED, 22)
    assert rewritten(cli, flags) == dict.fromkeys(layers.split())
    result = onnx.load("out.onnx")
    onnx.checker.check_model(result)
    assert [each.name for each in result.functions] == functions.split()
    assert result.functions[-1] == model.functions[-1]
    assert cli("check out.onnx") == cli("check m.onnx")
    assert flags or b"LRN" not in result.SerializeToString()
    for c in (True, False):
        inputs = {"x": X, "c": np.array(c), "n": np.array(2)}
        results = (in_onnxruntime(path, **inputs) for path in ("m.onnx", "out.onnx"))
        np.testing.assert_allclose(*results, rtol=1e-4)


def test_a_functions_copy_comes_before_its_caller(cli):
    """`onnx.reference` loads a function only after those that it calls."""
    save(
        "main (float[2, 8, 3, 4] x) => (y) { y = local.outer (x) }"
        + function("inner <n> (i) => (o) { o = LRN <size: int = @n, alpha = 0.5> (i) }")
        + function("outer (i) => (o) { t = local.inner <n = 3> (i)  o = local.inner <n = 5> (t) }")
    )
    assert set(rewritten(cli).values()) == {None}
    expected = oracle.lrn(oracle.lrn(X, 3, alpha=0.5), 5, alpha=0.5)
    np.testing.assert_allclose(in_reference("out.onnx", x=X), expected, rtol=1e-5)


def test_functions_outlast_a_change_of_opset(cli):
    save(NESTED, 13)
    assert set(rewritten(cli, "--opset 17 --verify").values()) == {None}


def save_with_weights(path="m.onnx", seed=0, **options):
    model = save("""main (float[2, 8, 3, 4] x) => (float[2, 16, 3, 4] y) {
        c = Conv (x, w, b)  y = LRN <size = 3> (c) }""")
    for name, shape in (("w", (16, 8, 1, 1)), ("b", (16,))):
        model.graph.initializer.append(numpy_helper.from_array(tensor(shape, seed=seed), name))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, **options)
    return in_reference(path, x=X)


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("flags", ["", "--opset 18"])
def test_external_weights_go_with_the_output(cli, one_file, flags):
    for seed in (0, 1):  # the second output replaces the first, and its weights
        Path("in").mkdir()
        expected = save_with_weights("in/m.onnx", seed, all_tensors_to_one_file=one_file)
        assert rewritten(cli, flags, "in/m.onnx") == {"y": None}
        shutil.rmtree("in")
        np.testing.assert_allclose(in_reference("out.onnx", x=X), expected, rtol=1e-5)
    assert sorted(each.name for each in Path().iterdir()) == ["m.onnx", "out.onnx", "out.onnx.data"]


def contents():
    return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("location", "change", "line", "words"),
    [
        ("out.onnx.data", None, "m.onnx -o out.onnx", "may be another model's"),
        ("w.onnx", None, "m.onnx -o w.onnx", "which this command reads"),
        ("w", lambda: Path("out.onnx.data").write_text("mine"), "m.onnx -o out.onnx", "another"),
        ("w", Path("w").unlink, "m.onnx -o out.onnx", "'w' are missing"),
        ("w", lambda: Path("w").write_text("short"), "m.onnx -o out.onnx", "cut short"),
        ("w", None, "m.onnx -o w", "name it .onnx"),
        ("w", None, "m.onnx -o out.onnx --layer x", "'x' is not one of 'y'"),
        ("w", None, "w -o m.onnx", "reads only ONNX models"),
    ],
    ids=range(8),
)
def test_a_refusal_changes_no_file(cli, location, change, line, words):
    save_with_weights(location=location)
    if change:
        change()
    before = contents()
    code, printed = cli(f"rewrite {line}")
    assert (code in (1, 2), words in printed, contents()) == (True, True, before), printed


def test_weights_outside_the_models_folder_are_not_copied(cli):
    save_with_weights(location="secret")
    Path("in").mkdir()
    Path("in/m.onnx").write_bytes(Path("m.onnx").read_bytes().replace(b"secret", b"../ret"))
    Path("secret").rename("ret")
    code, printed = cli("rewrite in/m.onnx -o out.onnx")
    assert (code, "outside its folder" in printed) == (1, True), printed


def test_a_failure_while_writing_keeps_the_old_output_and_its_weights(cli, monkeypatch):
    save_with_weights(location="w0")
    rewritten(cli)
    save_with_weights(seed=1, location="w1")
    before = contents()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("service.tools.models.weights.Weights.copy_to", interrupt)
    assert (cli("rewrite m.onnx -o out.onnx")[0], contents()) == (130, before)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes")
@pytest.mark.parametrize("private", ["m.onnx", "w"])
def test_the_output_is_no_more_readable_than_the_model(cli, private):
    save_with_weights(location="w")
    Path(private).chmod(0o600)
    assert cli("rewrite m.onnx -o out.onnx")[0] == 0
    assert [Path(it).stat().st_mode & 0o777 for it in ("out.onnx", "out.onnx.data")] == [0o600] * 2


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("renames", range(4))
def test_a_kill_never_leaves_an_old_graph_beside_new_weights(cli, monkeypatch, renames):
    old = save_with_weights(location="w0")
    rewritten(cli)
    save_with_weights(seed=1, location="w1")
    replace, counter = Path.replace, itertools.count()

    def replace_or_die(*paths):
        if next(counter) == renames:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    monkeypatch.setattr(Path, "replace", replace_or_die)
    if (child := os.fork()) == 0:
        os._exit(cli("rewrite m.onnx -o out.onnx")[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    if renames == 0:
        np.testing.assert_allclose(in_reference("out.onnx", x=X), old, rtol=1e-5)
    else:  # the old files are whole, in a hidden folder
        assert not Path("out.onnx").exists()
        assert len(list(Path().glob(".lrn-*/out.old"))) == 1


@pytest.mark.parametrize("command", ["check", "rewrite -o out.onnx"])
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("m.tflite", b"\x1c\0\0\0TFL3\x14\0\x20\0"),
        ("m.h5", b"\x89HDF\r\n\x1a\n\0\0\0\0"),
        ("m.keras", b"PK\x03\x04\x14\0\0\0"),
        ("m.ort", b"\x14\0\0\0ORTM\0\0\0\0"),
        ("m.pb", b"\n\x10\n\x01x\x12\x0bPlaceholder"),
        ("m.caffemodel", b"\n\x07AlexNet"),
    ],
)
def test_another_format_gets_the_way_to_convert_it(cli, command, name, start):
    Path(name).write_bytes(start)
    code, printed = cli(f"{command} {name}")
    assert (code, "ONNX models" in printed, "docs/rewrite.md" in printed) == (1, True, True), (
        printed
    )


def test_a_layers_name_stays_text(cli):
    save('main (float[1, 3, 1, 1] x) => (y) { ["a\x1b[2Kb"] y = LRN <size = 3> (x) }')
    assert cli("rewrite m.onnx -o out.onnx")[1].startswith("a\\x1b[2Kb: rewritten")


def test_the_manuals_command(cli):
    page = (ROOT / "docs/rewrite.md").read_text("utf-8")
    command, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    shutil.copy(LIGHT / "light_inception_v1.onnx", "inception.onnx")
    code, printed = cli(command.removeprefix("lrn "))
    assert (code, MEASURED.sub("", printed)) == (0, MEASURED.sub("", shown))
    assert cli("rewrite portable.onnx -o nodes.onnx --to lrn --layer n8")[0] == 0
    assert [operators(f"{name}.onnx").count("LRN") for name in ("portable", "nodes")] == [0, 1]
    entry = json.loads(cli("rewrite nodes.onnx -o nodes.onnx --json")[1])["layers"]["n8"]
    assert entry == {"rewritten": True, "error": pytest.approx(2e-7, abs=1e-7), "reason": None}

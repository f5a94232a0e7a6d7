"""Which chains of plain operators count as an LRN, for `check`, `run` and `rewrite` alike."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import oracle
from tests.onnx_models import in_onnxruntime, in_reference, operators, rewritten, save, session
from tests.samples import tensor
from tests.servers import ROOT

MODELS = ROOT.parent / "shared" / "models"
X = tensor((2, 8, 3, 4))
CHAIN = """
    main (float[2, 8, 3, 4] x) => (y)
    <int64[5] shape = {2, 1, 8, 3, -1}, int64[10] pads = {0, 0, 2, 0, 0, 0, 0, 2, 0, 0},
     int64[1] one = {1}, float alpha = {0.5}, float k = {2}, float beta = {0.75}> {
        squares = Mul (x, x)
        view = Reshape (squares, shape)
        padded = Pad (view, pads)
        pool = AveragePool <kernel_shape = [5, 1, 1]> (padded)
        mean = Squeeze (pool, one)
        scaled = Mul (mean, alpha)
        d = Add (scaled, k)
        power = Pow (d, beta)
        y = Div (x, power)
    }"""
PADS, POOL = "0, 0, 2, 0, 0, 0, 0, 2, 0, 0", "[5, 1, 1]> (padded)"


def changed(changes, **options):
    text = CHAIN
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return save(text, **options)


def constant(name, value):
    return f"{name} = Constant <value = float {{{value}}}> () "


def listed(cli, path="m.onnx"):
    """Each layer's LocalSize, Alpha, Beta and Bias."""
    code, printed = cli(f"check {path}")
    assert code == 0 or "no LRN was found" in printed, printed
    layers = json.loads(printed)["layers"].values() if code == 0 else []
    return [tuple(map(e["descriptor"].get, ("LocalSize", "Alpha", "Beta", "Bias"))) for e in layers]


SPELLINGS = {
    "plain": {},
    "power of two": {"Mul (x, x)": "Pow (x, k)"},
    "padding in the pool": {
        POOL: "[5, 1, 1], pads = [2, 0, 0, 2, 0, 0], count_include_pad = 1> (view)",
        "padded = Pad (view, pads)": "",
    },
    "view before square": {
        "squares = Mul (x, x)": "v = Unsqueeze (x, one)",
        "Reshape (squares, shape)": "Mul (v, v)",
    },
    "negative power": {"{0.75}": "{-0.75}", "Div (x, power)": "Mul (power, x)"},
    "reciprocal": {"y = Div (x, power)": "r = Reciprocal (power)  y = Mul (x, r)"},
    "one over": {"y = Div (x, power)": constant("c", 1) + "r = Div (c, power)  y = Mul (x, r)"},
    "divided": {"Mul (mean, alpha)": "Div (mean, k)"},
    "computed constant": {"d = Add (scaled, k)": "c = Reciprocal (alpha)  d = Sum (c, scaled)"},
    "dynamic batch": {"float[2,": "float[n,", "{2, 1, 8, 3, -1}": "{-1, 1, 8, 3, 4}"},
    "scaled first": {
        "squares = Mul (x, x)": constant("c", 0.5) + "s = Mul (c, x)  squares = Mul (s, s)",
        "Mul (mean, alpha)": "Mul (mean, k)",
    },
    "padded with a constant": {
        "padded = Pad (view, pads)": "padded = Concat <axis = 2> (zeros, view, zeros)",
        "int64[1] one": f"float[2, 1, 2, 3, 4] zeros = {{{', '.join('0' * 48)}}}, int64[1] one",
    },
    "padded with computed zeros": {
        "padded = Pad (view, pads)": """zeros = ConstantOfShape (sizes)
            padded = Concat <axis = 2> (zeros, view, zeros)""",
        "int64[1] one": "int64[5] sizes = {2, 1, 2, 3, 4}, int64[1] one",
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_layer(cli, spelling):
    changed(SPELLINGS[spelling])
    assert listed(cli) == [(5, 0.5, 0.75, 2)]
    for flags in ("", "--to lrn"):
        assert rewritten(cli, flags) == {"y": None}
        oracle.check(in_reference("out.onnx", x=X), X, 5, alpha=0.5, bias=2)
    assert operators("out.onnx") == ["LRN"]
    assert "beta" not in {each.name for each in onnx.load("out.onnx").graph.initializer}


def test_a_chain_of_unknown_rank_gets_no_node(cli):
    changed({"[2, 8, 3, 4]": "[]", "Reshape (squares, shape)": "Unsqueeze (squares, one)"})
    assert listed(cli) == [(5, 0.5, 0.75, 2)]
    assert "four axes" in rewritten(cli, "--to lrn")["y"]
    assert rewritten(cli) == {"y": None}
    oracle.check(in_reference("out.onnx", x=X), X, 5, alpha=0.5, bias=2)


def within_a_channel(size, pads):
    return {
        "view = Reshape (squares, shape)": "",
        "padded = Pad (view, pads)": "",
        POOL: f"[{size}, {size}], pads = {pads}, count_include_pad = 1> (squares)",
        "Squeeze (pool, one)": "Identity (pool)",
    }


@pytest.mark.parametrize(
    ("size", "pads", "even_window"),
    [(3, [1, 1, 1, 1], "AHEAD"), (2, [0, 0, 1, 1], "AHEAD"), (2, [1, 1, 0, 0], "BEHIND")],
)
def test_a_pool_within_a_channel_goes_to_run_and_is_left(cli, size, pads, even_window):
    model = changed(within_a_channel(size, pads))
    np.save("x.npy", X)
    assert cli("run x.npy -o y.npy --descriptor m.onnx --backend numpy") == (0, "")
    options = {"alpha": 0.5 / size, "bias": 2, "cross_channel": False, "even_window": even_window}
    for y in (np.load("y.npy"), in_onnxruntime("m.onnx", x=X)):
        oracle.check(y, X, size, **options)
    assert cli("rewrite m.onnx -o out.onnx")[0] == 3
    assert onnx.load("out.onnx") == model


# Both slices take the last 8 of 32 columns. A trial on a narrower tensor would lose nothing.
CROP = {
    "[2, 8, 3, 4]": "[2, 8, 3, 32]",
    "int64[1] one": "int64[1] start = {-8}, int64[1] end = {99}, int64[1] w = {3}, int64[1] one",
    "y = Div (x, power)": """a = Slice (x, start, end, w)  b = Slice (power, start, end, w)
        y = Div (a, b)""",
}
LOOK_ALIKES = {
    "cropped": (CROP, "crops its input"),
    "oblong pool": (
        within_a_channel(3, [1, 1, 1, 1])
        | {"[3, 3], pads = [1, 1, 1, 1]": "[3, 5], pads = [1, 2, 1, 2]"},
        "across channels",
    ),
    "padded with ones": (
        SPELLINGS["padded with computed zeros"]
        | {"ConstantOfShape (": "ConstantOfShape <value = float[1] {1}> ("},
        "other than zero",
    ),
    "rows": ({PADS: "0, 0, 0, 2, 0, 0, 0, 0, 2, 0", "[5, 1, 1]": "[1, 5, 1]"}, "across channels"),
    "lopsided": ({PADS: "0, 0, 3, 0, 0, 0, 0, 1, 0, 0"}, "across channels"),
    "reflected": ({"Pad (": 'Pad <mode = "reflect"> ('}, "across channels"),
    "mixed up": ({"{2, 1, 8, 3, -1}": "{2, 1, 3, 8, -1}"}, "could not be run"),
    "smaller at the edges": (
        {POOL: "[5, 1, 1], pads = [2, 0, 0, 2, 0, 0]> (view)"},
        "across channels",
    ),
    "tiny padding": (
        {"padded = Pad (view, pads)": constant("c", 1e-30) + "padded = Pad (view, pads, c)"},
        "other than zero",
    ),
    "tiny term before the padding": (
        {"padded = Pad (view,": constant("c", 1e-30) + "e = Add (view, c)  padded = Pad (e,"},
        "not quite",
    ),
    "epsilon": (
        {"y = Div (x, power)": constant("c", 1e-30) + "e = Add (power, c)  y = Div (x, e)"},
        "not quite",
    ),
    "clamp": (
        {"power = Pow (d,": constant("c", 1e30) + "e = Min (d, c)  power = Pow (e,"},
        "clamps",
    ),
    "overridable bias": ({"4] x)": "4] x, float k)"}, "could override"),
    "overridable pads": ({"4] x)": "4] x, int64[10] pads)"}, "could override"),
    "per channel": (
        {"float k = {2}": "float[8, 1, 1] k = {2, 2, 2, 2, 2, 2, 2, 2.000001}"},
        "single constant",
    ),
    "rounded": (
        {"scaled = Mul (mean,": "h = Cast <to = 10> (mean) f = Cast <to = 1> (h) scaled = Mul (f,"},
        "narrower type",
    ),
    "blocked layout": (
        {"view = Reshape (squares,": "r = local.ReorderOutput (squares)  view = Reshape (r,"},
        "blocked layout",
    ),
    "adds an axis": ({"float k = {2}": "float[1, 1, 1, 1, 1] k = {2}"}, "across channels"),
    "huge padding": ({PADS: f"0, 0, {2**40}, 0, 0, 0, 0, 2, 0, 0"}, "could not be run"),
    "right for one batch size": (
        {
            "float[2,": "float[n,",
            "mean = Squeeze (pool, one)": """z = Sub (one, one)
                first = Slice (pool, z, one, z)  mean = Squeeze (first, one)""",
        },
        "across channels",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(cli, name):
    changes, words = LOOK_ALIKES[name]
    model = changed(changes)
    code, printed = cli("check m.onnx")
    assert (code, "no LRN was found" in printed, words in printed) == (1, True, True), printed
    code, printed = cli("rewrite m.onnx -o out.onnx")
    assert (code, words in printed) == (0, True), printed
    assert onnx.load("out.onnx") == model


@pytest.mark.parametrize(
    "use",
    [
        {"=> (y)": "=> (y, d)"},
        {"y = Div": "z = Neg (squares)  y = Div"},
        {
            "y = Div": """z = If (c) <then_branch = a () => (p) { p = Neg (d) },
                else_branch = b () => (q) { q = Neg (x) }>  y = Div"""
        },
    ],
)
def test_a_chain_whose_values_are_used_elsewhere_is_listed_and_left(cli, use):
    model = changed(use)
    assert listed(cli) == [(5, 0.5, 0.75, 2)]
    assert rewritten(cli) == {"y": "its inner values are used elsewhere"}
    assert onnx.load("out.onnx") == model


def test_an_initializer_is_a_constant_before_ir_version_4(cli):
    model = changed({"4] x)": "4] x, float k)"}, ir_version=3)
    assert rewritten(cli) == {"y": None}
    graph = onnx.load("out.onnx").graph
    assert (graph.input, [each.name for each in graph.initializer]) == (model.graph.input, ["k"])


def test_a_loops_input_hides_a_constant_of_its_name(cli):
    head, body = CHAIN.split("> {\n")
    turn = f"turn (int64 i, bool go, float k) => (go, k, y) {{ {body}"
    save(f"{head}> {{ last, y2 = Loop (n, , alpha) <body = {turn}> }}".replace("(y)", "(y2)", 1))
    assert "single constant" in rewritten(cli)["y"]


def test_constants_in_external_files(cli):
    model = changed({})
    for each in model.graph.initializer:
        each.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(each), each.name))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0)
    assert rewritten(cli, "--to lrn") == {"y": None}
    oracle.check(in_reference("out.onnx", x=X), X, 5, alpha=0.5, bias=2)


def test_huge_fixed_sizes_are_confirmed_on_a_small_tensor(cli):
    changed({"[2, 8, 3, 4]": "[512, 8, 4096, 4096]", "{2, 1, 8, 3,": "{512, 1, 8, 4096,"})
    assert listed(cli) == [(5, 0.5, 0.75, 2)]


def test_a_float16_chain_no_longer_overflows(cli):
    model = changed({"float[2": "float16[2"})
    for each in model.graph.initializer[3:]:
        each.CopyFrom(onnx.numpy_helper.from_array(np.float16(each.float_data[0]), each.name))
    onnx.save(model, "m.onnx")
    assert rewritten(cli) == {"y": None}
    x = (X * 1000).astype(np.float16)
    oracle.check(in_reference("out.onnx", x=x), x, 5, alpha=0.5, bias=2)


def test_pytorchs_even_window_goes_to_run_and_has_no_node(cli):
    changed({PADS: "0, 0, 2, 0, 0, 0, 0, 1, 0, 0", "[5, 1, 1]": "[4, 1, 1]"})
    np.save("x.npy", X)
    assert cli("run x.npy -o y.npy --descriptor m.onnx --backend numpy") == (0, "")
    assert "even size" in rewritten(cli, "--to lrn")["y"]
    assert rewritten(cli) == {"y": None}
    for y in (np.load("y.npy"), in_reference("out.onnx", x=X)):
        oracle.check(y, X, 4, alpha=0.5, bias=2, even_window="BEHIND")


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs ../shared/models")
@pytest.mark.parametrize("flags", ["", "--to lrn"])
@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_files_as_real_tools_write_them(cli, path, flags):
    model = onnx.load(path)
    Path("m.onnx").write_bytes(path.read_bytes())
    (reason,) = rewritten(cli, flags).values()
    if path.stem == "ort_qdq_chain":
        assert (reason, onnx.load("out.onnx")) == ("it is quantized inside", model)
        return
    if flags and "k0" in path.stem:
        assert ("bias below" in reason, onnx.load("out.onnx")) == (True, model)
        return
    assert reason in (None, flags and "it is an LRN node already")
    assert "AveragePool" not in operators("out.onnx")
    assert operators("out.onnx").count("LRN") == bool(flags)
    given = model.graph.input[-1]
    x = {given.name: tensor([each.dim_value for each in given.type.tensor_type.shape.dim])}
    # The reference lacks the others' opsets or order. ONNX Runtime's LRN is wrong with no bias.
    run = in_reference if "k0" in path.stem else in_onnxruntime
    with np.errstate(invalid="ignore"):
        results = [run(each, **x) for each in ("m.onnx", "out.onnx")]
    np.testing.assert_allclose(*results, rtol=1e-4, atol=2e-3 if "fp16" in path.stem else 1e-6)


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs ../shared/models")
@pytest.mark.parametrize(
    ("name", "layers", "code", "words"),
    [
        ("hand_concat_zeros", [(5, 0.05, 0.75, 2)], 0, "rewritten"),
        ("hand_within_channel", [(5, 0.002, 0.75, 1)], 3, "within a channel"),
        ("ort_blocked_node", [(5, 0.01, 0.75, 1.5)], 3, "before a runtime optimises it"),
        ("torch_initializers_as_inputs", [], 0, "a caller could override them"),
    ],
)
def test_files_that_are_easily_misread(cli, name, layers, code, words):
    Path("m.onnx").write_bytes((MODELS / "missed" / f"{name}.onnx").read_bytes())
    assert listed(cli) == layers
    result = cli("rewrite m.onnx -o out.onnx --verify")
    assert (result[0], words in result[1]) == (code, True), result


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dynamo", "rank", "dynamic"),
    [
        (False, 3, True),
        (False, 4, False),
        (False, 4, True),
        (False, 5, True),
        (True, 4, True),
        (True, 5, False),
    ],
)
def test_pytorchs_exports_and_their_optimised_forms(cli, capsys, dynamo, rank, dynamic):
    torch = pytest.importorskip("torch")
    from service.torch import LocalResponseNorm

    torch.manual_seed(0)
    conv, nn = getattr(torch.nn, f"Conv{rank - 2}d"), torch.nn
    layers = [conv(3, 8, 3, 2), nn.ReLU(), nn.LocalResponseNorm(5, 0.5, 0.75, 1.5), conv(8, 9, 1)]
    layers += [nn.ReLU(), nn.LocalResponseNorm(4, 1e-4, 0.6, 1), LocalResponseNorm(3, 0.25, 1, 2)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, *range(9, 7 + rank))
    axes = {axis: f"d{axis}" for axis in range(rank) if axis != 1 and dynamic}
    options = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.AUTO),)}
    options = options if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(model, (x,), "m.onnx", dynamo=dynamo, input_names=["x"], **options)
    session("m.onnx", optimised="optimised.onnx")
    capsys.readouterr()
    x = torch.randn(3, 3, *range(12, 10 + rank)) if dynamic else x
    for path in ("m.onnx", "optimised.onnx"):
        assert listed(cli, path) == [(5, 0.5, 0.75, 1.5), (4, 1e-4, 0.6, 1), (3, 0.25, 1, 2)]
        assert list(rewritten(cli, source=path).values())[:2] == [None, None]
        y = in_onnxruntime("out.onnx", x=x.numpy())
        np.testing.assert_allclose(y, model(x).detach(), rtol=1e-4, atol=1e-6)
        rewritten(cli, "--to lrn", path)
        assert operators("out.onnx").count("LRN") == (2 if rank == 4 else 0)

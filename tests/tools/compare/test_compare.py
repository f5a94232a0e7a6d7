import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.spec.parameters import Parameters
from service.tools.compare import comparison, reference
from service.tools.files import blocks
from tests import oracle
from tests.samples import REGIONS, STRONG, tensor

X, G = (tensor((2, 96, 6, 7), seed=seed) for seed in (0, 1))
RIGHT = oracle.lrn(X, 5, **STRONG).astype(np.float32)
FLAGS = "--size 5 --alpha 2.5 --bias 1.5"


def compare(cli, y, flags=FLAGS, x=X):
    np.save("x.npy", x)
    np.save("y.npy", y)
    return cli(f"compare x.npy y.npy {flags}")


def changed(index, value):
    y = RIGHT.copy()
    y[index] = value
    return y


def divided_by_the_count_at_the_edges():
    y = RIGHT.copy()
    for channel, count in ((0, 3), (1, 4), (94, 4), (95, 3)):
        y[:, channel] = oracle.lrn(X, 5, **STRONG | {"alpha": 2.5 * 5 / count})[:, channel]
    return y


def in_tiles_without_a_halo():
    tiles = [oracle.lrn(each, 5, **STRONG) for each in np.split(X, 3, axis=1)]
    return np.concatenate(tiles, axis=1).astype(np.float32)


def without_the_last_channel_in_any_sum():
    x = X.copy()
    x[:, -1] = 0
    return changed(np.s_[:, :-1], oracle.lrn(x, 5, **STRONG)[:, :-1])


@pytest.mark.parametrize(
    ("y", "lines"),
    [
        (changed(np.s_[:, -1], 0), ["Where: all images; channel 95; all rows;", "84 zero"]),
        (without_the_last_channel_in_any_sum(), ["; channels 93-94; "]),
        (in_tiles_without_a_halo(), ["; channels 30-33 and 62-65; "]),
        (
            changed(np.s_[1, 95, 4:], 0),
            ["14 of 8,064", "Where: image 1; channel 95; rows 4-5; all columns"],
        ),
        (
            changed((1, 40, 2, 3), np.nan),
            [
                "1 of 8,064",
                "image 1, channel 40, row 2, column 3: expected " + str(RIGHT[1, 40, 2, 3])[:7],
                "found nan\nWhere: image 1; channel 40; row 2; column 3\n",
                "1 NaN or infinite",
            ],
        ),
        (changed(np.s_[:, ::2], 1), ["channels 0, 2, 4, 6, 8, 10, 12, 14 and 40 more"]),
    ],
    ids=["unwritten channel", "dropped channel", "halo", "tail", "NaN", "many"],
)
def test_it_shows_where_a_kernel_is_wrong(cli, y, lines):
    code, printed = compare(cli, y)
    assert code == 3
    for line in (*lines, "No other convention"):
        assert line in printed


def test_a_divisor_that_shrinks_at_the_edges_is_named(cli):
    code, printed = compare(cli, divided_by_the_count_at_the_edges())
    assert (code, "; channels 0-1 and 94-95; " in printed) == (3, True)
    assert "A known fault explains it: a divisor that shrinks at the edges" in printed


def test_a_sum_of_squares_that_overflows_float16_is_named(cli):
    x = np.clip(20 * X, -250, 250).astype(np.float16)  # each square fits, and some sums do not
    squares = np.pad(x.astype(float) ** 2, [(0, 0), (2, 2), (0, 0), (0, 0)])
    overflows = sum(squares[:, at : at + 96] for at in range(5)) > 65504
    y = np.where(overflows, 0, oracle.lrn(x, 5)).astype(x.dtype)
    assert compare(cli, y, "--size 5", x)[1].endswith(": squares that overflow FLOAT16\n")


def test_json(cli):
    code, printed = compare(cli, changed((1, 40, 2, slice(3, 5)), [9, np.inf]), f"{FLAGS} --json")
    assert code == 3
    assert json.loads(printed, parse_constant=pytest.fail) == {
        "elements": 8064,
        "mismatches": 2,
        "worst": {
            "index": [1, 40, 2, 4],
            "expected": pytest.approx(RIGHT[1, 40, 2, 4]),
            "actual": "Infinity",
        },
        "axes": {"N": [1], "C": [40], "H": [2], "W": [3, 4]},
    }


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("f8", 2e-5), (">f4", 2e-5), ("f2", 5e-3), (ml_dtypes.bfloat16, 4e-2)]
)
def test_the_default_tolerance_follows_the_type(cli, dtype, rtol):
    x = X.astype(dtype)
    y = oracle.lrn(x, 5, **STRONG)
    assert compare(cli, (y * (1 + 0.7 * rtol)).astype(dtype), x=x)[0] == 0
    assert compare(cli, (y * (1 + 1.3 * rtol)).astype(dtype), f"{FLAGS} --json", x)[0] == 3


@pytest.mark.parametrize(
    ("x", "size", "options", "rivals"),
    [
        (X / 300, 5, {}, ["Alpha 0"]),
        (X * 10, 5, {}, []),
        (X / 300, 4, {}, ["Alpha 0", "EvenWindow BEHIND"]),
        (X / 300, 4, {"even_window": "BEHIND"}, ["Alpha 0", "EvenWindow AHEAD"]),
        (np.clip(4 * X, -12, 12).astype("f2"), 4, {}, ["EvenWindow BEHIND"]),
        (X * 0, 5, {}, ["Alpha 0", "an output of zeros"]),
        (X.astype(float) * 1e-90, 5, {"bias": 0, "beta": 0.25}, ["an output of zeros"]),
        # No data could tell these from their rivals.
        (X / 300, 4, {"alpha": 0}, []),
        (X / 300, 4, {"beta": 0}, []),
        (X[:, :2] * 10, 4, {}, []),
        (X[:, :3] / 300, 4, {}, ["Alpha 0", "EvenWindow BEHIND"]),
    ],
)
def test_a_match_needs_data_that_could_have_shown_a_mismatch(cli, x, size, options, rivals):
    y = oracle.lrn(x, size, **options).astype(x.dtype)
    flags = f"--size {size}" + "".join(f" --{k.replace('_', '-')} {v}" for k, v in options.items())
    code, printed = compare(cli, y, flags, x)
    assert (code, printed.split(":")[0]) == (
        (4, "The data cannot tell") if rivals else (0, "Match")
    )
    assert all(each in printed for each in rivals)
    same, printed = compare(cli, y, f"{flags} --json", x)
    listed = json.loads(printed).get("cannot_tell", [])
    assert (same, listed[: len(rivals)], bool(listed)) == (code, rivals, bool(rivals))


def test_a_port_that_does_nothing_does_not_pass(cli):
    np.save("s.npy", X / 30)
    assert cli("compare s.npy s.npy --local-size 5")[0] == 4


@pytest.mark.parametrize(
    ("scale", "bias", "words"),
    [(1e-59, 0, "Match"), (1e-170, 0, "too small"), (1e170, 1, "too large"), (1e-170, 1, "tell")],
)
def test_float64_is_judged_rightly_or_refused(cli, scale, bias, words):
    # With this Beta and no Bias, the result does not depend on the scale.
    y = X.astype(float) * scale if bias else oracle.lrn(X, 5, alpha=1, beta=0.5, bias=0)
    flags = f"--size 5 --alpha 1 --beta 0.5 --bias {bias}"
    assert words in compare(cli, y, flags, X.astype(float) * scale)[1]


def test_an_alpha_near_the_limit_is_a_plain_mismatch(cli):
    assert compare(cli, RIGHT, "--size 5 --alpha 3e38")[0] == 3


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--only nan", 2, "--only is for a folder"),
        ("--skip nan", 2, "--skip is for a folder"),
        ("--plot=", 2, "--plot"),
        ("--plot y.png", 1, "would replace y.png"),
        ("--plot folder.png", 1, "not a folder"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused_before_the_work(cli, flags, code, words):
    np.save("x.npy", X)
    RIGHT.tofile("y.png")
    Path("folder.png").mkdir()
    found, printed = cli(f"compare x.npy y.png {FLAGS} {flags}")
    assert (found, words in printed, "Match" in printed) == (code, True, False), printed
    assert Path("y.png").read_bytes() == RIGHT.tobytes()


def test_tolerances(cli):
    y = changed((0, 0, 0, 0), RIGHT[0, 0, 0, 0] + 0.01)
    relative = abs(0.01 / RIGHT[0, 0, 0, 0])
    for flag, enough in (("--atol", 0.01), ("--rtol", relative)):
        codes = [compare(cli, y, f"{FLAGS} --json {flag} {enough * k}")[0] for k in (0.98, 1.02)]
        assert codes == [3, 0]


def test_a_result_that_a_gpu_would_flush_to_zero_matches(cli):
    for value, code in ((1e-38, 0), (3e-38, 3)):
        x = X.copy()
        x[0, :5, 0, 0] = 0, 0, value, 0, 0
        y = oracle.lrn(x, 5, alpha=2.5).astype(np.float32)
        y[0, 2, 0, 0] = 0
        assert compare(cli, y, "--size 5 --alpha 2.5 --json", x)[0] == code


def test_nan_and_overflow_match_only_themselves(cli):
    x = np.array([1, np.nan, 6e4, 1], np.float16).reshape(1, 4, 1, 1)
    flags = "--size 1 --alpha 0 --beta 1 --bias 0.5 --json"
    for y, wrong in (([2, np.nan, np.inf, 2], []), ([np.inf, 0, -np.inf, np.nan], [0, 1, 2, 3])):
        printed = compare(cli, np.array(y, x.dtype).reshape(x.shape), flags, x)[1]
        assert json.loads(printed)["axes"]["C"] == wrong


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    ("actual", "words"),
    [
        ({"even_window": "BEHIND"}, "extra element behind, alpha / 4  [PyTorch]"),
        ({"alpha": 2.5 * 4}, "alpha undivided"),
        ({"alpha": 2.5 / 4, "cross_channel": False}, "spatial, window 4, extra element ahead"),
    ],
)
def test_another_convention_is_named_with_flags_that_match(cli, gradient, actual, words):
    np.save("g.npy", G)
    operate = (lambda x, *a, **k: oracle.lrn_grad(x, G, *a, **k)) if gradient else oracle.lrn
    y = operate(X, 4, **STRONG | actual).astype(np.float32)
    extra = "--gradient g.npy" * gradient
    code, printed = compare(cli, y, f"--size 4 --alpha 2.5 --bias 1.5 {extra}")
    assert (code, "Another convention" in printed, words in printed) == (3, True, True), printed
    assert compare(cli, y, f"{printed.partition('It matches with')[2]} {extra}")[0] == 0


def test_other_parameters_and_another_layout_are_found(cli):
    printed = compare(cli, RIGHT, "--size 5 --alpha 2.5")[1]
    assert "Other parameters explain it: Bias 1.5 in place of 1\n" in printed
    both = compare(cli, RIGHT, "--size 5")[1]
    assert "it: Alpha 2.5 in place of 0.0001, Bias 1.5 in place of 1\n" in both
    assert printed.endswith("--size 5 --alpha 2.5 --beta 0.75 --bias 1.5\n")
    printed = compare(cli, RIGHT.transpose(0, 2, 3, 1), x=X.transpose(0, 2, 3, 1))[1]
    assert printed.endswith("--layout NHWC\n")


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_a_layout_with_a_depth(cli, layout):
    def arranged(array, layout):
        return array.reshape(2, 96, 2, 3, 7).transpose([*map("NCDHW".index, layout)])

    x, flags = arranged(X, layout), f"--size 5 --alpha 0.5 --bias 1.5 --layout {layout}"
    printed = compare(cli, arranged(RIGHT, layout), flags, x)[1]
    assert printed.endswith(f"--alpha 2.5 --beta 0.75 --bias 1.5 --layout {layout}\n")
    for y in (arranged(RIGHT, "NDHWC"), arranged(RIGHT, "NDHWC").ravel()):
        assert compare(cli, y, f"{FLAGS} --layout {layout} --output-layout NDHWC", x)[0] == 0


def test_no_verdict_is_given_on_a_file_that_is_being_written(cli, monkeypatch):
    monkeypatch.setattr(comparison.Case, "check_range", lambda _: os.utime("y.npy", (0, 0)))
    assert compare(cli, RIGHT) == (
        1,
        "lrn: error: y.npy: the file changed while it was being read\n",
    )


def test_indices_are_in_nchw_order_whatever_the_layouts(cli):
    y = changed((1, 40, 2, 3), 0).transpose(0, 2, 3, 1)
    flags = f"{FLAGS} --json --layout HWCN --output-layout NHWC"
    result = json.loads(compare(cli, y, flags, X.transpose(2, 3, 1, 0))[1])
    assert (result["mismatches"], result["worst"]["index"]) == (1, [1, 40, 2, 3])


@pytest.mark.slow
def test_the_plot_colours_only_what_is_wrong(cli):
    from matplotlib.image import imread

    def coloured(name, y):
        np.save(name, y)
        cli(f"compare x.npy {name}.npy {FLAGS} --json --plot p.png")
        maps = imread("p.png")[:, :1200, :3]  # without the colour bar
        return (np.ptp(maps, axis=2) > 0.1).mean()

    np.save("x.npy", X)
    assert coloured("none", RIGHT) == 0 < coloured("one", changed((1, 40, 2, 3), np.nan)) < 0.05
    assert coloured("all", RIGHT * 1.01) > 0.5
    assert [each.name for each in Path().iterdir() if each.suffix != ".npy"] == ["p.png"]


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(1, 2), *[st.integers(1, 23)] * 3),
    size=st.sampled_from([1, 2, 3, 4, 7, 2**32 - 1]),
    region=st.sampled_from(list(REGIONS.values())),
    side=st.sampled_from(["AHEAD", "BEHIND"]),
    gradient=st.booleans(),
    order=st.sampled_from("CF"),
)
def test_blocks_of_the_reference_join_into_the_oracles_result(
    shape, size, region, side, gradient, order
):
    options = STRONG | region | {"even_window": side}
    inputs = [tensor(shape, seed=seed).copy(order) for seed in range(1 + gradient)]
    parameters, joined = Parameters(size, **options), np.zeros(shape)
    for block in blocks.cut(inputs[0], parameters, gradient, 600):
        result, _ = reference.evaluate([each[block.box] for each in inputs], parameters)
        joined[block.core] += result[block.core_in_box]
    expected = (oracle.lrn_grad if gradient else oracle.lrn)(*inputs, size, **options)
    np.testing.assert_allclose(joined, expected, rtol=1e-12, atol=1e-13)


def test_small_blocks_give_the_same_findings(monkeypatch):
    x = tensor((1, 600, 3, 4))
    y = oracle.lrn(x, 5, **STRONG)
    y[0, 300:320, 1] *= 1.1
    y[0, 599, 2, 3] = 1e3
    case = comparison.Case([x], y, Parameters(5, **STRONG), comparison.Tolerance.of([x]))
    whole = case.compare(with_maps=True)
    monkeypatch.setattr(comparison, "_BLOCK_ELEMENTS", 50)
    pieces = case.compare(with_maps=True)
    assert (pieces.mismatches, pieces.worst.position) == (81, (0, 599, 2, 3))
    np.testing.assert_equal(vars(pieces), vars(whole))
    assert np.unique(np.nonzero(whole.maps[1, 2] > 0.01)[0]).tolist() == [*range(128, 137), 255]

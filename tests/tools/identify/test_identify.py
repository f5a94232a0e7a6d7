import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from benchmarks import peers
from service.tools.identify import search
from tests import oracle
from tests.samples import REGIONS, photograph_activations, tensor

X = tensor((2, 24, 23, 25))


def identify(cli, x, y, flags=""):
    """The exit code, the verdict's line, and the descriptor that was printed."""
    np.save("x.npy", x)
    np.save("y.npy", y.astype(x.dtype))
    return identify_files(cli, f"x.npy y.npy {flags}")


def identify_files(cli, arguments):
    code, printed = cli(f"identify {arguments}")
    text, brace, rest = printed.partition("{")
    return code, text, json.loads(brace + rest) if brace else None


@pytest.mark.parametrize(
    "flags", ["", "--alpha 0.3", "--size 4", "--size 4 --alpha 0.3 --beta 0.6 --bias 2"]
)
@pytest.mark.parametrize(
    ("size", "options", "fields"),
    [
        (4, {"alpha": 0.3}, {"EvenWindow": "AHEAD", "CrossChannel": True}),
        (4, {"alpha": 0.3, "even_window": "BEHIND"}, {"EvenWindow": "BEHIND"}),
        (9, {"alpha": 0.3 * 9}, {"CrossChannelRegion": "CHANNELS"}),
        (3, {"alpha": 0.3 * 3 / 16, "cross_channel": False}, {"CrossChannel": False}),
        (
            3,
            {"alpha": 0.3 * 3 / 64, "cross_channel_region": "VOLUME"},
            {"CrossChannelRegion": "VOLUME"},
        ),
    ],
)
def test_each_convention_is_found_from_any_beliefs(cli, size, options, fields, flags):
    code, text, found = identify(cli, X, oracle.lrn(X, size, beta=0.6, bias=2, **options), flags)
    expected = fields | {"LocalSize": size, "Alpha": options["alpha"], "Beta": 0.6, "Bias": 2}
    assert {name: found[name] for name in expected} == pytest.approx(expected), text
    assert code == 0, text


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tensorflows_layout_radius_and_alpha(cli, dtype):
    x = X.astype(dtype)
    y = oracle.lrn(x.transpose(0, 3, 1, 2), 5, alpha=5, beta=0.5).transpose(0, 2, 3, 1)
    code, text, found = identify(cli, x, y, "--size 2 --alpha 1")
    assert (code, found["InputTensor"]["Sizes"], found["InputTensor"]["Strides"][1]) == (
        0,
        [2, 25, 24, 23],
        1,
    )
    assert (
        "NHWC, channels, window 5 (size is a radius), alpha undivided  [TensorFlow]"
        in text.splitlines()[1]
    )


@pytest.mark.slow
def test_a_real_output_of_onnx_runtime(cli):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("skimage")
    x = photograph_activations(1)
    code, text, found = identify(cli, x, peers.onnx_runtime(5)(x))
    assert (code, found["LocalSize"], found["Alpha"], found["Beta"], found["Bias"]) == (
        0,
        5,
        1e-4,
        0.75,
        1,
    )
    assert "ONNX" in text.splitlines()[1]


@pytest.mark.parametrize(
    ("x", "flags"),
    [(X * np.float32(1e-3), "--size 4"), (X[:, :2], "--size 4 --alpha 1e-4"), (X * 0, "")],
    ids=["faint", "short", "zero"],
)
def test_it_says_when_the_data_cannot_tell(cli, x, flags):
    code, text, _ = identify(cli, x, oracle.lrn(x, 4), flags)
    assert (code, "Match" in text) == (4, False), text


def test_it_says_when_nothing_fits(cli):
    code, text, found = identify(cli, X, np.tanh(X), "--size 5 --layout NCHW")
    assert (code, "Nothing fits" in text, "fits all but" in text, found) == (3, True, False, None)
    assert text.endswith("lrn compare x.npy y.npy --size 5 --layout NCHW\n")


@pytest.mark.parametrize(
    ("count", "factor"), [(1, 100), (3, np.nan), (5, 1e6), (60, 1e-4), (200, 1.001), (400, 3)]
)
def test_bad_elements_do_not_hide_the_convention(cli, count, factor):
    x = X[:1, :, :9, :10]
    y = oracle.lrn(x, 5, alpha=0.3, beta=0.6, bias=2).copy()
    y.flat[np.random.default_rng(count).choice(y.size, count, replace=False)] *= factor
    code, text, _ = identify(cli, x, y, "--size 5" if count == 3 else "")
    _, share, convention = text.splitlines()[1].split(maxsplit=2)
    assert (code, convention.split("  ")[0]) == (3, "NCHW, channels, window 5"), text
    assert 0 <= 100 * (1 - count / 2160) - float(share.rstrip("%")) < 0.1
    assert f"all but {count} of 2,160, with --size 5 --alpha 0.3 --beta 0.6 --bias 2\n" in text


def test_one_large_value_among_faint_ones_is_no_outlier(cli):
    x = tensor((1, 12, 20, 20), scale=1e-3)
    x[0, 5, 4, 4] = 300
    code, text, found = identify(cli, x, oracle.lrn(x, 3), "--size 3 --beta 0.75 --layout NCHW")
    assert (code, found and found["Alpha"]) == (0, 1e-4), text


@pytest.mark.parametrize(("size", "code"), [(21, 0), (22, 3), (99, 0)])
def test_without_a_size_it_tries_up_to_21_and_the_whole_axis(cli, size, code):
    x = tensor((1, 40, 4, 5))
    assert identify(cli, x, oracle.lrn(x, size, alpha=1), "--layout NCHW")[0] == code


def test_a_descriptor_must_fit_the_input(cli):
    x = tensor((1, 4, 2, 3))
    y = oracle.lrn(x, 3, alpha=0.5)
    for sizes, code in (([1, 4, 2, 3], 0), ([1, 3, 4, 2], 3), ([1, 4, 2, 5], 1)):
        Path("d.json").write_text(json.dumps({"InputTensor": {"Sizes": sizes}, "LocalSize": 9}))
        assert identify(cli, x, y, "--descriptor d.json")[0] == code


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no control character in a name")
def test_a_files_name_cannot_move_the_cursor(cli):
    np.save("\x1b[1A.npy", SMALL)
    np.save("y.npy", -SMALL)
    code, printed = cli("identify \x1b[1A.npy y.npy")
    assert (code, "\x1b" in printed, "\\x1b[1A.npy" in printed) == (3, False, True)


def test_a_wrong_belief_is_pointed_out(cli):
    code, text, found = identify(cli, X, oracle.lrn(X, 5, alpha=1, bias=2), "--size 5 --bias 1")
    assert (code, "Without your values" in text, found["Bias"]) == (3, True, 2)


SMALL = tensor((2, 12, 9, 10))
RESULT = oracle.lrn(SMALL, 3, alpha=0.5, bias=2)
NHWC = [1080, 1, 120, 12]


@pytest.mark.parametrize(
    ("x", "y", "flags", "layout", "strides"),
    [
        (SMALL, RESULT, "", "NCHW", (None, None)),
        (SMALL.astype(float), RESULT, "", "NCHW", (None, None)),
        (SMALL[0], RESULT[0], "", "CHW", (None, None)),
        (SMALL[:1], RESULT[0], "", "NCHW", (None, None)),
        (SMALL[0].transpose(1, 2, 0), RESULT[0].transpose(1, 2, 0), "", "HWC", (NHWC, NHWC)),
        (SMALL, RESULT.transpose(0, 2, 3, 1), "", "NCHW", (None, NHWC)),
        (SMALL.transpose(0, 2, 3, 1), RESULT, "", "NHWC", (NHWC, None)),
        (SMALL.T, RESULT.T, "--layout WHCN", "WHCN", ([1, 2, 24, 216],) * 2),
        (SMALL, RESULT.T, "--output-layout WHCN", "NCHW", (None, [1, 2, 24, 216])),
    ],
    ids=range(9),
)
def test_other_types_ranks_and_axis_orders(cli, x, y, flags, layout, strides):
    np.save("x.npy", x)
    np.save("y.npy", y)
    code, text, found = identify_files(cli, f"x.npy y.npy --size 3 {flags}")
    assert (code, f"Match: {layout}, channels, window 3" in text) == (0, True), text
    assert (found["Alpha"], found["Bias"], found["InputTensor"]["Sizes"][1:]) == (
        0.5,
        2,
        [12, 9, 10],
    )
    assert (found["InputTensor"].get("Strides"), found["OutputTensor"].get("Strides")) == strides


def test_a_transposed_output_of_the_same_shape(cli):
    x = tensor((1, 8, 8, 8))
    code, text, _ = identify(cli, x, oracle.lrn(x, 3, alpha=1).transpose(0, 2, 3, 1), "--size 3")
    assert (code, "The output's axes are NHWC" in text) == (0, True), text


def test_raw_bytes(cli):
    np.save("x.npy", SMALL)
    SMALL.transpose(0, 2, 3, 1).tofile("x.bin")
    RESULT.astype(np.float32).tofile("y.bin")
    fields = {"InputTensor": {"Sizes": SMALL.shape, "Strides": NHWC}, "LocalSize": 9}
    Path("d.json").write_text(json.dumps(fields))
    for files, strides in (("x.bin y.bin --descriptor d.json", NHWC), ("x.npy y.bin", None)):
        code, text, found = identify_files(cli, f"{files} --size 3")
        assert (code, found["Alpha"], found["InputTensor"].get("Strides")) == (0, 0.5, strides), (
            text
        )


@pytest.mark.parametrize(
    ("dtype", "flags", "doubted"),
    [
        ("f2", "--beta 0.75", True),
        ("f2", "--alpha 0.5 --beta 0.75 --bias 2", False),
        ("f4", "", False),
    ],
)
def test_values_fitted_in_float16_are_not_passed_off_as_true(cli, dtype, flags, doubted):
    x = SMALL.astype(dtype)
    code, text, _ = identify(cli, x, oracle.lrn(x, 3, alpha=0.5, bias=2), f"--size 3 {flags}")
    assert (code, "Fitted: Alpha, Bias. " in text, "true ones" in text) == (0, doubted, doubted)


def test_a_bfloat16_result_fits_by_its_type_or_with_a_tolerance(cli):
    x = SMALL.astype(ml_dtypes.bfloat16)
    y = oracle.lrn(x, 3, alpha=0.5, bias=2).astype(x.dtype)
    flags = "--size 3 --beta 0.75"
    code, text, found = identify(cli, x, y, flags)
    assert (code, found["Alpha"], found["Bias"]) == (0, 0.5, 2), text
    code, text, _ = identify(cli, x.astype(np.float32), y, flags)
    assert (code, "rounded to bfloat16. If so, give --rtol 0.04" in text) == (3, True), text
    assert identify(cli, x.astype(np.float32), y, f"{flags} --rtol 0.04")[::2] == (0, found)


@pytest.mark.parametrize(("divisor", "framework"), [(1, "Chainer on a CPU"), (4, "ncnn")])
def test_an_even_size_that_is_one_longer(cli, divisor, framework):
    y = oracle.lrn(SMALL, 5, alpha=0.3 * 5 / divisor)
    code, text, found = identify(cli, SMALL, y, "--size 4 --alpha 0.3")
    assert (code, found["LocalSize"]) == (0, 5), text
    assert "(even size, plus one)" in text
    assert text.splitlines()[1].endswith(f"[{framework}]")


@pytest.mark.parametrize("region", REGIONS)
def test_a_large_image_is_fitted_on_a_crop(cli, monkeypatch, region):
    monkeypatch.setattr(search, "_LARGEST_IMAGE", 4000)
    y = oracle.lrn(X[:1], 5, alpha=0.5, bias=2, **REGIONS[region])
    code, text, found = identify(cli, X[:1], y, "--size 5")
    assert (code, found["Alpha"], found["Bias"], f"Match: NCHW, {region}" in text) == (
        0,
        0.5,
        2,
        True,
    )

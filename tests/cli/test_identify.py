import json

import numpy as np
import pytest

from benchmarks import peers
from tests import oracle
from tests.samples import photograph_activations, tensor

X = tensor((2, 24, 23, 25))


def identify(cli, x, y, flags=""):
    """The exit code, the verdict's line, and the descriptor that was printed."""
    np.save("x.npy", x)
    np.save("y.npy", y.astype(x.dtype))
    code, printed = cli(f"identify x.npy y.npy {flags}")
    text, brace, rest = printed.partition("{")
    return code, text, json.loads(brace + rest) if brace else None


@pytest.mark.parametrize(
    "flags", ["", "--size 4", "--alpha 0.3", "--size 4 --alpha 0.3 --beta 0.6 --bias 2"]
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


def test_a_real_output_of_onnx_runtime(cli):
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
    spoiled = oracle.lrn(X, 5, alpha=1)
    spoiled[-1, -1, -1, -1] *= 1.01
    for y in (np.tanh(X), spoiled):
        code, text, found = identify(cli, X, y)
        assert (code, "Nothing fits" in text, found) == (3, True, None)


def test_a_wrong_belief_is_pointed_out(cli):
    code, text, found = identify(cli, X, oracle.lrn(X, 5, alpha=1, bias=2), "--size 5 --bias 1")
    assert (code, "Without your values" in text, found["Bias"]) == (3, True, 2)

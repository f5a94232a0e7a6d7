"""The presets' arithmetic and refusals. tests/peers compares them with the frameworks."""

import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import peers
from service import errors, presets
from service.kernels import lrn
from tests.samples import tensor
from tests.servers import ROOT


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (presets.onnx(4), (4, 1e-4, 0.75, 1, {})),
        (presets.pytorch(4, k=2), (4, 1e-4, 0.75, 2, {"even_window": "BEHIND"})),
        (presets.tensorflow(), (11, 11, 0.5, 1, {"layout": "NHWC"})),
        (presets.caffe(k=2), (5, 1, 0.75, 2, {})),
        (
            presets.caffe(k=2, norm_region="WITHIN_CHANNEL"),
            (5, 0.2, 0.75, 1, {"cross_channel": False}),
        ),
        (presets.cudnn(), (5, 1e-4, 0.75, 2, {})),
        (presets.onednn(4, 2, 0.5, 3), (3, 1.5, 0.5, 3, {})),
        (
            presets.onednn(4, 16, 1, 1, "dnnl_lrn_within_channel"),
            (3, 3, 1, 1, {"cross_channel": False, "missing_axis_factor": 4}),
        ),
        (presets.openvino([1]), (5, 1, 0.5, 1, {})),
        (presets.openvino([1], size=4), (3, 0.75, 0.5, 1, {})),
        (presets.openvino([3, 1, 2], 9, 1, 2, 3), (3, 1, 1, 2, {"cross_channel_region": "VOLUME"})),
    ],
)
def test_parameters(actual, expected):
    names = ("local_size", "alpha", "beta", "bias")
    assert actual == pytest.approx(dict(zip(names, expected, strict=False)) | expected[-1])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: presets.caffe(4), "only odd"),
        (lambda: presets.caffe(norm_region="BOTH"), "norm_region"),
        (lambda: presets.cudnn(17), "1 to 16"),
        (lambda: presets.cudnn(k=0), "at least"),
        (lambda: presets.tensorflow(-1), "depth_radius"),
        (lambda: presets.tensorflow(alpha=3e38), "alpha"),
        (lambda: presets.openvino([2], 1, 1, 1, 3), "transpose"),
        (lambda: presets.pytorch("5"), "size"),
        (lambda: presets.pytorch(5, k=np.nan), "^k: "),
        (lambda: presets.caffe(k=1e39), "^k: "),
        (lambda: presets.cudnn(k="2"), "^k: "),
        (lambda: presets.onednn(5, 1, 1, None), "^k: "),
        (lambda: presets.onednn(5, 1, 1, None, "lrn_within_channel"), "^k: "),
    ],
)
def test_what_cannot_be_expressed_is_refused(make, words):
    with pytest.raises(errors.InvalidDescriptorError, match=words):
        make()


def test_onnx_defaults_match_onnx_runtime():
    pytest.importorskip("onnxruntime")
    x = tensor((2, 9, 4, 4), scale=60)
    np.testing.assert_allclose(lrn(x, **presets.onnx(5)), peers.onnx_runtime(5)(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "size", "divisor"),
    [("NCHW", 3, 9), ("CHW", 3, 9), ("NCW", 3, 3), ("NHC", 3, 3), ("NC", 3, 1), ("NCW", 4, 4)],
)
def test_onednn_divides_by_the_size_once_for_each_spatial_axis(layout, size, divisor):
    x, expected = np.full([1] * len(layout), 3, np.float32), 3 / (1 + 9 / divisor)
    given = {"local_size": size, "alpha": 1, "beta": 1, "k": 1, "algorithm": "lrn_within_channel"}
    found = lrn(x, **presets.onednn(**given), layout=layout, backend="numpy")
    assert found.item() == pytest.approx(expected)
    found = lrn(x, **presets.from_name("onednn", given, layout), backend="numpy")
    assert found.item() == pytest.approx(expected)


def test_tensorflow_takes_one_image_as_its_refusal_advises():
    image = tensor((4, 5, 7))
    with pytest.raises(errors.InvalidTensorError, match=r"HWC for one image.*presets.tensorflow"):
        lrn(image, **presets.tensorflow(2), backend="numpy")
    found = lrn(image, **presets.tensorflow(2, layout="HWC"), backend="numpy")
    expected = lrn(image[None], **presets.tensorflow(2), backend="numpy")[0]
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.slow
def test_the_manuals_keywords_beside_presets_pass_a_type_checker(tmp_path):
    pytest.importorskip("mypy")
    page = (ROOT / "docs/conventions.md").read_text(encoding="utf-8")
    calls = re.findall(r"^y = lrn\(.*", page, re.MULTILINE)
    assert len(calls) >= 4
    lines = [
        "from typing import Any",
        "from service import presets",
        "from service.kernels import lrn",
        "x: Any",
        *calls,
        'lrn(x, **presets.onednn(3, 1, 1, 1, "lrn_within_channel"), layout="NCW")',
        'lrn(x, **presets.caffe(), layout="NHWC")',
        'lrn(x, **presets.tensorflow(2), layout="HWC")  # this one is an error',
    ]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r":(\d+): error", printed) == [str(len(lines))], printed

"""The presets' arithmetic and refusals. tests/peers compares them with the frameworks."""

import numpy as np
import pytest

from benchmarks import peers
from service import errors, presets
from service.kernels import lrn
from tests.samples import tensor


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
            (3, 3, 1, 1, {"cross_channel": False}),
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
    ],
)
def test_what_cannot_be_expressed_is_refused(make, words):
    with pytest.raises(errors.InvalidDescriptorError, match=words):
        make()


def test_onnx_defaults_match_onnx_runtime():
    x = tensor((2, 9, 4, 4), scale=60)
    np.testing.assert_allclose(lrn(x, **presets.onnx(5)), peers.onnx_runtime(5)(x), rtol=1e-5)

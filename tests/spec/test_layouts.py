"""Arrays whose axes are any order of N, C, H and W, some left out."""

from itertools import permutations

import numpy as np
import pytest

from service import Client, errors
from service.kernels import lrn, lrn_grad
from tests import oracle
from tests.samples import REGIONS, STRONG, tensor

SIZES = {"N": 2, "C": 7, "H": 4, "W": 5}
LAYOUTS = [
    "".join(axes) for rank in (1, 2, 3, 4) for axes in permutations("NCHW", rank) if "C" in axes
]


def arranged(nchw, layout):
    return np.einsum(f"NCHW->{layout}", nchw).copy()


def nchw_tensor(layout):
    return tensor(tuple(size if axis in layout else 1 for axis, size in SIZES.items()))


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_every_layout_gives_the_nchw_result_with_its_own_axes(region):
    assert len(LAYOUTS) == 49
    for layout in LAYOUTS:
        x, options = nchw_tensor(layout), {"backend": "numpy", **STRONG, **region}
        expected = lrn(x, 3, **options)
        oracle.check(expected, x, 3, **STRONG, **region)
        found = lrn(arranged(x, layout), 3, layout=layout.lower(), **options)
        np.testing.assert_allclose(found, arranged(expected, layout), rtol=2e-6, strict=True)
        found = lrn_grad(*[arranged(x, layout)] * 2, 3, layout=layout, **options)
        expected = arranged(lrn_grad(x, x, 3, **options), layout)
        np.testing.assert_allclose(found, expected, rtol=2e-6, strict=True)


@pytest.mark.parametrize("layout", ["CHW", "HWC", "NCW", "HWCN", "C"])
def test_the_sdk_takes_any_layout(small_server, layout):
    x = nchw_tensor(layout)
    with Client(small_server.url) as client:
        found = client.lrn(arranged(x, layout), 3, layout=layout, **STRONG)
    expected = arranged(lrn(x, 3, backend="numpy", **STRONG), layout)
    np.testing.assert_allclose(found, expected, rtol=2e-6, strict=True)


def test_three_axes_need_a_layout_and_the_error_offers_both():
    with pytest.raises(errors.InvalidTensorError, match=r"CHW for one image, or NCW"):
        lrn(np.ones((2, 3, 4), np.float32), 3)


@pytest.mark.parametrize("layout", ["", "NHW", "NCCW", "NCL", 4, None])
def test_a_bad_layout_is_refused(layout):
    with pytest.raises(errors.InvalidDescriptorError, match="layout: expected C and any of"):
        lrn(np.ones((2, 3, 4), np.float32), 3, layout=layout)


def volumes(layout, memory):
    """An array with these axes, whose memory is in another order, and the same in 4-D."""
    x = tensor((2 if "N" in layout else 1, 7, 3, 4, 5))
    stored = np.einsum(f"NCDHW->{memory}", x).copy()
    return np.einsum(f"{memory}->{layout}", stored), x


@pytest.mark.parametrize(
    ("layout", "memory"),
    [("NCDHW", "NCDHW"), ("NCDHW", "NDHWC"), ("NCDHW", "WHDCN"), ("NDHWC",) * 2, ("CDHW",) * 2],
)
def test_a_depth_across_channels(small_server, layout, memory):
    x, ncdhw = volumes(layout, memory)
    options = {"layout": layout, **STRONG}
    with Client(small_server.url) as client:
        sent = client.lrn(x, 4, **options)
    out = np.zeros(x.shape, x.dtype)
    for found, gradient in [
        (sent, False),
        (lrn(x, 4, backend="numpy", **options), False),
        (lrn(x, 4, backend="numpy", out=out, **options), False),
        (lrn_grad(x, x, 4, backend="numpy", **options), True),
    ]:
        assert found.shape == x.shape
        found = np.einsum(f"{layout}->{'N' * ('N' in layout)}CDHW", found).reshape(ncdhw.shape)
        for at in range(3):
            image = ncdhw[:, :, at]
            oracle.check(found[:, :, at], image, 4, image if gradient else None, **STRONG)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": "NCHWD"}, "directly before H"),
        ({"layout": "NDDHC"}, "D once"),
        ({"layout": "NDHWX"}, "expected C and any of"),
        ({"layout": "NCDHW", "cross_channel": False}, "across channels"),
        ({"layout": "NCDHW", "cross_channel_region": "VOLUME"}, "across channels"),
        ({"layout": "NCDHW", "out": np.empty((2, 3, 4, 5, 6), "f4", "F")}, "out: expected D"),
        ({}, "NCDHW"),
    ],
)
def test_a_depth_that_cannot_work_is_refused(options, words):
    with pytest.raises(errors.LrnError, match=words):
        lrn(np.ones((2, 3, 4, 5, 6), np.float32), 3, backend="numpy", **options)

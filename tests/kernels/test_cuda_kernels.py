"""What only the CUDA kernels can get wrong. test_operator.py holds what every back end must do."""

from itertools import product

import numpy as np
import pytest

from service.kernels import lrn, lrn_grad
from service.spec.data_types import DataType
from tests import oracle
from tests.kernels.cuda_cases import NCHW, NHWC, Case, all_cases
from tests.samples import REGIONS

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("data_type", DataType)
every_region = pytest.mark.parametrize("region", REGIONS)
every_order = pytest.mark.parametrize("order", [NCHW, NHWC], ids=["nchw", "nhwc"])


@every_type
@every_region
def test_every_kind_of_kernel(data_type, region):
    for case in all_cases():
        if (case.data_type, case.region) == (data_type, region):
            case.check()


def assert_a_cut_changes_nothing(case, inputs, cuts):
    whole = case.run(inputs)
    for parts in zip(*(np.split(each, cuts) for each in (whole, *inputs)), strict=True):
        expected, *sources = parts
        assert case._replace(shape=expected.shape).run(sources).tobytes() == expected.tobytes(), (
            case
        )


@every_type
@every_region
@every_order
@pytest.mark.parametrize("size", [2, 5, 16, 40])
def test_cutting_a_batch_changes_no_bit(data_type, region, order, size):
    layers = [(63, 27, 27), (40, 13, 13), (24, 50, 46)]
    for layer, gradient in product(layers, (False, True)):
        case = Case((160, *layer), size, region, order, data_type, gradient)
        inputs = case.inputs()
        inputs[0][-1].flat[::5003] = 6e4 if data_type is DataType.FLOAT16 else 1e30
        assert_a_cut_changes_nothing(case, inputs, [1, 4, 159])


def test_a_batch_beyond_the_grids_height_gives_the_same_bits():
    case = Case((66000, 9, 9, 11), 7)
    assert_a_cut_changes_nothing(case, case.inputs(), [33001])


@pytest.mark.parametrize("beta", [2.5, 7.3, 11.9, -11.9])
def test_float32_hands_over_to_float64_with_no_gap(beta):
    # D^Beta runs through both ends of float32's range, and the result stays within it.
    log_d = np.linspace(-135, 135, 40000).reshape(1, 1, 200, 200) / beta
    for scale in (2.0**-20, 2.0**20):
        x = (scale * 2 ** (log_d / 2)).astype(np.float32)
        options = {"alpha": scale**-2, "beta": beta, "bias": 0}
        compared = oracle.check_in_range(lrn(x, 1, backend="cuda", **options), x, 1, **options)
        assert compared > x.size / 2


@pytest.mark.parametrize("size", [1, 3, 40])
def test_the_smallest_normal_result_is_not_flushed(size):
    x = np.full((1, 48, 3, 4), 2.0**-100, np.float32)
    # D^-Beta is 2^-26 but for rounding, which falls on both sides.
    for beta in np.linspace(0.7, 2, 40, dtype=np.float32).tolist():
        options = {"alpha": 0, "beta": beta, "bias": 2 ** (26 / beta)}
        np.testing.assert_allclose(lrn(x, size, backend="cuda", **options), 2.0**-126, 1e-5)
        np.testing.assert_allclose(lrn_grad(x, x, size, backend="cuda", **options), 2.0**-126, 1e-5)


@pytest.mark.slow
@every_region
@every_order
def test_offsets_beyond_an_int(region, order):
    import cupy

    case = Case((1, 63, 55, 55), 3, region, order, DataType.FLOAT16)
    (image,) = case.inputs()
    options = case.options | {"layout": "NCHW" if order == NCHW else "NHWC"}
    x = cupy.zeros((2**31 // image.size + 2, *image.transpose(order).shape[1:]), image.dtype)
    x[-1:] = cupy.asarray(image.transpose(order))
    for function, gradient in ((lrn, ()), (lrn_grad, (image,))):
        last = function(*[x] * (1 + len(gradient)), 3, **options)[-1:].get()
        oracle.check(last.transpose(np.argsort(order)), image, 3, *gradient, **case.options)


@pytest.mark.slow
@pytest.mark.parametrize(("gradient", "bytes_an_element"), [(False, 21), (True, 37)])
def test_the_general_paths_scratch_is_bounded(gradient, bytes_an_element):
    import cupy

    case = Case((1, 64, 32, 32), 40, "volume", data_type=DataType.FLOAT16)
    (image,) = case.inputs()
    x = cupy.tile(cupy.asarray(image), (5 * 2**27 // image.size + 1, 1, 1, 1))
    out, pool, used = cupy.empty_like(x), cupy.cuda.MemoryPool(), []

    def allocate(size):
        used.append(pool.used_bytes() + size)
        return pool.malloc(size)

    with cupy.cuda.using_allocator(allocate):
        (lrn_grad if gradient else lrn)(*[x] * (1 + gradient), 40, out=out, **case.options)
    assert 0 < max(used) <= bytes_an_element * 2**27
    for result in (out[:1], out[-1:]):
        oracle.check(result.get(), image, 40, *[image] * gradient, **case.options)

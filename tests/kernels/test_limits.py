"""The manual's figures for the kernels' arithmetic, and for the presets."""

import numpy as np
import pytest

from service import errors, presets
from service.kernels import lrn
from service.kernels.plan import make_plan
from service.spec.data_types import DataType
from service.spec.parameters import Parameters

ONES = np.ones((1, 8, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("type_name", "beta"), [("FLOAT32", 12), ("FLOAT16", 240), ("BFLOAT16", 1920)]
)
@pytest.mark.parametrize("gradient", [False, True])
def test_the_beta_beyond_which_the_arithmetic_is_float64(type_name, beta, gradient):
    most = beta - 2 if gradient else beta
    plans = [
        make_plan(Parameters(5, beta=each), ONES.shape, (0, 1, 2, 3), DataType[type_name], gradient)
        for each in (most, most + 0.1)
    ]
    assert [plan.needs_float64 for plan in plans] == [False, True]


def test_a_parameter_is_rounded_to_float32():
    # Unrounded, this Bias would take 3% off.
    result = lrn(ONES, 1, alpha=0, beta=1e6, bias=1 + 2**-25, backend="numpy")
    np.testing.assert_array_equal(result, ONES)


def test_the_back_end_counts_for_an_array_with_gaps_too():
    with pytest.raises(errors.BackendUnavailableError, match="expected one of"):
        lrn(ONES[..., ::2], 3, backend="other")


def test_k_is_1_by_default_in_pytorch_and_caffe():
    assert presets.pytorch(5)["bias"] == presets.caffe()["bias"] == 1


@pytest.mark.parametrize(("name", "least"), [("k", 1e-5), ("beta", 0.01)])
def test_the_least_that_cudnn_takes(name, least):
    presets.cudnn(**{name: least})
    with pytest.raises(errors.InvalidDescriptorError, match=f"{name}: "):
        presets.cudnn(**{name: 0.99 * least})

"""A result that is a normal number is right, however large or small the values on the way."""

from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest

from service.kernels import lrn, lrn_grad
from tests import oracle
from tests.cases import every_region, every_type, quick_and_slow
from tests.samples import DTYPES, REGIONS, channels_last


def column(values):
    return np.array(values, np.float32).reshape(1, -1, 1, 1)


def scattered(rng, shape, dtype, subnormal=True):
    """Magnitudes near one another or far apart, anywhere in the type's range, and often zeros."""
    info = ml_dtypes.finfo(dtype)
    lowest, highest = info.minexp - subnormal * info.nmant, info.maxexp - 0.01
    centre, spread = rng.uniform(lowest, highest), rng.choice([1, 8, 40, 300])
    exponents = rng.uniform(max(centre - spread, lowest), min(centre + spread, highest), shape)
    kept = rng.random(shape) < rng.choice([1, 0.5])
    return (rng.choice([-1, 1], shape) * 2**exponents * kept).astype(dtype)


def any_options(rng):
    return {
        "alpha": rng.choice([0, 1e-4, 1, 2 ** rng.uniform(-149, 127)], p=[0.1, 0.3, 0.3, 0.3]),
        "beta": rng.choice([0.75, 0.75, 0.5, 1, rng.uniform(0, 1), rng.uniform(-2, 3), 6, 14]),
        "bias": rng.choice([0, 1, 2 ** rng.uniform(-149, 127)]),
    }


@every_type
@every_region
@pytest.mark.parametrize("size", quick_and_slow([5], [2, 3, 19]))
def test_magnitudes_from_the_whole_range(backend, dtype, region, size):
    rng = np.random.default_rng([size, DTYPES.index(dtype), list(REGIONS.values()).index(region)])
    subnormal = backend != "cuda" or dtype == np.float16  # a GPU takes float32's for zero
    elements = forward = backward = 0
    for draw in range(48):
        shape = [(1, 24, 12, 12), (2, 21, 5, 7)][draw % 2]
        arrange = [np.asarray, channels_last][draw // 2 % 2]
        x, g = (arrange(scattered(rng, shape, dtype, subnormal)) for _ in range(2))
        options = any_options(rng) | region
        elements += x.size
        result = lrn(x, size, backend=backend, **options)
        forward += oracle.check_in_range(result, x, size, **options)
        result = lrn_grad(x, g, size, backend=backend, **options)
        backward += oracle.check_in_range(result, x, size, g, **options)
    assert min(forward, backward) > elements / 10


@pytest.mark.parametrize(
    ("x", "g", "options", "first"),
    [
        ([2e19], None, {}, 7.4767e-7),
        ([2e19], None, {"alpha": 0}, 2e19),
        ([1e-23] * 3, None, {"bias": 0}, 4.6386e14),
        ([1e-20] * 3, None, {"bias": 0}, 1.4669e13),
        ([1e19] * 5, [1] * 5, {}, -3.1275e-28),
        ([1e-30, 1e-6], [1, 1e30], {"bias": 0}, -5.0155e18),
    ],
)
def test_known_answers_at_the_ends_of_the_range(backend, x, g, options, first):
    x, g = column(x), g and column(g)
    function, inputs = (lrn, [x]) if g is None else (lrn_grad, [x, g])
    result = function(*inputs, 5, backend=backend, **options)
    assert result.flat[0] == pytest.approx(first, rel=1e-3, abs=0)
    oracle.check_in_range(result, x, 5, g, **options)


@every_region
@pytest.mark.parametrize("size", quick_and_slow([19], [3, 999]))
def test_a_sum_overflows_though_no_square_does(backend, region, size):
    x = np.full((1, 12, 12, 12), 1.5e19, np.float32)
    oracle.check(lrn(x, size, backend=backend, **region), x, size, **region)


def test_a_term_beyond_float64_times_zero_is_zero(backend):
    x, g = column([1e-37, 0, 1]), column([1, 1, 1])
    result = lrn_grad(x, g, 3, alpha=3, beta=6, bias=0, backend=backend)
    assert result.flat[1] == pytest.approx(1, rel=1e-5)


def test_the_oracle_agrees_with_decimal_arithmetic():
    """Decimals have 28 digits, and no exponent here is out of their range."""
    rng, compared = np.random.default_rng(0), 0
    for _ in range(300):
        x, g = (scattered(rng, (1, 6, 1, 1), np.float32) for _ in range(2))
        options = any_options(rng)
        alpha, beta, bias = (Decimal(float(np.float32(value))) for value in options.values())
        xs, gs = ([Decimal(float(value)) for value in each.flat] for each in (x, g))
        windows = [range(max(i - 1, 0), min(i + 2, 6)) for i in range(6)]
        d = [bias + alpha / 3 * sum(xs[j] ** 2 for j in window) for window in windows]
        if 0 in d:
            continue
        powers = [each**-beta for each in d]
        results = oracle.lrn(x, 3, **options).flat, oracle.lrn_grad(x, g, 3, **options).flat
        for i, window in enumerate(windows):
            pulls = [
                -2 * alpha * beta / 3 * xs[i] * gs[j] * xs[j] * powers[j] / d[j] for j in window
            ]
            sums = [xs[i] * powers[i]], [gs[i] * powers[i], *pulls]
            for result, terms in zip(results, sums, strict=True):
                magnitude = float(sum(map(abs, terms)))
                if magnitude < 1e50:
                    assert abs(result[i] - float(sum(terms))) <= 1e-12 * magnitude + 1e-60
                    compared += 1
    assert compared > 2000

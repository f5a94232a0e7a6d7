"""One suite for every back end, against the oracle."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.kernels import lrn, lrn_grad
from tests import oracle
from tests.cases import every_region, every_type, quick_and_slow
from tests.samples import DTYPES, REGIONS, STRONG, channels_last, tensor

every_layout = pytest.mark.parametrize("arrange", [np.asarray, channels_last], ids=["nchw", "nhwc"])


def check_both(backend, x, size, g=None, **options):
    """Check the operator and its gradient. The output starts as NaN, so a gap in it shows."""
    if g is None:
        g = np.empty_like(x)
        g[...] = tensor(x.shape, seed=7)
    out = np.full_like(g, np.nan)
    oracle.check(lrn(x, size, backend=backend, out=out, **options), x, size, **options)
    out[...] = np.nan
    oracle.check(lrn_grad(x, g, size, backend=backend, out=out, **options), x, size, g, **options)


@st.composite
def strided(draw, shape, dtype, broadcast):
    """A random tensor with permuted, padded, reversed and perhaps broadcast axes."""
    order = draw(st.permutations(range(4)))
    steps = draw(st.tuples(*[st.sampled_from([1, 1, 1, 1, 1, 2, -1] + [0] * broadcast)] * 4))
    sizes = [max(1, shape[axis] * abs(steps[axis])) for axis in order]
    base = tensor(sizes, dtype, draw(st.integers(0, 999))).transpose(np.argsort(order))
    view = base[tuple(slice(None, None, step or 1) for step in steps)]
    return np.broadcast_to(view, shape) if 0 in steps else view


@every_type
@settings(max_examples=100)
@given(
    data=st.data(),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 20), st.integers(1, 20)),
    size=st.integers(1, 12) | st.integers(13, 90) | st.just(2**32 - 1),
    region=st.sampled_from(list(REGIONS.values())),
    options=st.fixed_dictionaries(
        {
            "alpha": st.floats(0.1, 10),
            "beta": st.sampled_from([0.5, 0.75, 1.0]) | st.floats(-1, 2.5),
            "bias": st.floats(0.25, 3),
            "even_window": st.sampled_from(["AHEAD", "BEHIND"]),
        }
    ),
)
def test_any_shape_window_and_strides(backend, data, shape, dtype, size, region, options):
    options = options | region
    if size > 100:
        options["alpha"] *= 1e8
    x, g = (data.draw(strided(shape, dtype, broadcast=True)) for _ in range(2))
    out = data.draw(strided(shape, dtype, broadcast=False))
    oracle.check(lrn(x, size, backend=backend, **options), x, size, **options)
    oracle.check(lrn_grad(x, g, size, backend=backend, out=out, **options), x, size, g, **options)


AWKWARD = [
    (1, 1, 1, 1),
    (3, 2, 1, 1),
    (2, 33, 1, 3),
    (2, 3, 37, 1),
    (3, 17, 13, 13),
    (2, 40, 14, 10),
    (2, 56, 27, 27),
    (1, 19, 2, 301),
    (5, 7, 3, 2),
]
WINDOWS = [*range(1, 13), 16, 17, 24, 101]


def types_and_sizes():
    """A GPU has a kernel for each pair. On a CPU the type changes only the loads and stores."""
    for backend, dtype, size in product(("numpy", "numba", "cuda"), DTYPES, WINDOWS):
        if backend == "cuda" or dtype == np.float32 or size in (2, 5, 17):
            quick = dtype == np.float32 and size in (1, 2, 5, 16, 17)
            marks = [pytest.mark.gpu] * (backend == "cuda") + [pytest.mark.slow] * (not quick)
            yield pytest.param(backend, dtype, size, marks=marks)


@every_region
@every_layout
@pytest.mark.parametrize(("backend", "dtype", "size"), list(types_and_sizes()))
def test_every_window_on_awkward_shapes(backend, dtype, region, arrange, size):
    for shape in AWKWARD:
        for side in ["AHEAD", "BEHIND"][: 2 - size % 2]:
            x = arrange(tensor(shape, dtype))
            check_both(backend, x, size, **STRONG, **region, even_window=side)


@every_region
@every_layout
@pytest.mark.parametrize(
    ("shape", "size"),
    quick_and_slow(
        [((2, 96, 55, 55), 5), ((1, 2, 420, 500), 18)],
        [((1, 3, 301, 703), 4), ((1, 700, 20, 21), 3), ((1, 1300, 1, 300), 20)],
    ),
)
def test_tensors_of_many_tiles(backend, region, arrange, shape, size):
    check_both(backend, arrange(tensor(shape)), size, **STRONG | {"beta": 0.6}, **region)


@pytest.mark.parametrize("size", [129, 1000, 4001, 2**32 - 1])
@pytest.mark.parametrize("shape", [(2, 3000, 1, 1), (1, 2500, 1, 5)])
def test_long_windows(backend, shape, size):
    check_both(backend, tensor(shape), size, alpha=size / 100)


@pytest.mark.parametrize("size", [1_000_001, 2**32 - 1])
def test_a_million_terms_lose_no_accuracy(backend, size):
    x = np.full((1, 1_500_000, 1, 1), 0.1, np.float32)
    at = np.arange(x.size).reshape(x.shape)
    counts = np.minimum(at + size // 2, x.size - 1) - np.maximum(at - size // 2, 0) + 1
    expected = size / float(np.float32(0.1)) / counts
    oracle.assert_close(lrn(x, size, alpha=1, beta=1, bias=0, backend=backend), expected)


@every_type
@every_region
@every_layout
@pytest.mark.parametrize("size", [2, 5, 19])
@pytest.mark.parametrize("outlier", [1e4, np.inf, np.nan])
def test_an_outlier_affects_only_its_own_windows(backend, dtype, region, arrange, size, outlier):
    for shape in [(2, 48, 23, 23), (2, 45, 22, 22)]:
        x = tensor(shape, dtype)
        x[0, 0, 0, 0] = x[0, -1, -1, -1] = x[1, 20, 11, 0] = x[1, 15, 0, 5] = outlier
        check_both(backend, arrange(x), size, **STRONG, **region)


@every_region
@every_layout
@pytest.mark.parametrize("beta", [0.3, 0.75, 0.99])
@pytest.mark.parametrize("scale", [1e-17, 1e-9, 1e4, 1e11, 1e17])
def test_the_whole_float32_range(backend, region, arrange, beta, scale):
    for shape in [(2, 24, 11, 11), (1, 20, 4, 4)]:
        x = tensor(shape, scale=1)
        x = arrange((x + np.sign(x)) * np.float32(scale))
        g = arrange(np.sign(tensor(shape, seed=3)) * 1000)  # keeps every result a normal number
        check_both(backend, x, 3, g, alpha=1, beta=beta, bias=0, **region)


@pytest.mark.parametrize(("beta", "scale"), [(1.9, 5e9), (3.7, 6e4), (-1.9, 3e7), (1, 1e19)])
def test_powers_near_the_end_of_the_range(backend, beta, scale):
    x = np.random.default_rng(0).uniform(0.8, 1, (2, 9, 12, 12)).astype(np.float32) * np.float32(
        scale
    )
    options = {"alpha": 3, "beta": beta, "bias": 1}
    oracle.check(lrn(x, 3, backend=backend, **options), x, 3, **options)


@every_type
@every_region
@pytest.mark.parametrize("beta", [5, 11.9, -11.9, 40, 190, 3000, -1e5])
def test_a_large_beta_does_not_magnify_rounding(backend, dtype, region, beta):
    x = tensor((2, 20, 12, 12), dtype, scale=1)
    check_both(backend, x, 5, alpha=0.1 / abs(beta), beta=beta, **region)


@every_type
@every_layout
@pytest.mark.parametrize("size", [2, 5, 9])
def test_a_large_beta_on_awkward_shapes(backend, dtype, arrange, size):
    for shape in AWKWARD:
        x = arrange(tensor(shape, dtype, scale=1))
        check_both(backend, x, size, alpha=1e-3, beta=400)


@every_layout
@pytest.mark.parametrize("beta", [13, -13, 100, 250, -250, 1e4, 1e6])
@pytest.mark.parametrize("side", [40, 41])
def test_a_large_beta_over_the_whole_range_of_the_power(backend, arrange, beta, side):
    # D^Beta runs from near float32's smallest normal number to near its largest.
    d = 2 ** (np.linspace(-125.9, 127.9, side * side) / beta)
    x = np.tile(256 * np.sqrt(d).reshape(side, side), (1, 48, 1, 1)).astype(np.float32)
    options = {"alpha": 256**-2, "beta": beta, "bias": 0}
    result = lrn(arrange(x), 3, backend=backend, **options)
    # The outer channels have a smaller D, whose power is out of range.
    oracle.assert_close(result[:, 1:-1], oracle.lrn(x, 3, **options)[:, 1:-1])


def test_a_scale_below_float32s_range(backend):
    check_both(backend, tensor((1, 6, 3, 3), scale=1e17), 2**32 - 1, alpha=1e-33, bias=1e-8)


@pytest.mark.slow
@every_region
@every_layout
@pytest.mark.parametrize("value", [300, 65504, 6e-8])
def test_float16_is_computed_in_float32(backend, region, arrange, value):
    x = arrange(np.full((1, 8, 12, 12), value, np.float16))
    check_both(backend, x, 5, **region)
    check_both(backend, x, 5, alpha=1, beta=0.5, bias=0, **region)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, 256, 256)
    oracle.check(lrn(x, 1, beta=0.3, backend=backend), x, 1, beta=0.3)


@every_type
@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (0, {"bias": 0}, np.nan),
        (0, {"bias": 0, "beta": 0.6}, np.nan),
        (2, {"alpha": 0, "bias": 0, "beta": 0.6}, np.inf),
        (2, {"alpha": 0, "bias": -4, "beta": 0.75}, np.nan),
        (2, {"alpha": 0, "bias": -4, "beta": 0.5}, np.nan),
        (2, {"alpha": 0, "bias": -4, "beta": 1}, -0.5),
        (2, {"alpha": 0, "bias": -4, "beta": 2}, 0.125),
        (2, {"alpha": -6, "bias": 0, "beta": 3}, -2 / 16**3),
        (0, {"bias": 0, "beta": 0}, 0),
        (np.inf, {"beta": 0}, np.inf),
    ],
)
def test_outside_the_accurate_range(backend, dtype, value, options, expected):
    x = np.full((1, 2, 12, 12), value, dtype)
    oracle.assert_close(lrn(x, 3, backend=backend, **options), np.full(x.shape, float(expected)))


@every_region
@pytest.mark.parametrize("side", ["AHEAD", "BEHIND"])
@pytest.mark.parametrize("size", [3, 4])
def test_the_gradient_matches_finite_differences(backend, region, side, size):
    options = STRONG | region | {"even_window": side}
    x, g = tensor((1, 5, 4, 4)), tensor((1, 5, 4, 4), seed=1)
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape[1:])
    change = oracle.lrn(x + steps, size, **options) - oracle.lrn(x - steps, size, **options)
    slopes = (change * g).sum(axis=(1, 2, 3)).reshape(x.shape) / 2e-5
    np.testing.assert_allclose(lrn_grad(x, g, size, backend=backend, **options), slopes, atol=2e-6)


@every_region
def test_concurrent_calls_give_the_same_bytes(backend, region):
    x = tensor((8, 64, 47, 47))
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda _: lrn(x, 5, beta=0.6, backend=backend, **region), range(12))
        assert len({result.tobytes() for result in results}) == 1

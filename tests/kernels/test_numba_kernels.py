"""What only the Numba kernels have: raw pointers, shares for threads, and a processor to target."""

import ctypes
import mmap
import os
import platform
import subprocess
import sys
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from service.kernels import lrn, lrn_grad
from service.kernels.numba import arithmetic, memory, passes, processor, simd
from service.kernels.numba.backend import NumbaBackend
from service.kernels.plan import _ALLOWED_ROUNDINGS, make_plan
from service.spec.data_types import DataType, data_type_of
from service.spec.parameters import Parameters
from tests import oracle
from tests.cases import every_region, every_type
from tests.samples import REGIONS, STRONG, tensor
from tests.servers import ROOT

every_direction = pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])


def plan_for(x, size, gradient, **options):
    parameters = Parameters(size, **options)
    return make_plan(parameters, x.shape, (0, 1, 2, 3), data_type_of(x.dtype), gradient)


def run_in_shares(plan, inputs, out, shares):
    """Every pass, with the last share first, so that one that writes past its end shows."""
    for each in passes.passes_for(plan):
        each.kernel.compile()
        count = min(shares, each.units)
        for share in reversed(range(count)):
            each.run((*inputs, out), share, count)


def fenced(values, at_end):
    """A copy that touches a page which cannot be read or written."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (values.nbytes // page + 3) * page), np.uint8)
    for fence in (pages[:page], pages[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    start = len(pages) - page - values.nbytes if at_end else page
    copy = pages[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.skipif(os.name == "nt", reason="needs mprotect")
@every_type
@every_direction
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_the_arrays_is_touched(dtype, gradient, at_end):
    rng = np.random.default_rng(0)
    for draw in range(150):
        shape = tuple(map(int, rng.integers(1, [3, 24, 14, 14])))
        size = int(rng.choice([1, 2, 3, 5, 16, 19]))
        options = STRONG | list(REGIONS.values())[draw % 3]
        x, g, out = (fenced(tensor(shape, dtype, seed), at_end) for seed in range(3))
        run_in_shares(plan_for(x, size, gradient, **options), [x, g][: 1 + gradient], out, 3)
        oracle.check(out, x, size, g if gradient else None, **options)


@every_type
@every_direction
@pytest.mark.parametrize(
    ("shape", "size", "region"),
    [
        ((2, 40, 13, 13), 5, "channels"),
        ((300, 63, 1, 1), 4, "channels"),
        ((1, 7, 150, 131), 5, "channels"),  # rows long enough for strips
        ((2, 30, 23, 23), 3, "volume"),
    ],
)
def test_the_bytes_do_not_depend_on_threads_alignment_or_cache(
    monkeypatch, request, dtype, gradient, shape, size, region
):
    request.addfinalizer(passes.passes_for.cache_clear)
    x, g, options = tensor(shape, dtype), tensor(shape, dtype, 1), STRONG | REGIONS[region]
    plan, results = plan_for(x, size, gradient, **options), set()
    for shares, offset, past_cache_from in [
        (1, 0, 1 << 30),
        (2, 1, 0),
        (7, 19, 0),
        (5, 8, 1 << 30),
    ]:
        monkeypatch.setattr(passes, "_MIN_BYTES_PAST_CACHE", past_cache_from)
        passes.passes_for.cache_clear()
        out = np.zeros(x.size + offset, dtype)[offset:].reshape(shape)
        run_in_shares(plan, [x, g][: 1 + gradient], out, shares)
        results.add(out.tobytes())
    assert len(results) == 1
    oracle.check(out, x, size, g if gradient else None, **options)


@every_direction
@every_region
@pytest.mark.parametrize("options", [{}, STRONG, {"alpha": 0}, {"beta": 0.6, "bias": 1e-6}])
def test_ordinary_data_needs_no_second_pass(gradient, region, options):
    x, g = (np.maximum(tensor((2, 20, 13, 13), seed=seed), 0) for seed in range(2))
    x[0, :8] = 0
    first, _ = passes.passes_for(plan_for(x, 5, gradient, **options, **region))
    first.kernel.compile()
    operands = [*[x, g * np.float32(1e-8)][: 1 + gradient], np.empty_like(x)]
    assert first.run(operands, 0, 1)
    x[1, 10, 6, 6] = 1e30
    assert not first.run(operands, 0, 1)


def test_a_call_waits_for_the_repair_to_compile_only_if_it_needs_one(monkeypatch):
    x, compiled = tensor((2, 20, 13, 13)), []
    lrn(x, 5, backend="numba")  # so that the self-test is over
    first, repair = (each.kernel for each in passes.passes_for(plan_for(x, 5, False)))
    compile_kernel = type(first).compile
    monkeypatch.setattr(
        type(first), "compile", lambda it: compiled.append(it) or compile_kernel(it)
    )
    lrn(x, 5, backend="numba")
    assert repair not in compiled
    x[1, 10, 6, 6] = 1e30
    oracle.check(lrn(x, 5, backend="numba"), x, 5)
    assert repair in compiled


@pytest.mark.parametrize("image", [0, -1])
def test_a_repair_in_any_thread_changes_only_its_own_windows(image):
    x, g = tensor((8, 64, 47, 47)), tensor((8, 64, 47, 47), seed=1)
    before = lrn(x, 5, backend="numba"), lrn_grad(x, g, 5, backend="numba")
    x[image, 30, 9, 9] = 2e19
    after = lrn(x, 5, backend="numba"), lrn_grad(x, g, 5, backend="numba")
    for old, new, given in zip(before, after, (None, g), strict=True):
        oracle.check(new[[image]], x[[image]], 5, None if given is None else given[[image]])
        old[image, 26:35, 9, 9] = new[image, 26:35, 9, 9]
        assert old.tobytes() == new.tobytes()


def test_the_gradient_of_planes_too_large_for_the_ring():
    x, g = tensor((1, 4, 600, 600)), tensor((1, 4, 600, 600), seed=1)
    oracle.check(lrn_grad(x, g, 5, backend="numba", **STRONG), x, 5, g, **STRONG)


def test_shapes_and_parameters_share_their_kernels():
    keys = {
        NumbaBackend().kernel_key(make_plan(parameters, shape, order, DataType.FLOAT32, False))
        for parameters in (Parameters(2), Parameters(5, beta=0.6), Parameters(16, bias=0))
        for shape in ((1, 3, 2, 2), (64, 96, 55, 55))
        for order in ((0, 1, 2, 3), (0, 2, 3, 1))
    }
    assert len(keys) == 1


def first_pass(x, size, g=None, **options):
    """The float32 kernel's own result, which is NaN where it leaves the work to float64."""
    out = np.empty_like(x)
    first = passes.passes_for(plan_for(x, size, g is not None, **options))[0]
    first.kernel.compile()
    first.run((x, out) if g is None else (x, g, out), 0, 1)
    return out


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_on_any_processor_the_power_leaves_room_for_the_sums_rounding(beta):
    """plan.py gives 7.2e-6 of the promised 1e-5 to the sum. The power must fit in the rest."""
    bits = np.arange(0x1A000000, 0x5F800000, 1021, np.uint32)  # D from 2^-150 to 2^128
    x, options = bits.view(np.float32).reshape(1, 1, 1, -1), {"alpha": 1, "beta": beta, "bias": 0}
    result, d = first_pass(x, 1, **options), x.astype(np.float64) ** 2
    kept = ~np.isnan(result)
    assert kept[(d > 2.0**-101) & (d < 2.0**124)].all()
    assert not kept[(d < 2.0**-103) | (d > 2.0**126)].any()
    np.testing.assert_allclose(result[kept], oracle.lrn(x, 1, **options)[kept], rtol=1e-6)


@simd.entry_point
def replace_by_powers(address, count, constants):
    values = memory.pointer(address, np.float32(0))
    for at in range(0, count, simd.LANES):
        d = memory.load(values, at, simd.LANES)
        memory.store(values, at, arithmetic.inverse_power(d, simd.LANES, constants)[0], simd.LANES)


def constants_and_room(data_type, beta):
    """The constants that make D the sum itself, and the relative error that its power may have.

    Rounding the result takes half of the 1 ulp, and plan.py gives part of the rest to the sum.
    """
    parameters = Parameters(1, alpha=1, beta=beta, bias=0)
    plan = make_plan(parameters, (1, 1, 1, 1), (0, 1, 2, 3), data_type, False)
    half_ulp = 2.0 ** -(ml_dtypes.finfo(data_type.dtype).nmant + 2)
    return arithmetic.Constants.of(plan), half_ulp - _ALLOWED_ROUNDINGS[data_type] * 2.0**-24


short_types = pytest.mark.parametrize("data_type", [DataType.FLOAT16, DataType.BFLOAT16])
LARGEST_SHORT_BETA = arithmetic.MAX_BETA_FOR_SHORT_POLYNOMIALS


@short_types
@pytest.mark.parametrize("beta", [0.75, 0.6, LARGEST_SHORT_BETA, -LARGEST_SHORT_BETA])
def test_on_any_processor_the_short_powers_keep_1_ulp_for_every_d(data_type, beta):
    """This takes 8,192 values from each power of two. With EVERY_D=1 it takes every float32."""
    constants, room = constants_and_room(data_type, beta)
    count = 1 << (23 if os.environ.get("EVERY_D") else 13)
    mantissas = np.linspace(1, 2, count, endpoint=False, dtype=np.float32)
    exact, worst = mantissas.astype(np.float64) ** constants.beta, 0
    for exponent in range(-126, 128):
        values = mantissas * np.float32(2.0**exponent)
        kept = (values > np.float32(constants.lowest)) & (values < np.float32(constants.highest))
        replace_by_powers(values.ctypes.data, count, constants)
        assert np.array_equal(np.isnan(values), ~kept)  # a NaN leaves the element to float64
        if kept.any():
            ratios, scale = values * exact, 2.0 ** (exponent * constants.beta)
            worst = max(worst, np.nanmax(ratios) * scale - 1, 1 - np.nanmin(ratios) * scale)
    print(f"{data_type.name}, Beta {beta}: {worst:.2e} of {room:.2e}")
    assert 0 < worst < room


@short_types
def test_the_short_polynomials_keep_1_ulp_for_every_beta_that_gets_them(data_type):
    """The worst errors of all the steps fit even if they meet in one element."""
    constants, room = constants_and_room(data_type, LARGEST_SHORT_BETA)
    t, fraction = np.linspace(0.5**0.5 - 1, 2**0.5 - 1, 100_000), np.linspace(-0.5, 0.5, 100_000)
    log_error = np.abs(t * np.polyval(constants.log2, t) - np.log2(1 + t)).max()
    exp_error = np.abs(np.polyval(constants.exp2, fraction) / np.exp2(fraction) - 1).max()
    roundings = (128 + 20) * 2.0**-24  # of an exponent of up to 128, and within the polynomials
    assert np.log(2) * LARGEST_SHORT_BETA * log_error + exp_error + roundings < room
    larger, _ = constants_and_room(data_type, LARGEST_SHORT_BETA + 0.01)
    assert len(larger.log2) > len(constants.log2)


@pytest.mark.parametrize("beta", [0.75, 0.1, 3])
def test_a_term_that_underflows_does_not_spoil_a_large_neighbours_gradient(beta):
    """Only the first channel has a gradient, so the second one's result is its x times one term."""
    rng = np.random.default_rng(0)
    x, g = np.zeros((2, 1, 2, 1, 100_000), np.float32)
    for values, low, high in [(x[0, 0], -149, 0), (x[0, 1], -20, 45), (g[0, 0], -149, 60)]:
        values[...] = np.exp2(rng.uniform(low, high, values.shape))
    for alpha, bias in [(1e-4, 1), (1e-12, 1), (3, 1e-8)]:
        options = {"alpha": alpha, "beta": beta, "bias": bias}
        result = lrn_grad(x, g, 3, backend="numba", **options)
        assert oracle.check_in_range(result, x, 3, g, **options) > 10_000


@pytest.mark.skipif(os.name == "nt", reason="needs mprotect")
def test_on_any_processor_the_edges_are_right():
    for shape, size in product([(2, 9, 5, 7), (3, 50, 1, 1), (1, 6, 13, 13)], [2, 5, 16]):
        x = fenced(tensor(shape), at_end=size == 5)
        oracle.check(first_pass(x, size, **STRONG), x, size, **STRONG)


@pytest.mark.slow
def test_on_any_processor_every_float16_value_is_converted():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 1, 256, 256)
    if processor.CONVERTS_FLOAT16:
        result = first_pass(x, 1, beta=0.3)
    else:
        NumbaBackend().compute(Parameters(1, beta=0.3), [x], result := np.empty_like(x))
    oracle.check(result, x, 1, beta=0.3)


@pytest.mark.slow
@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="names x86 processors"
)
@pytest.mark.parametrize(
    "name",
    [
        "generic",  # no F16C, and the arithmetic of Arm
        "ivybridge",  # AVX, but no FMA
        *["haswell"] * (not processor.IS_AVX_256),
    ],
)
def test_other_processors(name):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--slow", __file__, "-k", "on_any_processor"],
        cwd=ROOT,
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
        text=True,
    )
    assert (run.returncode, "12 passed" in run.stdout) == (0, True), run.stdout + run.stderr

"""The operator's arithmetic on one vector, in float32 or in float64.

The float32 code gives NaN wherever it cannot keep the accuracy bound. The NaN reaches exactly the
outputs that depend on that value. The back end then repairs those outputs: it computes them again
in float64, whose range is enough for any D.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types

from service.kernels.numba import avx
from service.kernels.numba.processor import HAS_AVX, IS_AVX512
from service.kernels.numba.simd import (
    LANES,
    Vector,
    all_lanes,
    all_of_first,
    clamp,
    convert,
    filled,
    fma,
    inlined,
    is_finite,
    magnitude,
    polynomial,
    reinterpret,
    select_by_types,
    where,
)
from service.kernels.plan import LARGEST_POWER, LARGEST_TERM, Plan
from service.spec.data_types import DataType

Polynomial: TypeAlias = tuple[float, ...]


def _fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> Polynomial:
    """Near-minimax coefficients, highest power first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return tuple(map(float, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def _fit_log2(degree: int) -> Polynomial:
    """Approximate log2(1 + t) / t, so that the logarithm of 1 is exactly 0."""
    return _fit(lambda t: np.log2(1 + t) / t, 0.5**0.5 - 1, 2**0.5 - 1, degree)


def _fit_exp2(degree: int) -> Polynomial:
    """Approximate 2^t from -0.5 to 0.5, with exactly 1 at 0. The degree must be even."""
    return (*_fit(lambda t: np.expm1(t * np.log(2)) / t, -0.5, 0.5, degree - 1), 1.0)


_LOG2, _LOG2_FLOAT64, _EXP2 = _fit_log2(7), _fit_log2(11), _fit_exp2(6)
_INVERSE_FOURTH_ROOT_BITS = 0x4F58CAE5
_SQRT_HALF_BITS, _SQRT_HALF_BITS_FLOAT64 = 0x3F3504F3, 0x3FE6A09E667F3BCD
# Adding one of these rounds a float to a whole number, and leaves that number in the low bits.
_ROUNDER, _ROUNDER_FLOAT64 = 1.5 * 2**23, 1.5 * 2**52
_LARGEST_EXPONENT = math.log2(LARGEST_POWER)
# In float32, scale the gradient's terms up by this factor before summing them. A term that still
# underflows is then too small to matter. Overflow needs no test, because it shows in the result.
_TERM_SCALE = 2.0**48

# For Beta 0.75, a rough D^-0.25 is cubed, and a polynomial in its error corrects that.
# The three corrections are for float32, float16 and bfloat16.
_CORRECTIONS: tuple[Polynomial, ...]
if HAS_AVX:
    # These are the first terms of the Taylor series of (1 + t)^-0.75.
    _NONE, _LINEAR, _QUADRATIC = (1.0,), (-0.75, 1.0), (21 / 32, -0.75, 1.0)
    _CORRECTIONS = (_LINEAR, _NONE, _NONE) if IS_AVX512 else (_QUADRATIC, _LINEAR, _NONE)

    @inlined
    def _power_minus_three_quarters(d: Vector, correction: Polynomial) -> Vector:
        inverse_root = avx.rough_inverse_sqrt(d)
        if len(correction) == 1:  # with no correction, this product has the smaller error
            return inverse_root * avx.rough_inverse_sqrt(d * inverse_root)
        return _corrected_cube(inverse_root * avx.rough_inverse_sqrt(inverse_root), d, correction)

    @inlined
    def _surely_in_range(d: Vector, count: int, c: "Constants") -> Any:
        """Compare D's bits as unsigned integers. Positive floats sort before NaN and negatives."""
        low = reinterpret(filled(np.float32(c.lowest))) + 1
        high = reinterpret(filled(np.float32(c.highest)))
        return avx.all_below(reinterpret(d) - low, where(high > low, high - low, 0))

else:
    _CORRECTIONS = tuple(_fit(lambda t: (1 + t) ** -0.75, -0.16, 0.16, n) for n in (6, 3, 3))

    @inlined
    def _power_minus_three_quarters(d: Vector, correction: Polynomial) -> Vector:
        # A float's bits approximate its logarithm, so this gives D^-0.25 to within 4%.
        root = reinterpret(_INVERSE_FOURTH_ROOT_BITS - (reinterpret(d) >> 2))
        return _corrected_cube(root, d, correction)

    @inlined
    def _surely_in_range(d: Vector, count: int, c: "Constants") -> Any:
        return all_of_first(count, (d > c.lowest) & (d < c.highest))


@inlined
def _corrected_cube(root: Vector, d: Vector, correction: Polynomial) -> Vector:
    square = root * root
    return square * root * polynomial(correction, fma(d * square, square, -1))


# The 16-bit types need only be accurate to 1 ulp, so they use shorter polynomials. Beta multiplies
# the logarithm's error, so above this Beta they use float32's polynomials instead.
MAX_BETA_FOR_SHORT_POLYNOMIALS = 2
_POLYNOMIALS = {
    DataType.FLOAT32: (_CORRECTIONS[0], _LOG2, _EXP2),
    DataType.FLOAT16: (_CORRECTIONS[1], _fit_log2(4), _fit_exp2(4)),
    DataType.BFLOAT16: (_CORRECTIONS[2], _fit_log2(3), _fit_exp2(4)),
}


class Constants(NamedTuple):
    scale: float
    beta: float
    bias: float
    slope: float  # the plan's slope, negated
    lowest: float  # the range of D for float32
    highest: float
    power_of_zero: float
    sign_if_negative: float  # of the power of a negative D: 1, -1 or NaN
    beta_is_three_quarters: bool
    # The polynomials are arguments so that they stay in registers. LLVM would reload literals for
    # every vector. Their lengths are part of a kernel's signature, so testing a length is free.
    three_quarters: Polynomial
    log2: Polynomial
    exp2: Polynomial

    @classmethod
    def of(cls, plan: Plan) -> "Constants":
        lowest, highest = plan.float32_range
        if plan.gradient and plan.slope:
            # A term's underflow error is multiplied by at most the sum of squares, which is below
            # D / scale. Limit D so that a whole region's error stays under the result's last bit.
            highest = min(highest, plan.scale * _TERM_SCALE / plan.region_size)
        may_be_short = abs(plan.beta) <= MAX_BETA_FOR_SHORT_POLYNOMIALS
        three_quarters, log2, exp2 = _POLYNOMIALS[
            plan.data_type if may_be_short else DataType.FLOAT32
        ]
        return cls(
            plan.scale,
            plan.beta,
            plan.bias,
            -plan.slope,
            lowest,
            highest,
            power_of_zero=math.inf if plan.beta > 0 else 0.0,
            sign_if_negative={0.0: 1.0, 1.0: -1.0}.get(plan.beta % 2, math.nan),
            beta_is_three_quarters=plan.beta == 0.75,
            three_quarters=three_quarters,
            log2=log2,
            exp2=exp2,
        )


def _in_float32(sums: Any, *_: Any) -> bool:
    return bool(sums.dtype == types.float32)


@inlined
def _any_power(d: Vector, c: Constants) -> Vector:
    """Compute D^-Beta as 2^(-Beta * log2(D))."""
    # D = (1 + t) * 2^exponent, with t near 0.
    exponent = (reinterpret(d) - _SQRT_HALF_BITS) >> 23
    t = reinterpret(reinterpret(d) - (exponent << 23)) - 1
    minus_beta, whole_log = filled(np.float32(-c.beta)), convert(exponent, d)
    if len(c.log2) < len(_LOG2):  # for a 16-bit result, the logarithm may be rounded to float32
        log = fma(t, polynomial(c.log2, t), whole_log)
        rounded = fma(log, minus_beta, _ROUNDER)
        fraction = fma(log, minus_beta, _ROUNDER - rounded)
    else:
        # Split off Beta's top 12 bits. Their product with the exponent is exact, so a large D
        # loses no accuracy.
        high = reinterpret(reinterpret(minus_beta) & -4096)
        rest = fma(minus_beta * t, polynomial(c.log2, t), (minus_beta - high) * whole_log)
        rounded = fma(high, whole_log, rest) + _ROUNDER
        fraction = fma(high, whole_log, _ROUNDER - rounded) + rest
    return reinterpret(reinterpret(polynomial(c.exp2, fraction)) + (reinterpret(rounded) << 23))


def _inverse_power_float32(sums: Vector, count: int, c: Constants) -> tuple[Vector, bool]:
    d = fma(sums, c.scale, c.bias)
    power = (
        _power_minus_three_quarters(d, c.three_quarters)
        if c.beta_is_three_quarters
        else _any_power(d, c)
    )
    if _surely_in_range(d, count, c):
        return power, True
    in_range = (d > c.lowest) & (d < c.highest)
    return where(in_range, power, np.nan), all_of_first(count, in_range)


def _inverse_power_float64(sums: Vector, count: int, c: Constants) -> tuple[Vector, bool]:
    d = fma(sums, c.scale, c.bias)
    size = magnitude(d)
    bits = reinterpret(size)
    exponent = (bits - _SQRT_HALF_BITS_FLOAT64) >> 52
    t = reinterpret(bits - (exponent << 52)) - 1
    log = fma(t, polynomial(_LOG2_FLOAT64, t), convert(exponent, d)) * -c.beta
    log = clamp(log, _LARGEST_EXPONENT)
    rounded = log + _ROUNDER_FLOAT64
    fraction = log - (rounded - _ROUNDER_FLOAT64)
    power = reinterpret(reinterpret(polynomial(_EXP2, fraction)) + (reinterpret(rounded) << 52))
    if not all_lanes((d > 0) & (d < np.inf)):
        power = where(d < 0, power * c.sign_if_negative, power)
        power = where(size == np.inf, 1 / c.power_of_zero, power)
        power = where(d == 0, c.power_of_zero, where(d != d, d, power))
    return power, True


# Returns (Bias + scale * sums)^-Beta, and whether its first `count` lanes need no repair.
inverse_power = select_by_types(_in_float32, _inverse_power_float32, _inverse_power_float64)


def _term_float32(sums: Vector, power: Vector, x: Vector, g: Vector, c: Constants) -> Vector:
    return x * (g * (power * (c.slope * _TERM_SCALE / fma(sums, c.scale, c.bias))))


def _term_float64(sums: Vector, power: Vector, x: Vector, g: Vector, c: Constants) -> Vector:
    ratio = g * x * c.slope / fma(sums, c.scale, c.bias)
    term = ratio * power
    return where(magnitude(ratio) < np.inf, clamp(term, LARGEST_TERM), term)


# Returns slope * g * x / D^(Beta + 1), given D^-Beta. In float32 it is multiplied by _TERM_SCALE.
gradient_term = select_by_types(_in_float32, _term_float32, _term_float64)


def _result_float32(terms: Vector, x: Vector, lead: Vector, count: int) -> tuple[Vector, bool]:
    result = fma(x * terms, 1 / _TERM_SCALE, lead)
    if HAS_AVX and count >= LANES:
        infinity = reinterpret(filled(np.float32(np.inf)))
        return result, avx.all_below(reinterpret(magnitude(result)), infinity)
    return result, is_finite(result, count)


def _result_float64(terms: Vector, x: Vector, lead: Vector, count: int) -> tuple[Vector, bool]:
    return fma(x, terms, lead), True


# Returns lead + x * a region's sum of terms, and whether its first `count` lanes need no repair.
# The lead is the gradient's leading part, g / D^Beta.
gradient_result = select_by_types(_in_float32, _result_float32, _result_float64)

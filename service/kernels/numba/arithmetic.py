"""The operator's arithmetic on one vector, in float32 or in float64.

Float32 gives NaN wherever it cannot keep the accuracy bound. The NaN reaches exactly the outputs
that depend on that value, and the back end computes those again in float64, which holds any D.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from service.kernels.numba import avx
from service.kernels.numba.processor import IS_AVX
from service.kernels.numba.simd import (
    Vector,
    all_lanes,
    all_of_first,
    by_types,
    clamp,
    convert,
    filled,
    fma,
    inlined,
    magnitude,
    polynomial,
    reinterpret,
    where,
)
from service.kernels.plan import LARGEST_POWER, LARGEST_TERM, Plan


def _fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> tuple[float, ...]:
    """Near-minimax coefficients, highest power first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return tuple(map(float, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


_LOG2, _LOG2_FLOAT64 = (
    _fit(lambda t: np.log2(1 + t) / t, 0.5**0.5 - 1, 2**0.5 - 1, degree) for degree in (7, 11)
)
_EXP2 = (*_fit(lambda t: np.expm1(t * np.log(2)) / t, -0.5, 0.5, 5), 1.0)
_INVERSE_FOURTH_ROOT_BITS = 0x4F58CAE5
_SQRT_HALF_BITS, _SQRT_HALF_BITS_FLOAT64 = 0x3F3504F3, 0x3FE6A09E667F3BCD
# Adding one of these rounds a float to a whole number, and leaves that number in the low bits.
_ROUNDER, _ROUNDER_FLOAT64 = 1.5 * 2**23, 1.5 * 2**52
_LARGEST_EXPONENT = math.log2(LARGEST_POWER)

# For Beta 0.75, a rough D^-0.25 is cubed, and a polynomial in its error corrects that.
if IS_AVX:
    _THREE_QUARTERS: tuple[float, ...] = (21 / 32, -0.75, 1.0)  # Taylor's, of (1 + t)^-0.75

    @inlined
    def _rough_inverse_fourth_root(d: Vector) -> Vector:
        """To within 0.06%."""
        inverse_root = avx.rough_inverse_sqrt(d)
        return inverse_root * avx.rough_inverse_sqrt(inverse_root)

    @inlined
    def _surely_in_range(d: Vector, count: int, c: "Constants") -> Any:
        """Positive floats are ordered as their bits are. A NaN or a negative D has larger ones."""
        low = reinterpret(filled(np.float32(c.lowest))) + 1
        high = reinterpret(filled(np.float32(c.highest)))
        return avx.all_below(reinterpret(d) - low, where(high > low, high - low, 0))

else:
    _THREE_QUARTERS = _fit(lambda t: (1 + t) ** -0.75, -0.16, 0.16, 6)

    @inlined
    def _rough_inverse_fourth_root(d: Vector) -> Vector:
        """To within 4%, since a float's bits are nearly its logarithm."""
        return reinterpret(_INVERSE_FOURTH_ROOT_BITS - (reinterpret(d) >> 2))

    @inlined
    def _surely_in_range(d: Vector, count: int, c: "Constants") -> Any:
        return all_of_first(count, (d > c.lowest) & (d < c.highest))


class Constants(NamedTuple):
    scale: float
    beta: float
    bias: float
    slope: float
    lowest: float  # the range of D for float32
    highest: float
    smallest_term: float  # below this, a term of the gradient has lost bits in float32
    power_of_zero: float
    sign_if_negative: float  # of the power of a negative D: 1, -1 or NaN
    usual_beta: bool
    # As arguments these stay in registers. As literals, LLVM would load them for every vector.
    three_quarters: tuple[float, ...] = _THREE_QUARTERS
    log2: tuple[float, ...] = _LOG2
    exp2: tuple[float, ...] = _EXP2

    @classmethod
    def of(cls, plan: Plan) -> "Constants":
        return cls(
            plan.scale,
            plan.beta,
            plan.bias,
            -plan.slope,
            *plan.float32_range,
            smallest_term=2.0**-126 if plan.slope else 0.0,
            power_of_zero=math.inf if plan.beta > 0 else 0.0,
            sign_if_negative={0.0: 1.0, 1.0: -1.0}.get(plan.beta % 2, math.nan),
            usual_beta=plan.beta == 0.75,
        )


def _in_float32(sums: Any, *_: Any) -> bool:
    return bool(sums.dtype == types.float32)


def _inverse_power_float32(sums: Vector, count: int, c: Constants) -> tuple[Vector, bool]:
    d = fma(sums, c.scale, c.bias)
    bits = reinterpret(d)
    if c.usual_beta:
        root = _rough_inverse_fourth_root(d)
        square = root * root
        power = square * root * polynomial(c.three_quarters, fma(d * square, square, -1))
    else:
        # D = (1 + t) * 2^exponent, with t near 0.
        exponent = (bits - _SQRT_HALF_BITS) >> 23
        t = reinterpret(bits - (exponent << 23)) - 1
        # The top 12 bits of Beta times the exponent are exact, so a large D costs no accuracy.
        minus_beta = filled(np.float32(-c.beta))
        high = reinterpret(reinterpret(minus_beta) & -4096)
        whole_log = convert(exponent, d)
        rest = fma(minus_beta * t, polynomial(c.log2, t), (minus_beta - high) * whole_log)
        rounded = fma(high, whole_log, rest) + _ROUNDER
        fraction = fma(high, whole_log, _ROUNDER - rounded) + rest
        power = reinterpret(
            reinterpret(polynomial(c.exp2, fraction)) + (reinterpret(rounded) << 23)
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
    power = reinterpret(reinterpret(polynomial(c.exp2, fraction)) + (reinterpret(rounded) << 52))
    if not all_lanes((d > 0) & (d < np.inf)):
        power = where(d < 0, power * c.sign_if_negative, power)
        power = where(size == np.inf, 1 / c.power_of_zero, power)
        power = where(d == 0, c.power_of_zero, where(d != d, d, power))
    return power, True


# (Bias + scale * sums)^-Beta, and whether its first `count` lanes need no repair
inverse_power = by_types(_in_float32, _inverse_power_float32, _inverse_power_float64)


def _term_float32(sums: Vector, power: Vector, x: Vector, g: Vector, c: Constants) -> Vector:
    product = g * x
    term = product * (power / fma(sums, c.scale, c.bias) * c.slope)
    tiny = (magnitude(product) < c.smallest_term) | (magnitude(term) < c.smallest_term)
    return where(tiny & (x != 0) & (g != 0), np.nan, term)


def _term_float64(sums: Vector, power: Vector, x: Vector, g: Vector, c: Constants) -> Vector:
    ratio = g * x * c.slope / fma(sums, c.scale, c.bias)
    term = ratio * power
    return where(magnitude(ratio) < np.inf, clamp(term, LARGEST_TERM), term)


# slope * g * x / D^(Beta + 1), given D^-Beta
gradient_term = by_types(_in_float32, _term_float32, _term_float64)

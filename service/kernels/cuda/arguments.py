"""The kernels' arguments, as the C structs of the .cu files."""

import math
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from service.kernels.plan import Plan
from service.spec.data_types import DataType

# Up to this exponent, exp2 of a float32 is accurate enough for FLOAT32's bound.
_MAX_FAST_EXPONENT = 16
# The kernels scale the gradient up by 2^64 (HEADROOM in power.cu). An underflow error may then grow
# by a factor of 2 to this power, and still be only 2^-24 of the smallest normal result.
_MAX_MAGNIFICATION = 40


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def by_value(layout: str, *fields: float | bytes) -> Any:
    """A C struct as a kernel argument: CuPy passes a one-element host array by value."""
    packed = struct.pack(layout, *fields)
    return np.frombuffer(packed, dtype=f"V{len(packed)}")


def divisor(value: int) -> Any:
    return by_value("<qQ", value, (2**64 - 1) // value)


def small_divisor(value: int) -> Any:
    return by_value("<iI", value, (2**32 - 1) // value)


@lru_cache(maxsize=512)
def coefficients(plan: Plan) -> Any:
    slope, safe_log = (0.0, 0.0) if in_float64(plan) else (plan.slope, _safe_log(plan))
    fast_log = safe_log
    if plan.data_type is DataType.FLOAT32 and plan.beta:
        fast_log = min(safe_log, _MAX_FAST_EXPONENT / abs(plan.beta))
    narrow = (plan.scale, plan.bias, -plan.beta, slope)
    ranges = (2**log for each in (fast_log, safe_log) for log in (-each, each))
    return by_value("<2d8f", plan.scale, plan.bias, *narrow, *ranges)


def region(plan: Plan) -> Any:
    strides = b"".join(divisor(sweep.inner).tobytes() for sweep in plan.sweeps)
    lengths = b"".join(divisor(sweep.length).tobytes() for sweep in plan.sweeps)
    return by_value("48s48s", strides, lengths)


@lru_cache(maxsize=512)
def in_float64(plan: Plan) -> bool:
    """Whether the coefficients call for float64, whatever the input."""
    if plan.needs_float64 or 0 < plan.scale < 2**-64 or 0 < abs(plan.slope) < 2**-126:
        return True
    if math.log2(plan.scale or 1) + _log_gain(plan) > _MAX_MAGNIFICATION:
        return True
    if plan.data_type is DataType.FLOAT16 and not plan.gradient:
        # These kernels have no range check, so use float64 if any input could overflow the power.
        lowest = plan.bias or plan.scale * 2**-48
        highest = plan.bias + plan.scale * plan.region_size * 2**32
        return any(-plan.beta * math.log2(d or 1) > 125 for d in (lowest, highest))
    return math.log2(max(plan.bias, 1)) > _safe_log(plan)  # every D would be out of range


def _safe_log(plan: Plan) -> float:
    """The largest |log2(D)| for which float32's range is enough."""
    # Each square that underflows is missing up to 2^-126 from the sum.
    squares = 100 - math.log2(max(plan.scale * plan.region_size, 1))
    if plan.gradient:
        return min(squares, 60 / (abs(plan.beta) + 1), _MAX_MAGNIFICATION - _log_gain(plan))
    # FLOAT32's precise power rounds log2(D) to a whole number first.
    rounding = 0.5 if plan.data_type is DataType.FLOAT32 else 0
    return min(squares, 125 / max(abs(plan.beta), 1) - rounding)


def _log_gain(plan: Plan) -> float:
    """An upper bound on log2 of how much the gradient's sum magnifies an underflow, ignoring D."""
    return math.log2(max(2 * abs(plan.beta), 1) * plan.region_size) if plan.gradient else 0

"""Scalar building blocks for the Numba kernels, written so that LLVM can vectorise their loops.

The kernels work on raw pointers: indexing has no wrap-around test, a read-only array needs no
second compile, and the types that Numba lacks travel as their bits: FLOAT16 as uint16, and
BFLOAT16 as int16.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
Pointer = Any

f32 = np.float32
i32 = np.int32

# Of the fast-math flags only fused multiply-add is safe: the others break NaN and Inf.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def inlined(function: Function) -> Function:
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(**_OPTIONS)(function))


def entry_point(function: Callable[..., None]) -> Any:
    return compiled(function)


@intrinsic
def pointer(_context: Any, address: Any, sample: Any) -> Any:
    """The address, as a pointer to values of the sample's type."""
    result = types.CPointer(sample)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, sample), generate


@intrinsic
def shifted(_context: Any, start: Any, _count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return start(start, types.int64), generate


@intrinsic
def single(_context: Any) -> Any:
    """A pointer to one float64 on the stack, which LLVM can keep in a register."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType())

    return types.CPointer(types.float64)(), generate


_FLOAT16, _BFLOAT16 = types.uint16, types.int16
_BITS = ir.IntType(32)


@intrinsic
def load(_context: Any, start: Any, _index: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value = builder.load(builder.gep(arguments[0], [arguments[1]]))
        if start.dtype == _FLOAT16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), ir.FloatType())
        if start.dtype == _BFLOAT16:
            bits = builder.shl(builder.zext(value, _BITS), _BITS(16))
            return builder.bitcast(bits, ir.FloatType())
        return value

    return _loaded_type(start)(start, types.int64), generate


@intrinsic
def store(_context: Any, start: Any, _index: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        value = arguments[2]
        if start.dtype == _FLOAT16:
            value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
        elif start.dtype == _BFLOAT16:
            # Round to even. Arithmetic leaves a NaN's low half zero, so no carry can spoil it.
            bits = builder.bitcast(value, _BITS)
            odd = builder.and_(builder.lshr(bits, _BITS(16)), _BITS(1))
            bits = builder.add(bits, builder.add(odd, _BITS(0x7FFF)))
            value = builder.trunc(builder.lshr(bits, _BITS(16)), ir.IntType(16))
        builder.store(value, builder.gep(arguments[0], [arguments[1]]))

    return types.void(start, types.int64, _loaded_type(start)), generate


def _loaded_type(start: Any) -> Any:
    return types.float32 if start.dtype in (_FLOAT16, _BFLOAT16) else start.dtype


@intrinsic
def like(_context: Any, start: Any, value: Any) -> Any:
    """The value, in the type that the pointer points at."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], value, start.dtype)

    return start.dtype(start, value), generate


@intrinsic
def _reinterpret(_context: Any, value: Any) -> Any:
    """float32 as int32 bits, and back."""
    result = types.int32 if value == types.float32 else types.float32

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value), generate


def _fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> tuple[Any, ...]:
    """Near-minimax coefficients, highest power first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return tuple(map(f32, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


_LOG2 = _fit(lambda t: np.log2(1 + t) / t, 0.5**0.5 - 1, 2**0.5 - 1, 7)
_EXP2 = _fit(lambda t: np.expm1(t * np.log(2)) / t, -0.5, 0.5, 5)
_THREE_QUARTERS = _fit(lambda t: (1 + t) ** -0.75, -0.16, 0.16, 6)
_INVERSE_FOURTH_ROOT_BITS = 0x4F58CAE5
_SQRT_HALF_BITS = 0x3F3504F3


@inlined
def _polynomial(coefficients: Any, t: Any) -> Any:
    result = coefficients[0]
    for coefficient in coefficients[1:]:
        result = result * t + coefficient
    return result


@inlined
def is_normal(d: Any) -> Any:
    return (d >= f32(2.0**-126)) & (d < f32(np.inf))


@inlined
def divide_by_usual_power(value: Any, d: Any) -> Any:
    """value / d^0.75, for a normal positive d. Square roots and a division are slower."""
    # A float's bits are nearly its logarithm, so this is d^-0.25 to within 4%.
    root = _reinterpret(i32(_INVERSE_FOURTH_ROOT_BITS - (_reinterpret(d) >> 2)))
    square = root * root
    return value * (square * root * _polynomial(_THREE_QUARTERS, d * square * square - f32(1)))


@inlined
def divide_by_power(value: Any, d: Any, beta: Any) -> Any:
    """value / d^beta in float32, for a normal positive d. The C library's pow is not vectorised."""
    bits = _reinterpret(d)
    exponent = i32(i32(bits - _SQRT_HALF_BITS) >> 23)
    t = _reinterpret(i32(bits - i32(exponent << 23))) - f32(1)
    # The top 12 bits of beta times the exponent is exact, so a large d costs no accuracy.
    beta_high = _reinterpret(i32(_reinterpret(beta) & -4096))
    exact = -beta_high * f32(exponent)
    rest = (beta_high - beta) * f32(exponent) - beta * (t * _polynomial(_LOG2, t))
    whole = np.rint(exact + rest)
    fraction = (exact - whole) + rest
    factor = f32(1) + fraction * _polynomial(_EXP2, fraction)
    # Two half steps, since 2^whole alone may be out of range when the result is not.
    shift = i32(min(max(whole, f32(-250)), f32(250)))
    first = i32(shift >> 1)
    second = i32(shift - first)
    factor *= _reinterpret(i32(i32(first + 127) << 23))
    return value * factor * _reinterpret(i32(i32(second + 127) << 23))

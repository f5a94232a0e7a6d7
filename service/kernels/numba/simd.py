# mypy: disallow-subclassing-any=false, disallow-untyped-decorators=false
"""A SIMD vector type for Numba, with Python's operators. A scalar operand fills every lane.

LLVM maps a vector onto whatever registers the processor has. Loops that are written in vectors
compile faster than loops that LLVM must vectorise, and they give every element the same arithmetic
wherever it lies in the array. A mask is a vector of booleans.
"""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_jitable,
    register_model,
    type_callable,
)

from service.kernels.numba.internals import LEAN_OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])
Vector: TypeAlias = Any

LANES = 32  # several registers, so that their chains of arithmetic overlap
I32 = ir.IntType(32)

# No fast-math flags: they break NaN, and let equal expressions round differently.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", **LEAN_OPTIONS}
_INLINED = _OPTIONS | {"forceinline": True}


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. The other decorators make functions that only kernels call."""
    return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))


def compiled(function: Function) -> Function:
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    return cast(Function, register_jitable(**_INLINED)(function))


def select_by_types(test: Callable[..., bool], chosen: Function, otherwise: Function) -> Function:
    """An inlined function whose body is picked by a test of its arguments' Numba types."""

    @wraps(chosen)
    def pick(*argument_types: Any) -> Function:
        return chosen if test(*argument_types) else otherwise

    overload(chosen, jit_options=_INLINED)(pick)
    return chosen


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


MASK = VectorType(types.boolean)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def splat(lane: Any, value: float) -> Any:
    """An LLVM constant with the value in every lane."""
    return ir.VectorType(lane, LANES)([value] * LANES)


def call_llvm(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def llvm_name(vector: Any) -> str:
    """How an LLVM intrinsic's name spells a vector type."""
    return f"v{LANES}{vector.element.intrinsic_name}"


def _first_vector(*operands: Any) -> Any:
    return next((each for each in operands if isinstance(each, VectorType)), None)


def _as_vectors(context: Any, builder: Any, operands: Any, values: Any, vector: Any) -> list[Any]:
    results = []
    for operand, value in zip(operands, values, strict=True):
        if not isinstance(operand, VectorType):
            empty = context.get_value_type(vector)(ir.Undefined)
            lane = context.cast(builder, value, operand, vector.dtype)
            first = builder.insert_element(empty, lane, I32(0))
            value = builder.shuffle_vector(first, empty, splat(I32, 0))
        results.append(value)
    return results


def _define_operator(function: Any, for_floats: str, for_integers: str = "") -> None:
    """Map an operator onto a method of LLVM's builder, or onto a comparison."""
    compares = for_floats in ("<", ">", "==", "!=")

    def result(left: Any, right: Any) -> Any:
        vector = _first_vector(left, right)
        return MASK if vector and compares else vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _first_vector(*signature.args)
        operands = _as_vectors(context, builder, signature.args, values, vector)
        is_float = isinstance(vector.dtype, types.Float)
        if not compares:
            return getattr(builder, for_floats if is_float else for_integers)(*operands)
        if is_float:  # as in Python, NaN is unequal to everything
            compare = builder.fcmp_unordered if for_floats == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed
        return compare(for_floats, *operands)

    type_callable(function)(lambda _context: result)
    for other in (VectorType, types.Number, types.Boolean):
        lower_builtin(function, VectorType, other)(generate)
    lower_builtin(function, types.Number, VectorType)(generate)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv")
_define_operator(operator.and_, "", "and_")
_define_operator(operator.or_, "", "or_")
_define_operator(operator.lshift, "", "shl")
_define_operator(operator.rshift, "", "ashr")
_define_operator(operator.lt, "<")
_define_operator(operator.gt, ">")
_define_operator(operator.eq, "==")
_define_operator(operator.ne, "!=")


@intrinsic
def filled(_context: Any, value: Any) -> Any:
    """A vector of the value's type, with the value in every lane."""
    vector = VectorType(value)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _as_vectors(context, builder, [value], values, vector)[0]

    return vector(value), generate


@intrinsic
def lane_numbers(_context: Any) -> Any:
    """0, 1, 2 and so on, as int32."""
    numbers = ir.VectorType(I32, LANES)(list(range(LANES)))
    return VectorType(types.int32)(), lambda *_: numbers


@intrinsic
def fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the processor has it."""
    vector = _first_vector(a, b, c)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _fma(builder, *_as_vectors(context, builder, signature.args, values, vector))

    return vector(a, b, c), generate


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{llvm_name(a.type)}", a.type, [a, b, c])


@intrinsic
def polynomial(_context: Any, coefficients: Any, t: Any) -> Any:
    """The coefficients are a tuple, highest power first."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        scalars = [builder.extract_value(values[0], at) for at in range(len(coefficients))]
        result, *rest = _as_vectors(context, builder, coefficients.types, scalars, t)
        for coefficient in rest:
            result = _fma(builder, result, values[1], coefficient)
        return result

    return t(coefficients, t), generate


@intrinsic
def magnitude(_context: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.fabs.{llvm_name(values[0].type)}", values[0].type, values)

    return vector(vector), generate


@intrinsic
def where(_context: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    vector = _first_vector(chosen, otherwise)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*_as_vectors(context, builder, signature.args, values, vector))

    return vector(mask, chosen, otherwise), generate


@intrinsic
def clamp(_context: Any, vector: Any, limit: Any) -> Any:
    """Limit the magnitude of each lane. A NaN stays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, high = _as_vectors(context, builder, signature.args, values, vector)
        for comparison, bound in ((">", high), ("<", builder.fneg(high))):
            value = builder.select(builder.fcmp_ordered(comparison, value, bound), bound, value)
        return value

    return vector(vector, limit), generate


@intrinsic
def all_lanes(_context: Any, mask: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(LANES))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(mask), generate


@intrinsic
def reinterpret(_context: Any, vector: Any) -> Any:
    """The bits of floats as signed integers of the same size, and back."""
    kind = "int" if isinstance(vector.dtype, types.Float) else "float"
    result = VectorType(getattr(types, f"{kind}{vector.dtype.bitwidth}"))

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(vector), generate


@intrinsic
def convert(_context: Any, vector: Any, like: Any) -> Any:
    """Convert floats, or integers that fit in 32 bits, to the float type that `like` holds."""
    result = VectorType(like.dtype)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        target = context.get_value_type(result)
        if isinstance(vector.dtype, types.Integer):  # AVX2 cannot convert 64-bit integers
            narrow = builder.trunc(values[0], ir.VectorType(I32, LANES))
            return builder.sitofp(narrow, target)
        widens = like.dtype.bitwidth > vector.dtype.bitwidth
        return (builder.fpext if widens else builder.fptrunc)(values[0], target)

    return result(vector, like), generate


@inlined
def all_of_first(count: int, mask: Vector) -> Any:
    """Whether the first `count` lanes are all true."""
    return all_lanes(mask if count >= LANES else mask | (lane_numbers() > count - 1))


@inlined
def is_finite(vector: Vector, count: int) -> Any:
    """Whether the first `count` lanes are all finite."""
    return all_of_first(count, magnitude(vector) < math.inf)

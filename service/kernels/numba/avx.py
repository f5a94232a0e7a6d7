# mypy: disallow-untyped-decorators=false
"""Operations that x86 with AVX, AVX2 or AVX-512 does faster than LLVM's portable code."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from service.kernels.numba.processor import IS_AVX512
from service.kernels.numba.simd import I32, LANES, call_llvm

_WIDTH = 16 if IS_AVX512 else 8  # floats in a register


def _shuffle(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _registers(builder: Any, vector: Any) -> list[Any]:
    starts = range(0, LANES, _WIDTH)
    return [_shuffle(builder, vector, vector, range(at, at + _WIDTH)) for at in starts]


def _estimate(builder: Any, register: Any) -> Any:
    if IS_AVX512:
        arguments = [register, register, ir.IntType(_WIDTH)(-1)]  # the mask selects every lane
        return call_llvm(builder, "llvm.x86.avx512.rsqrt14.ps.512", register.type, arguments)
    return call_llvm(builder, "llvm.x86.avx.rsqrt.ps.256", register.type, [register])


@intrinsic
def rough_inverse_sqrt(_context: Any, vector: Any) -> Any:
    """1 / sqrt of float32 lanes, to within 2^-14 with AVX-512, and otherwise 1.5 * 2^-12.

    The last bits differ between processor vendors.
    """

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        parts = [_estimate(builder, each) for each in _registers(builder, values[0])]
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_shuffle(builder, *pair, both) for pair in pairs]
        return parts[0]

    return vector(vector), generate


@intrinsic
def all_below(_context: Any, vector: Any, _limit: Any) -> Any:
    """Whether every 32-bit lane, taken as unsigned, is below a limit.

    Comparing only the largest costs far less than packing every lane's comparison into one mask.
    """

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        def larger(one: Any, other: Any) -> Any:
            return builder.select(builder.icmp_unsigned(">", one, other), one, other)

        largest, limit = reduce(larger, _registers(builder, values[0])), values[1]
        below = builder.icmp_unsigned("<", largest, _registers(builder, limit)[0])
        bits = builder.bitcast(below, ir.IntType(_WIDTH))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(vector, vector), generate

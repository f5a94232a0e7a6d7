# mypy: disallow-subclassing-any=false, disallow-untyped-decorators=false
"""Moves vectors to and from memory, through raw pointers.

Unlike an array, a pointer has no test for a negative index, and needs no second compile when it is
read-only. Numba has no 16-bit floats, so they are passed as integers and loaded as float32.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from service.kernels.numba.simd import I32, LANES, VectorType, call_llvm, llvm_name, splat

Pointer: TypeAlias = Any
Addresses: TypeAlias = tuple[int, int, int, int]  # of x, g, the output and a thread's scratch
Share: TypeAlias = tuple[int, int]  # the start and stop of a thread's elements or tiles

FLOAT16_BITS, BFLOAT16_BITS = types.uint16, types.int16

_FLOATS, _HALVES, _WORDS, _SHORTS = (
    ir.VectorType(lane, LANES) for lane in (ir.FloatType(), ir.HalfType(), I32, ir.IntType(16))
)


@intrinsic
def shifted(_context: Any, start: Any, _count: Any) -> Any:
    """The pointer, moved on by a count of elements."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return start(start, types.int64), generate


@intrinsic
def pointer(_context: Any, address: Any, sample: Any) -> Any:
    """The address, as a pointer to values of the sample's type."""
    result = types.CPointer(sample)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(address, sample), generate


@intrinsic
def load(_context: Any, start: Any, _index: Any, _count: Any) -> Any:
    """Read `count` elements from an index, but at most a vector. The other lanes are 0."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address, count = _address(context, builder, start, values), values[2]
        with builder.goto_entry_block():
            result = builder.alloca(address.type.pointee)
        with builder.if_else(_is_whole(builder, count), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with part:
                builder.store(_masked_load(builder, address, _first_lanes(builder, count)), result)
        return _decode(builder, builder.load(result), start.dtype)

    return _loaded_type(start)(start, types.int64, types.int64), generate


@intrinsic
def load_lanes(_context: Any, start: Any, _index: Any, mask: Any) -> Any:
    """Read only the lanes of a mask. That is slow on some processors."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = _address(context, builder, start, values)
        return _decode(builder, _masked_load(builder, address, values[2]), start.dtype)

    return _loaded_type(start)(start, types.int64, mask), generate


@intrinsic
def store(_context: Any, start: Any, _index: Any, vector: Any, _count: Any) -> Any:
    """Write `count` lanes to an index, but at most a vector, rounded to the pointer's type."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        address, count = _address(context, builder, start, values), values[3]
        value = _encode(builder, values[2], start.dtype)
        with builder.if_else(_is_whole(builder, count), likely=True) as (whole, part):
            with whole:
                builder.store(value, address, align=1)
            with part:
                name = f"llvm.masked.store.{llvm_name(value.type)}.p0"
                arguments = [value, address, I32(1), _first_lanes(builder, count)]
                call_llvm(builder, name, ir.VoidType(), arguments)

    return types.void(start, types.int64, vector, types.int64), generate


@intrinsic
def store_past_cache(_context: Any, start: Any, _index: Any, vector: Any) -> Any:
    """Write an aligned vector straight to memory, which saves reading the old contents first."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        value = _encode(builder, values[2], start.dtype)
        alignment = min(64, LANES * start.dtype.bitwidth // 8)
        write = builder.store(value, _address(context, builder, start, values), alignment)
        write.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(start, types.int64, vector), generate


@intrinsic
def finish_stores(_context: Any) -> Any:
    """Wait until other threads can see what was stored past the cache."""

    def generate(_context: Any, builder: Any, _signature: Any, _values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def item_size(_context: Any, start: Any) -> Any:
    return types.int64(start), lambda *_: ir.IntType(64)(start.dtype.bitwidth // 8)


@intrinsic
def prefetch(_context: Any, start: Any, _index: Any) -> Any:
    """Start fetching the vector at an index, which may lie outside the array."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        first = builder.bitcast(builder.gep(values[0], [values[1]]), ir.IntType(8).as_pointer())
        for offset in range(0, LANES * start.dtype.bitwidth // 8, 64):
            read, keep_in_all_levels, data = I32(0), I32(3), I32(1)
            arguments = [builder.gep(first, [I32(offset)]), read, keep_in_all_levels, data]
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return types.void(start, types.int64), generate


def _address(context: Any, builder: Any, start: Any, values: Any) -> Any:
    stored = context.get_value_type(VectorType(start.dtype))
    return builder.bitcast(builder.gep(values[0], [values[1]]), stored.as_pointer())


def _is_whole(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(">=", count, count.type(LANES))


def _first_lanes(builder: Any, count: Any) -> Any:
    bits = builder.sub(builder.shl(count.type(1), count), count.type(1))
    mask = ir.VectorType(ir.IntType(1), LANES)
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), mask)


def _masked_load(builder: Any, address: Any, mask: Any) -> Any:
    stored = address.type.pointee
    name = f"llvm.masked.load.{llvm_name(stored)}.p0"
    return call_llvm(builder, name, stored, [address, I32(1), mask, stored(None)])


def _loaded_type(start: Any) -> VectorType:
    return VectorType(start.dtype if isinstance(start.dtype, types.Float) else types.float32)


def _decode(builder: Any, value: Any, stored: Any) -> Any:
    if stored == FLOAT16_BITS:
        return builder.fpext(builder.bitcast(value, _HALVES), _FLOATS)
    if stored == BFLOAT16_BITS:
        return builder.bitcast(builder.shl(builder.zext(value, _WORDS), splat(I32, 16)), _FLOATS)
    return value


def _encode(builder: Any, value: Any, stored: Any) -> Any:
    if stored == types.float64:
        return value
    value = builder.fptrunc(value, _FLOATS)
    if stored == FLOAT16_BITS:
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    if stored == BFLOAT16_BITS:
        # Round to nearest, with ties away from 0. The addition leaves a NaN as it is, because
        # every NaN here has zeros in its low 16 bits.
        bits = builder.add(builder.bitcast(value, _WORDS), splat(I32, 0x8000))
        return builder.trunc(builder.lshr(bits, splat(I32, 16)), _SHORTS)
    return value

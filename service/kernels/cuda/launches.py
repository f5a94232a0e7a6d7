"""Which fused kernel serves a plan, with its grid and arguments. Needs no GPU."""

import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from service.kernels.cuda import variants
from service.kernels.cuda.variants import MAX_FUSED_WINDOW, Variant
from service.kernels.plan import Plan, Sweep

# Below this plane size most of a staged block would idle.
_MIN_STAGED_PLANE = 96
_MAX_GATHERED_PAIRS = 32
_MAX_GRID_HEIGHT = 65535
# Offsets in the tensor are 64-bit, but strides and counts are ints, with room left for a halo.
_MAX_INT = 2**31 - 2**20


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # those after the three tensors and the coefficients


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def by_value(layout: str, *fields: float) -> Any:
    """A C struct as a kernel argument: CuPy passes a one-element host array by value."""
    packed = struct.pack(layout, *fields)
    return np.frombuffer(packed, dtype=f"V{len(packed)}")


def divisor(value: int) -> Any:
    return by_value("<qQ", value, (2**64 - 1) // value)


def small_divisor(value: int) -> Any:
    return by_value("<iI", value, (2**32 - 1) // value)


@lru_cache(maxsize=512)
def coefficients(plan: Plan) -> Any:
    slope = 0 if plan.needs_float64 else 2 * plan.scale * plan.beta
    return by_value("<2d4f", plan.scale, plan.bias, plan.scale, plan.bias, plan.beta, slope)


@lru_cache(maxsize=512)
def fused_launch(plan: Plan, aligned: bool) -> Launch | None:
    """None if the plan needs the general path. `aligned`: every tensor starts on 16 bytes."""
    sweeps = plan.sweeps
    if not all(1 < sweep.window <= MAX_FUSED_WINDOW for sweep in sweeps):
        return None
    if sweeps[0].inner > _MAX_INT or (plan.needs_float64 and (plan.gradient or len(sweeps) > 1)):
        return None
    if len(sweeps) == 1:
        return _one_axis(plan, sweeps[0], aligned)
    if len(sweeps) == 2 and sweeps[0].inner == sweeps[1].length and not plan.gradient:
        return _planes(plan, *sweeps) if aligned else None
    return None


def variants_for(plan: Plan, aligned: bool) -> tuple[Variant, ...]:
    """Every program that running the plan may launch."""
    if launch := fused_launch(plan, aligned):
        return (launch.variant,)
    return tuple(
        variants.general(plan.data_type, plan.gradient, plan.needs_float64, squares)
        for squares in (True, False)
    )


def _one_axis(plan: Plan, sweep: Sweep, aligned: bool) -> Launch | None:
    if sweep.inner == 1:
        return _contiguous_axis(plan, sweep) if aligned else None
    # Where arithmetic is the limit, staging the stores costs more than it saves.
    staged = _staged(plan, sweep) if aligned and not (plan.gradient or plan.needs_float64) else None
    return staged or _strided_axis(plan, sweep, aligned)


def _strided_axis(plan: Plan, sweep: Sweep, aligned: bool) -> Launch:
    outer, length, inner, behind, ahead = sweep
    packed = aligned and inner % 2 == 0
    variant = variants.strided_axis(
        plan.data_type, plan.gradient, behind, ahead, packed, plan.needs_float64
    )
    chunks = ceil_div(length, variant.rows)
    blocks = ceil_div(outer * inner, variant.threads * variant.width) * chunks
    arguments = (np.int64(outer), np.int64(length), divisor(inner), divisor(chunks))
    return Launch(variant, (blocks,), arguments)


def _staged(plan: Plan, sweep: Sweep) -> Launch | None:
    outer, length, inner, behind, ahead = sweep
    if inner % 2 == 0 or inner < _MIN_STAGED_PLANE:
        return None
    sector = 2 * variants.vector(plan.data_type)
    spans_of = {
        variant: ceil_div(inner, variant.threads * variant.width - sector)
        for variant in variants.staged(plan.data_type, behind, ahead)
    }
    variant, spans = min(spans_of.items(), key=lambda each: each[0].width * each[1])
    if max(spans, outer) > _MAX_GRID_HEIGHT or (length + 2 * variant.rows) * inner > _MAX_INT:
        return None
    arguments = tuple(map(np.int32, (length * inner, inner, ceil_div(inner, spans))))
    return Launch(variant, (ceil_div(length, variant.rows), spans, outer), arguments)


def _contiguous_axis(plan: Plan, sweep: Sweep) -> Launch | None:
    ragged = sweep.length % variants.vector(plan.data_type) > 0
    if ragged and plan.gradient:
        return None
    variant = variants.contiguous_axis(
        plan.data_type, plan.gradient, sweep.behind, sweep.ahead, ragged, plan.needs_float64
    )
    blocks = ceil_div(plan.size, variant.threads * variant.width)
    return Launch(variant, (blocks,), (np.int64(plan.size), divisor(sweep.length)))


def _planes(plan: Plan, down: Sweep, across: Sweep) -> Launch | None:
    # The axes' windows differ only where one was clipped, so the longer serves both.
    behind, ahead = max(down.behind, across.behind), max(down.ahead, across.ahead)
    pairs, ragged = ceil_div(across.length, 2), bool(across.length % 2)
    variant = variants.planes(plan.data_type, behind, ahead, ragged, pairs <= _MAX_GATHERED_PAIRS)
    if variant.gathered:
        productive = variant.threads // pairs * pairs
    else:
        productive = variant.threads - ceil_div(behind, 2) - ceil_div(ahead, 2)
    blocks = ceil_div(ceil_div(across.outer, variant.rows) * pairs, productive)
    if max(across.outer, blocks * productive) > _MAX_INT:
        return None
    sizes = map(np.int32, (across.outer, across.length, productive))
    return Launch(variant, (blocks,), (*sizes, small_divisor(down.length), small_divisor(pairs)))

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


class Launch(NamedTuple):
    variant: Variant
    blocks: int
    arguments: tuple[Any, ...]  # those after the three tensors and the coefficients


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def by_value(layout: str, *fields: float) -> Any:
    """A C struct as a kernel argument: CuPy passes a one-element host array by value."""
    packed = struct.pack(layout, *fields)
    return np.frombuffer(packed, dtype=f"V{len(packed)}")


def divisor(value: int) -> Any:
    return by_value("<qQ", value, (2**64 - 1) // value)


@lru_cache(maxsize=512)
def coefficients(plan: Plan) -> Any:
    slope = 0 if plan.wide else 2 * plan.scale * plan.beta
    return by_value("<2d4f", plan.scale, plan.bias, plan.scale, plan.bias, plan.beta, slope)


@lru_cache(maxsize=512)
def fused_launch(plan: Plan, aligned: bool) -> Launch | None:
    """None if the plan needs the general path. `aligned`: every tensor starts on 16 bytes."""
    sweeps = plan.sweeps
    if plan.wide or not all(1 < sweep.window <= MAX_FUSED_WINDOW for sweep in sweeps):
        return None
    if len(sweeps) == 1:
        if sweeps[0].inner == 1:
            return _rows(plan, sweeps[0]) if aligned else None
        return _columns(plan, sweeps[0], aligned)
    if len(sweeps) == 2 and sweeps[0].inner == sweeps[1].length and not plan.gradient:
        return _planes(plan, *sweeps)
    return None


def _columns(plan: Plan, sweep: Sweep, aligned: bool) -> Launch:
    outer, length, inner, behind, ahead = sweep
    variant = variants.columns(plan.half, plan.gradient, behind, ahead, packed=True)
    if not aligned or inner % variant.width:
        if aligned and inner >= _MIN_STAGED_PLANE:
            return _staged(plan, sweep)
        variant = variants.columns(plan.half, plan.gradient, behind, ahead, packed=False)
    chunks = ceil_div(length, variant.rows)
    blocks = ceil_div(outer * inner, variant.threads * variant.width) * chunks
    arguments = (np.int64(outer), np.int64(length), divisor(inner), divisor(chunks))
    return Launch(variant, blocks, arguments)


def _staged(plan: Plan, sweep: Sweep) -> Launch:
    outer, length, inner, behind, ahead = sweep
    variant = variants.staged(plan.half, plan.gradient, behind, ahead)
    chunks = ceil_div(length, variant.rows)
    spans = ceil_div(inner, variant.threads * variant.width)
    sizes = map(np.int64, (plan.size, length, inner, ceil_div(inner, spans)))
    return Launch(variant, outer * spans * chunks, (*sizes, divisor(chunks), divisor(spans)))


def _rows(plan: Plan, sweep: Sweep) -> Launch | None:
    variant = variants.rows(plan.half, plan.gradient, sweep.behind, sweep.ahead, ragged=False)
    if sweep.length % variant.width:
        if plan.gradient:
            return None
        variant = variants.rows(plan.half, False, sweep.behind, sweep.ahead, ragged=True)
    blocks = ceil_div(plan.size, variant.threads * variant.width)
    return Launch(variant, blocks, (np.int64(plan.size), divisor(sweep.length)))


def _planes(plan: Plan, down: Sweep, across: Sweep) -> Launch:
    # The axes' windows differ only where one was clipped, so the longer serves both.
    behind, ahead = max(down.behind, across.behind), max(down.ahead, across.ahead)
    variant = variants.planes(plan.half, behind, ahead)
    columns = ceil_div(across.outer, variant.rows) * across.length
    blocks = ceil_div(columns, variant.threads - behind - ahead)
    arguments = (np.int64(across.outer), divisor(down.length), divisor(across.length))
    return Launch(variant, blocks, arguments)

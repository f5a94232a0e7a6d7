"""Which fused kernel serves a plan, with its grid and arguments. Needs no GPU."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from service.kernels.cuda import variants
from service.kernels.cuda.arguments import ceil_div, divisor, in_float64, region, small_divisor
from service.kernels.cuda.tiling import tile_depth, tile_plane
from service.kernels.cuda.variants import MAX_FUSED_WINDOW, Variant
from service.kernels.plan import Plan, Sweep
from service.spec.data_types import DataType

# Below this plane size most of a staged block would idle.
_MIN_STAGED_PLANE = 96
_MAX_GATHERED_PAIRS = 32
_MAX_GRID_HEIGHT = 65535
# The sliding kernel's work per element grows with its tile's cost and its halo. Above these limits
# the general path is faster.
_MAX_SQUARE_WORK, _MAX_CUBE_WORK = 48, 32
# Recomputing one element of a gradient in float64 takes work that is the region's size squared.
_MAX_GRADIENT_REGION = 128
# Offsets in the tensor are 64-bit, but strides and counts are ints, with room left for a halo.
_MAX_INT = 2**31 - 2**20
_MAX_ROW = 2**30  # see small_remainder in contiguous_axis.cu


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # those after the three tensors and the coefficients


@lru_cache(maxsize=512)
def fused_launch(plan: Plan, aligned: bool) -> Launch | None:
    """The one launch that computes a plan, or None if the plan needs the general path.

    `aligned` says that every tensor starts on a multiple of 16 bytes.
    """
    sweeps = plan.sweeps
    if max(sweep.window for sweep in sweeps) > MAX_FUSED_WINDOW:
        return None
    if sweeps[0].window == 1:
        sweeps = [Sweep(plan.size, 1, 1, 0, 0)]
    if sweeps[0].inner > _MAX_INT or (in_float64(plan) and (plan.gradient or len(sweeps) > 1)):
        return None
    # The axes' windows differ only where one was clipped, so the longest serves all.
    behind, ahead = max(each.behind for each in sweeps), max(each.ahead for each in sweeps)
    base, launch = Variant(plan.data_type, plan.gradient, behind, ahead, in_float64(plan)), None
    if len(sweeps) == 1:
        launch = _one_axis(base, sweeps[0], aligned)
    elif len(sweeps) == 2 and sweeps[0].inner == sweeps[1].length:
        launch = _planes(base, *sweeps) if aligned and not plan.gradient else None
    if launch is None and not base.needs_float64:
        launch = _sliding(base, plan, sweeps)
    return launch and launch._replace(arguments=(region(plan), *launch.arguments))


def general_precisions(plan: Plan) -> tuple[bool, ...]:
    """For each run of the general path, whether it is in float64."""
    if in_float64(plan):
        return (True,)
    # No FLOAT16 input takes the forward operator out of float32's range.
    return (False,) if plan.data_type is DataType.FLOAT16 and not plan.gradient else (False, True)


def variants_for(plan: Plan, aligned: bool) -> tuple[Variant, ...]:
    """Every program that running the plan may launch."""
    if launch := fused_launch(plan, aligned):
        return (launch.variant,)
    return tuple(
        variants.general(plan.data_type, plan.gradient, float64, squares)
        for float64 in general_precisions(plan)
        for squares in (True, False)
    )


def _one_axis(base: Variant, sweep: Sweep, aligned: bool) -> Launch | None:
    if sweep.inner == 1:
        return _contiguous_axis(base, sweep) if aligned else None
    # Where arithmetic is the limit, staging the stores costs more than it saves.
    staged = _staged(base, sweep) if aligned and not (base.gradient or base.needs_float64) else None
    return staged or _strided_axis(base, sweep, aligned)


def _strided_axis(base: Variant, sweep: Sweep, aligned: bool) -> Launch:
    outer, length, inner = sweep[:3]
    variant = variants.strided_axis(base, aligned and inner % 2 == 0, length)
    chunks = ceil_div(length, variant.rows)
    blocks = ceil_div(outer * inner, variant.threads * variant.width) * chunks
    arguments = (np.int64(outer), np.int64(length), divisor(inner), divisor(chunks))
    return Launch(variant, (blocks,), arguments)


def _staged(base: Variant, sweep: Sweep) -> Launch | None:
    outer, length, inner = sweep[:3]
    if inner % 2 == 0 or inner < _MIN_STAGED_PLANE:
        return None
    sector = 2 * variants.vector(base.data_type)
    spans_of = {
        variant: ceil_div(inner, variant.threads * variant.width - sector)
        for variant in variants.staged(base)
    }
    variant, spans = min(spans_of.items(), key=lambda each: each[0].width * each[1])
    if max(spans, outer) > _MAX_GRID_HEIGHT or (length + 2 * variant.rows) * inner > _MAX_INT:
        return None
    arguments = tuple(map(np.int32, (length, inner, ceil_div(inner, spans))))
    return Launch(variant, (ceil_div(length, variant.rows), spans, outer), arguments)


def _contiguous_axis(base: Variant, sweep: Sweep) -> Launch | None:
    if sweep.length > _MAX_ROW:
        return None
    size = sweep.outer * sweep.length
    variant = variants.contiguous_axis(base, sweep.length % variants.vector(base.data_type) > 0)
    feeders = ceil_div(max(sweep.behind, sweep.ahead), variant.width) if base.gradient else 0
    blocks = ceil_div(size, variant.threads // 32 * (32 - 2 * feeders) * variant.width)
    return Launch(variant, (blocks,), (np.int64(size), divisor(sweep.length)))


def _planes(base: Variant, down: Sweep, across: Sweep) -> Launch | None:
    pairs, ragged = ceil_div(across.length, 2), bool(across.length % 2)
    variant = variants.planes(base, ragged, pairs <= _MAX_GATHERED_PAIRS)
    if variant.gathered:
        productive = variant.threads // pairs * pairs
    else:
        productive = variant.threads - ceil_div(base.behind, 2) - ceil_div(base.ahead, 2)
    blocks = ceil_div(ceil_div(across.outer, variant.rows) * pairs, productive)
    if max(across.outer, blocks * productive) > _MAX_INT:
        return None
    sizes = map(np.int32, (across.outer, across.length, productive))
    return Launch(variant, (blocks,), (*sizes, small_divisor(down.length), small_divisor(pairs)))


def _sliding(base: Variant, plan: Plan, sweeps: list[Sweep]) -> Launch | None:
    if plan.gradient and plan.region_size > _MAX_GRADIENT_REGION:
        return None
    first, last = sweeps[0], sweeps[-1]
    folded = first.inner == 1
    over_width = last.inner == 1 and last.window > 1
    over_height = len(sweeps) - over_width > 1
    windowed = (not folded, over_height, over_width)
    choices = variants.sliding(base, windowed)
    width = last.length if over_width else last.inner
    if folded:  # treat the tensor as a list of rows, grouped into planes of about a block's size
        height = max(1, choices[0].threads // width)
        outer, depth = 1, ceil_div(plan.size, height * width)
    else:
        outer, depth, height = first.outer, first.length, first.inner // width
    if over_height and (sweeps[1].length, sweeps[1].inner) != (height, width):
        return None  # an axis with no window lies between the others
    plane = tile_plane(choices, height, width)
    if plane is None:
        return None
    variant = plane.variant
    work = plane.cost * (4 + variant.halo) / (2 if plan.gradient else 1)
    if work > (_MAX_CUBE_WORK if all(windowed) else _MAX_SQUARE_WORK):
        return None
    tiles = outer * plane.down.tiles * plane.across.tiles
    slide = tile_depth(variant, depth, tiles * variant.threads // plane.block_tiles)
    if max(depth, height * width * plan.data_type.itemsize, tiles * slide.tiles) > _MAX_INT:
        return None
    last_plane = plan.size // outer - (depth - 1) * height * width
    tilings = (each.argument() for each in (slide, plane.down, plane.across))
    sizes = map(np.int32, (outer, plane.block_tiles, last_plane))
    return Launch(variant, (ceil_div(tiles * slide.tiles, plane.block_tiles),), (*tilings, *sizes))

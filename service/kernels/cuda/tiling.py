"""How the sliding kernel cuts an (outer, depth, height, width) tensor into overlapping tiles."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from service.kernels.cuda.arguments import by_value, ceil_div, small_divisor
from service.kernels.cuda.variants import Variant

_SECTOR_BYTES = 32
# The depth is cut until there are this many threads: about what a large GPU runs at once.
_ENOUGH_THREADS = 1 << 18


class _Costs(NamedTuple):
    """The overhead of one row of a tile, as an equivalent number of elements."""

    split_sector: float  # if its stores cover only part of a sector
    odd_length: float  # if its length is not a multiple of 8, so that its accesses are unaligned
    by_threads: dict[int, float]  # a factor: large blocks wait longer at their barriers


# These were fitted to timings of many shapes on an H100 and an H200.
_WHOLE_SECTOR_COST = 2.25
_USUAL = _Costs(9, 0, {512: 1.05, 1024: 1.3})
_MEMORY_BOUND = _Costs(12, 4, {512: 1.25})


class Tiling(NamedTuple):
    """Tile i of an axis covers `extent` elements from i * pitch on."""

    tiles: int
    extent: int
    length: int
    pitch: int

    def argument(self) -> Any:
        divisors = (small_divisor(each).tobytes() for each in (self.tiles, self.extent))
        return by_value("<8s8s2i", *divisors, self.length, self.pitch)


class PlaneTiling(NamedTuple):
    cost: float  # about the number of threads for each position
    block_tiles: int
    down: Tiling
    across: Tiling
    variant: Variant


def tile_plane(variants: Iterable[Variant], height: int, width: int) -> PlaneTiling | None:
    """The cheapest tiles that fit a block of any variant, or None if the halo leaves no room."""
    choices = (choice for variant in variants for choice in _plane_tilings(variant, height, width))
    return min(choices, key=lambda choice: choice[:-1], default=None)


def _plane_tilings(variant: Variant, height: int, width: int) -> Iterator[PlaneTiling]:
    sector = _SECTOR_BYTES // variant.data_type.itemsize
    split_cost, odd_cost, thread_costs = _MEMORY_BOUND if variant.is_memory_bound else _USUAL
    thread_cost = thread_costs.get(variant.threads, 1)
    for columns in {min(width, variant.threads // rows) for rows in range(1, 65)}:
        for rows in {min(height, variant.threads // columns // share) for share in (1, 2, 3)}:
            down = _cut(height, rows, variant.halo * variant.over_height)
            across = _cut(width, columns, variant.halo * variant.over_width)
            if down is None or across is None:
                continue
            block_tiles = variant.threads // (rows * columns)
            cost = down.tiles * across.tiles * variant.threads / block_tiles / (height * width)
            cost *= thread_cost
            if across.tiles > 1:
                splits_sectors = width % sector or across.pitch % sector
                store_cost = split_cost if splits_sectors else _WHOLE_SECTOR_COST
                store_cost += odd_cost if across.pitch % 8 else 0
                # A long window needs more arithmetic, so the stores matter less.
                cost *= 1 + store_cost / max(variant.halo / 4, 1) / across.pitch
            yield PlaneTiling(cost, block_tiles, down, across, variant)


def tile_depth(variant: Variant, depth: int, threads: int) -> Tiling:
    """Cut the depth into tiles of whole steps, until there are enough threads to fill a GPU.

    `threads` is the number that work on one tile of the depth.
    """
    halo = (variant.behind + variant.ahead) * variant.over_depth
    overlap, lag = (halo, variant.behind * variant.over_depth) if variant.gradient else (0, 0)
    overlap += overlap % 2  # window_sums needs every tile to start at an even row
    remaining = max(depth + lag - overlap, 1)
    # A tile starts by loading its halo, which must stay a small part of its work.
    shortest = max(variant.rows, 2 * (halo + overlap))
    tiles = max(1, min(ceil_div(_ENOUGH_THREADS, threads), remaining // shortest))
    extent = ceil_div(ceil_div(remaining, tiles) + overlap, variant.rows) * variant.rows
    return Tiling(ceil_div(remaining, extent - overlap), extent, depth, extent - overlap)


def _cut(length: int, extent: int, halo: int) -> Tiling | None:
    if extent == length:
        return Tiling(1, length, length, length)
    if extent <= halo:
        return None
    return Tiling(ceil_div(length - halo, extent - halo), extent, length, extent - halo)

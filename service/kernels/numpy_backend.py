"""The NumPy back end, which always works: whole-array operations on one cached tile at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from service.kernels.backend import Backend
from service.kernels.plan import Plan
from service.kernels.tiles import Cut, cut_into_tiles, largest_tile
from service.spec.arrays import Array

_TILE_ELEMENTS = 1 << 16
# Past this, float32 holds too few fraction bits of beta * log(D) for the accuracy bound.
_LARGEST_FAST_EXPONENT = 8


class NumpyBackend(Backend):
    name = "numpy"
    device = "cpu"

    def is_warm(self, plan: Plan) -> bool:
        return True

    def scratch_bytes(self, plan: Plan) -> int:
        tile = largest_tile(cut_into_tiles(plan, _TILE_ELEMENTS))
        return _Workspace.elements(plan, tile) * _real(plan).itemsize

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        cuts = cut_into_tiles(plan, _TILE_ELEMENTS)
        sources = [array.reshape(plan.shape) for array in inputs]
        result = out.reshape(plan.shape)
        workspace = _Workspace(plan, largest_tile(cuts))
        compute = workspace.gradient if plan.gradient else workspace.forward
        with np.errstate(all="ignore"):
            for spans in product(*map(_spans, cuts)):
                box, core, core_in_box = zip(*spans, strict=True)
                result[core] = compute(*(source[box] for source in sources))[core_in_box]


def _spans(cut: Cut) -> Iterator[tuple[slice, slice, slice]]:
    for start in range(0, cut.length, cut.step):
        stop = min(start + cut.step, cut.length)
        low = max(start - cut.before, 0)
        yield slice(low, stop + cut.after), slice(start, stop), slice(start - low, stop - low)


def _real(plan: Plan) -> np.dtype[np.floating]:
    # The gradient's terms can leave float32's range when the result does not.
    return np.dtype(np.float64 if plan.needs_float64 or plan.gradient else np.float32)


class _Workspace:
    """The operator on one tile, in memory that every tile reuses."""

    def __init__(self, plan: Plan, tile: int) -> None:
        self.plan = plan
        memory = np.empty(self.elements(plan, tile), _real(plan))
        split = (4 if plan.gradient else 3) * tile
        self.tiles = memory[:split].reshape(-1, tile)
        self.padded = memory[split:].reshape(3, -1)

    @staticmethod
    def elements(plan: Plan, tile: int) -> int:
        """Three or four tiles, and three more that are padded along one axis."""
        padded = max(
            tile + tile // cut.widest * 2 * (max(axis.behind, axis.ahead) + 1)
            for axis, cut in zip(plan.axes, cut_into_tiles(plan, _TILE_ELEMENTS), strict=True)
            if axis.window > 1 or axis is plan.axes[-1]
        )
        return (4 if plan.gradient else 3) * tile + 3 * padded

    def forward(self, x: Array) -> Array:
        values, d, spare = self._views(x)
        values[...] = x
        self._denominators(values, d)
        return np.divide(values, self._power(d, spare), out=values)

    def gradient(self, x: Array, g: Array) -> Array:
        values, d, leads, terms = self._views(x)
        values[...] = x
        self._denominators(values, d)
        np.divide(g, np.power(d, self.plan.beta, out=leads), out=leads)
        np.divide(values, d, out=terms)
        terms *= leads
        self._sum_region(terms, mirrored=True)
        terms *= values
        terms *= 2 * self.plan.scale * self.plan.beta
        return np.subtract(leads, terms, out=leads)

    def _views(self, x: Array) -> list[Array]:
        return [tile[: x.size].reshape(x.shape) for tile in self.tiles]

    def _denominators(self, values: Array, d: Array) -> None:
        np.square(values, out=d)
        self._sum_region(d, mirrored=False)
        d *= self.plan.scale
        d += self.plan.bias

    def _power(self, d: Array, spare: Array) -> Array:
        beta = self.plan.beta
        if beta == 0.75:
            np.sqrt(d, out=d)
            return np.multiply(d, np.sqrt(d, out=spare), out=d)
        if not self.plan.needs_float64 and beta not in (0.5, 1):
            # exp and log are vectorised on processors where power is not.
            np.log(d, out=spare)
            spare *= beta
            if spare.min() > -_LARGEST_FAST_EXPONENT and spare.max() < _LARGEST_FAST_EXPONENT:
                return np.exp(spare, out=spare)
        d **= beta
        return d

    def _sum_region(self, values: Array, mirrored: bool) -> None:
        for at, (_, behind, ahead) in enumerate(self.plan.axes):
            if behind or ahead:
                lines = values.reshape(math.prod(values.shape[:at]), values.shape[at], -1)
                self._sum_axis(lines, *((ahead, behind) if mirrored else (behind, ahead)))

    def _sum_axis(self, lines: Array, behind: int, ahead: int) -> None:
        """Replace (outer, length, inner) values by their window sums, without subtracting.

        Sums of 1, 2, 4, ... neighbours are built by doubling, and the window's binary digits pick
        among them. Zeros between the lines let each step be one addition of flat arrays.
        """
        outer, length, inner = lines.shape
        if min(behind, ahead) >= length - 1 > 8:
            lines[...] = np.add.reduce(lines, axis=1, dtype=np.float64, keepdims=True)
            return
        gap = max(behind, ahead)
        size = outer * (length + gap) * inner
        level, other, total = self.padded
        level = level[: size + gap * inner]
        spaced = level[:size].reshape(outer, length + gap, inner)
        spaced[:, :gap], spaced[:, gap:], level[size:] = 0, lines, 0
        count = size - gap * inner
        start, span, window, sums = (gap - behind) * inner, inner, behind + ahead + 1, None
        while True:
            if window & 1:
                part = level[start : start + count]
                if sums is None:
                    sums = total[:count]
                    sums[...] = part
                else:
                    sums += part
                start += span
            window >>= 1
            if not window:
                break
            level, other = (
                np.add(level[:-span], level[span:], out=other[: len(level) - span]),
                level,
            )
            span *= 2
        lines[...] = total[:size].reshape(outer, length + gap, inner)[:, :length]

"""The NumPy back end, which always works: whole-array operations on one cached tile at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from service.kernels.backend import Backend
from service.kernels.plan import LARGEST_POWER, LARGEST_TERM, Plan
from service.kernels.tiles import Cut, cut_into_tiles, largest_tile
from service.spec.arrays import Array

_TILE_ELEMENTS = 1 << 16
# Past this, float32 holds too few fraction bits of beta * log(D) for the accuracy bound.
_LARGEST_FAST_EXPONENT = 8
_USUAL_BIAS = 0.01  # or more


class NumpyBackend(Backend):
    name = "numpy"

    def scratch_bytes(self, plan: Plan) -> int:
        tile = largest_tile(cut_into_tiles(plan, _TILE_ELEMENTS))
        return 8 * _Workspace.elements(plan, tile) + 4 * tile  # and a few masks

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        cuts = cut_into_tiles(plan, _TILE_ELEMENTS)
        sources = [array.reshape(plan.shape) for array in inputs]
        result = out.reshape(plan.shape)
        workspace = _Workspace(plan, largest_tile(cuts))
        compute: Any = workspace.gradient if plan.gradient else workspace.forward
        with np.errstate(all="ignore", over="call", call=workspace.note_overflow):
            for spans in product(*map(_spans, cuts)):
                box, core, core_in_box = zip(*spans, strict=True)
                compute(*(source[box] for source in sources), result[core], core_in_box)


def _spans(cut: Cut) -> Iterator[tuple[slice, slice, slice]]:
    for start in range(0, cut.length, cut.step):
        stop = min(start + cut.step, cut.length)
        low = max(start - cut.before, 0)
        yield slice(low, stop + cut.after), slice(start, stop), slice(start - low, stop - low)


class _Workspace:
    """The operator on one tile, in memory that every tile reuses."""

    def __init__(self, plan: Plan, tile: int) -> None:
        self.plan = plan
        self.tile = tile
        self.memory = np.empty(self.elements(plan, tile), np.float64)
        self.lowest, self.highest = plan.float32_range
        self.overflowed = False
        # Otherwise D has a floor that keeps its powers within float64's range.
        self.may_overflow = plan.beta < 0 or plan.bias < 2 ** (-600 / (plan.beta + 1))

    @staticmethod
    def elements(plan: Plan, tile: int) -> int:
        """Three or four tiles, and three more that are padded along one axis."""
        padded = max(
            tile + tile // cut.widest * 2 * (max(axis.behind, axis.ahead) + 1)
            for axis, cut in zip(plan.axes, cut_into_tiles(plan, _TILE_ELEMENTS), strict=True)
            if axis.window > 1 or axis is plan.axes[-1]
        )
        return (4 if plan.gradient else 3) * tile + 3 * padded

    def note_overflow(self, *_: Any) -> None:
        self.overflowed = True

    def forward(self, x: Array, out: Array, core: tuple[slice, ...]) -> None:
        """Compute in float32 where that is accurate, and the other elements in float64."""
        remaining: Array = True
        if not self.plan.needs_float64:
            values, d, spare = self._start(x, np.float32)
            # D is at least the bias, so a usual bias saves a search for the minimum.
            lowest = self.plan.bias if self.plan.bias >= _USUAL_BIAS else float(d.min())
            # Square roots suit any finite D, so the usual Beta saves a search for the maximum.
            search = self.overflowed or self.plan.beta != 0.75
            highest = float(d.max()) if search else self.highest
            in_range = lowest >= self.lowest and highest <= self.highest
            remaining = in_range or ~((d >= self.lowest) & (d <= self.highest))[core]
            power = self._float32_power(d, spare, (lowest, highest))
            out[...] = np.divide(values, power, out=values)[core]
            if in_range:
                return
        values, d, power = self._start(x, np.float64)
        np.multiply(values, self._inverse_power(d, power), out=power)
        np.copyto(out, power[core], casting="unsafe", where=remaining)

    def gradient(self, x: Array, g: Array, out: Array, core: tuple[slice, ...]) -> None:
        """Always in float64: the terms can leave float32's range when the result does not."""
        values, d, leads, terms = self._start(x, np.float64)
        power = self._inverse_power(d, leads)
        np.divide(values, d, out=terms)
        terms *= g
        finite = self.may_overflow and np.isfinite(terms)
        terms *= power
        if self.may_overflow:
            np.clip(terms, -LARGEST_TERM, LARGEST_TERM, out=terms, where=finite)
        leads *= g
        self._sum_region(terms, mirrored=True)
        terms *= values
        terms *= self.plan.slope
        out[...] = np.subtract(leads, terms, out=leads)[core]

    def _start(self, x: Array, real: type[np.floating]) -> list[Array]:
        """Lay the memory out for `real`. Returns x in that type, D, and the spare tiles."""
        memory = self.memory.view(real)[: self.memory.size]
        split = (4 if self.plan.gradient else 3) * self.tile
        self.padded = memory[split:].reshape(3, -1)
        tiles = memory[:split].reshape(-1, self.tile)
        values, d, *spare = (tile[: x.size].reshape(x.shape) for tile in tiles)
        values[...] = x
        np.square(values, out=d)
        self._sum_region(d, mirrored=False)
        d *= self.plan.scale
        d += self.plan.bias
        return [values, d, *spare]

    def _float32_power(self, d: Array, spare: Array, bounds: tuple[float, float]) -> Array:
        beta = self.plan.beta
        if beta == 0.75:
            np.sqrt(d, out=d)
            return np.multiply(d, np.sqrt(d, out=spare), out=d)
        if beta not in (0.5, 1) and np.abs(beta * np.log(bounds)).max() < _LARGEST_FAST_EXPONENT:
            # exp and log are vectorised on processors where power is not.
            np.log(d, out=d)
            d *= beta
            return np.exp(d, out=d)
        d **= beta
        return d

    def _inverse_power(self, d: Array, out: Array) -> Array:
        np.power(d, -self.plan.beta, out=out)
        if self.may_overflow:
            np.minimum(out, LARGEST_POWER, out=out, where=(d > 0) & (d < np.inf))
        return out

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
        count, filled = size - gap * inner, size + gap * inner
        level, other, spare = self.padded
        spaced = level[:size].reshape(outer, length + gap, inner)
        spaced[:, :gap], spaced[:, gap:], level[size:filled] = 0, lines, 0
        start, span, window, sums = (gap - behind) * inner, inner, behind + ahead + 1, None
        while True:
            reusable = level
            if window & 1:
                if sums is None:  # the sums grow where their first part lies, which saves a copy
                    sums, reusable = level[start : start + size], spare
                else:
                    sums[:count] += level[start : start + count]
                start += span
            window >>= 1
            if not window:
                break
            filled -= span
            np.add(level[:filled], level[span : span + filled], out=other[:filled])
            level, other, span = other, reusable, 2 * span
        assert sums is not None
        lines[...] = sums.reshape(outer, length + gap, inner)[:, :length]

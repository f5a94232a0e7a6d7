"""The NumPy back end, which always works: array operations on one cache-sized tile at a time.

D is the base of the power: Bias + Alpha / LocalSize * the sum of squares.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from service.kernels.backend import Backend
from service.kernels.plan import LARGEST_POWER, LARGEST_TERM, Plan
from service.kernels.tiles import Box, Cut, blocks_of, cut_into_tiles, largest_tile
from service.spec.arrays import Array

# Large tiles keep rows long. The gradient needs more memory per element, so its tiles are smaller.
_TILE_ELEMENTS, _GRADIENT_TILE_ELEMENTS = 1 << 17, 1 << 16
# NumPy copies any row that is shorter than its buffer, so use a smaller buffer than the default.
_BUFFER_ELEMENTS = 256
# If beta * log(D) is larger than this, float32 keeps too few fraction bits for the accuracy bound.
_LARGEST_FAST_EXPONENT = 8
# D is never below the bias, so with a bias this large there is no need to search for its minimum.
_MIN_USUAL_BIAS = 0.01


class NumpyBackend(Backend):
    name = "numpy"

    def scratch_bytes(self, plan: Plan) -> int:
        tile = largest_tile(_cuts(plan))
        return 8 * _Workspace.elements(plan, tile) + 4 * tile  # and a few masks

    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        cuts = _cuts(plan)
        sources = [array.reshape(plan.shape) for array in inputs]
        result = out.reshape(plan.shape)
        workspace = _Workspace(plan, largest_tile(cuts))
        compute: Any = workspace.gradient if plan.gradient else workspace.forward
        with np.errstate(all="ignore", over="call", call=workspace.note_overflow):
            np.setbufsize(_BUFFER_ELEMENTS)  # until the block ends
            for core, box, core_in_box in blocks_of(cuts):
                compute(*(source[box] for source in sources), result[core], core_in_box)


def _cuts(plan: Plan) -> tuple[Cut, ...]:
    return cut_into_tiles(plan, _GRADIENT_TILE_ELEMENTS if plan.gradient else _TILE_ELEMENTS)


class _Workspace:
    """The operator on one tile, in memory that every tile reuses."""

    def __init__(self, plan: Plan, tile: int) -> None:
        self.plan = plan
        self.tile = tile
        self.memory = np.empty(self.elements(plan, tile), np.float64)
        self.lowest, self.highest = plan.float32_range
        self.overflowed = False
        self.summed_axes = [at for at, axis in enumerate(plan.axes) if axis.window > 1] or [3]
        # With Beta >= 0, a large enough bias keeps D's negative powers within float64's range.
        self.may_overflow = plan.beta < 0 or plan.bias < 2 ** (-600 / (plan.beta + 1))

    @staticmethod
    def elements(plan: Plan, tile: int) -> int:
        """Count the elements needed: one tile (three for the gradient), and three padded ones."""
        padded = max(
            tile + tile // cut.widest * 2 * (max(axis.behind, axis.ahead) + 1)
            for axis, cut in zip(plan.axes, _cuts(plan), strict=True)
            if axis.window > 1 or axis is plan.axes[-1]
        )
        return (3 if plan.gradient else 1) * tile + 3 * padded

    def note_overflow(self, *_: Any) -> None:
        self.overflowed = True

    def forward(self, x: Array, out: Array, core: Box) -> None:
        """Compute in float32 where that is accurate, and the other elements in float64."""
        remaining: Array = True
        if not self.plan.needs_float64:
            values, d, spare = self._compute_d(x, np.float32)
            lowest = self.plan.bias if self.plan.bias >= _MIN_USUAL_BIAS else float(d.min())
            # Beta 0.75 uses square roots, which work for any finite D, so it needs no maximum.
            search = self.overflowed or self.plan.beta != 0.75
            highest = float(d.max()) if search else self.highest
            in_range = lowest >= self.lowest and highest <= self.highest
            remaining = in_range or ~((d >= self.lowest) & (d <= self.highest))[core]
            power = self._float32_power(d, spare, (lowest, highest))
            np.divide(values[core], power[core], out=out, casting="unsafe")
            if in_range:
                return
        values, d, power = self._compute_d(x, np.float64)
        np.multiply(values, self._inverse_power(d, power), out=power)
        np.copyto(out, power[core], casting="unsafe", where=remaining)

    def gradient(self, x: Array, g: Array, out: Array, core: Box) -> None:
        """Compute in float64: the terms can leave float32's range when the result does not."""
        values, d, _, leads, terms = self._compute_d(x, np.float64)
        power = self._inverse_power(d, leads)
        np.divide(values, d, out=terms)
        terms *= g
        finite = self.may_overflow and np.isfinite(terms)
        terms *= power
        if self.may_overflow:
            np.clip(terms, -LARGEST_TERM, LARGEST_TERM, out=terms, where=finite)
        leads *= g
        np.multiply(self._region_sums(terms, of_terms=True), values, out=terms)
        terms *= self.plan.slope
        out[...] = np.subtract(leads, terms, out=leads)[core]

    def _compute_d(self, x: Array, real: type[np.floating]) -> list[Array]:
        """Compute D in the type `real`. Returns x in that type, D, and the spare tiles.

        Do not write to x. The next `_region_sums` overwrites D and the first spare tile.
        """
        memory = self.memory.view(real)[: self.memory.size]
        split = (3 if self.plan.gradient else 1) * self.tile
        self.padded = list(memory[split:].reshape(3, -1))
        values, *kept = (_view_like(x, tile) for tile in memory[:split].reshape(-1, self.tile))
        if x.dtype == real:
            values = x
        else:
            values[...] = x
        sums = self._region_sums(values, of_terms=False)
        d, spare = (_view_like(x, free) for free in self.padded[:2])
        np.multiply(sums, self.plan.scale, out=d)
        d += self.plan.bias
        return [values, d, spare, *kept]

    def _float32_power(self, d: Array, spare: Array, bounds: tuple[float, float]) -> Array:
        beta = self.plan.beta
        if beta == 0.75:
            np.sqrt(d, out=d)
            return np.multiply(d, np.sqrt(d, out=spare), out=d)
        limit = math.exp(min(_LARGEST_FAST_EXPONENT / abs(beta), 100))
        if beta not in (0.5, 1) and 1 / limit < bounds[0] and bounds[1] < limit:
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

    def _region_sums(self, values: Array, of_terms: bool) -> Array:
        """Sum the squares over each region, or the gradient's terms over each mirrored one."""
        squared = not of_terms
        for at in self.summed_axes:
            _, behind, ahead = self.plan.axes[at]
            reach = (ahead, behind) if of_terms else (behind, ahead)
            values, squared = _window_sums(values, squared, at, *reach, self.padded), False
        return values


def _view_like(array: Array, memory: Array) -> Array:
    return memory[: array.size].reshape(array.shape)


def _window_sums(
    values: Array, squared: bool, axis: int, behind: int, ahead: int, buffers: list[Array]
) -> Array:
    """The window sums of the values or their squares along an axis, without subtracting.

    Sums of 1, 2, 4, ... neighbours are built by doubling, and the window's binary digits pick
    among them. Zeros between the lines let each step be one addition of flat arrays.

    `values` may lie in the last of the three buffers. `buffers` is reordered to put the sums last.
    """
    length, inner, gap = values.shape[axis], math.prod(values.shape[axis + 1 :]), max(behind, ahead)
    before, shape = (slice(None),) * axis, list(values.shape)
    shape[axis] += gap
    size = math.prod(shape)
    level, other, spare = buffers
    spaced = level[:size].reshape(shape)
    lines = spaced[(*before, slice(gap, None))]
    if squared:
        np.square(values, out=lines)
    else:
        lines[...] = values
    if min(behind, ahead) >= length - 1 > 8:  # every window holds its whole line
        lines[...] = np.add.reduce(lines, axis, np.float64, keepdims=True)
        buffers.reverse()
        return lines
    count, filled = size - gap * inner, size + gap * inner
    spaced[(*before, slice(gap))], level[size:filled] = 0, 0
    start, span, window, sums = (gap - behind) * inner, inner, behind + ahead + 1, None
    while True:
        reusable = level
        if window & 1:
            if sums is None:  # accumulating in the first part's buffer saves a copy
                sums, reusable = level[start : start + size], spare
                buffers[:] = other, spare, level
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
    return sums.reshape(shape)[(*before, slice(length))]

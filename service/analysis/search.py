"""Ranks the conventions by how well each reproduces an output."""

import math
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from service.analysis.conventions import Convention, conventions
from service.analysis.fitting import Samples
from service.kernels.registry import choose
from service.spec.arrays import Array
from service.spec.layouts import Layout, as_nchw
from service.spec.parameters import Parameters

_SAMPLE_ELEMENTS = 1 << 19
_SAMPLE_POINTS = 1500
_FINALISTS = 8
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Beliefs(NamedTuple):
    size: int | None = None
    alpha: float | None = None
    beta: float | None = None
    bias: float | None = None


class Candidate(NamedTuple):
    convention: Convention
    parameters: Parameters
    error: float  # the largest relative error, over every element
    beta_settled: bool


class Verdict(NamedTuple):
    ranked: list[Candidate]
    matches: list[Candidate]  # those that fit, and that the data cannot tell from the best
    tolerance: float


def identify(
    x: Array, y: Array, beliefs: Beliefs, progress: Callable[[int, int], object]
) -> Verdict:
    precision = np.finfo(min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize))
    # Other implementations round after every step, and promise less than this one does.
    tolerance = 5e-3 if precision.bits == 16 else 2e-5
    with np.errstate(all="ignore"):
        fitted = _fit_all(x, y, beliefs, float(precision.tiny), progress)
        ranked = []
        for _, convention, parameters, settled in fitted[:_FINALISTS]:
            error = _largest_error(x, y, convention.layout, parameters, float(precision.tiny))
            ranked.append(Candidate(convention, parameters, error, settled))
    best = min((each.error for each in ranked), default=math.inf)
    limit = min(tolerance, 3 * best + float(precision.eps))
    ranked.sort(key=lambda each: max(each.error, limit))  # stable: equals keep the plainest first
    return Verdict(ranked, [each for each in ranked if each.error <= limit], tolerance)


def _fit_all(
    x: Array, y: Array, beliefs: Beliefs, tiny: float, progress: Callable[[int, int], object]
) -> list[tuple[float, Convention, Parameters, bool]]:
    images = np.unique(
        np.linspace(0, len(x) - 1, min(len(x), max(1, _SAMPLE_ELEMENTS // x[0].size))).astype(int)
    )
    x, y = x[images].astype(np.float64), y[images].astype(np.float64)
    log_ratios = np.log(x / y)
    usable = np.flatnonzero(np.isfinite(log_ratios) & (np.abs(y) >= tiny))
    if not len(usable):
        return []
    chosen = np.random.default_rng(0).choice(
        usable, min(len(usable), _SAMPLE_POINTS), replace=False
    )
    points = np.unravel_index(chosen, x.shape)
    summer = cache(lambda layout: _RegionSums(x, points, layout))

    fitted, seen = [], set()
    candidates = list(conventions(beliefs.size, beliefs.alpha is not None))
    for done, convention in enumerate(candidates, 1):
        progress(done, len(candidates))
        scale = None if beliefs.alpha is None else beliefs.alpha / (convention.divisor or 1)
        reach = convention.reach(as_nchw(x, convention.layout).shape)
        # A size of 1 or the volume is the same sum in both layouts, and so on: keep the first.
        in_memory = reach if convention.layout == "NCHW" else (reach[0], *reach[2:], reach[1])
        if (key := (in_memory, convention.window, scale)) in seen:
            continue
        seen.add(key)
        samples = Samples(summer(convention.layout)(reach), log_ratios[points])
        fit = samples.roundest(convention.window, scale, beliefs.beta, beliefs.bias)
        parameters = convention.parameters(fit.scale, fit.beta, fit.bias)
        if max(abs(parameters.alpha), abs(parameters.bias)) < _FLOAT32_MAX:
            settled = beliefs.beta is not None or samples.settles_beta(fit, scale, beliefs.bias)
            fitted.append((fit.residual, convention, parameters, settled))
    floor = 1.5 * min((each[0] for each in fitted), default=0) + 1e-8
    return sorted(fitted, key=lambda each: max(each[0], floor))


class _RegionSums:
    """Sums of squares round some elements, from a summed-area table in extended precision."""

    def __init__(self, x: Array, points: tuple[Array, ...], layout: Layout) -> None:
        squares = np.nan_to_num(as_nchw(x, layout) ** 2, posinf=0).astype(np.longdouble)
        self.table = np.pad(squares.cumsum(1).cumsum(2).cumsum(3), [(0, 0), *[(1, 0)] * 3])
        self.points = (points[0], points[3], *points[1:3]) if layout == "NHWC" else points

    def __call__(self, reach: tuple[tuple[int, int], ...]) -> Array:
        bounds = [
            ((np.maximum(at - behind, 0), -1), (np.minimum(at + ahead + 1, end - 1), 1))
            for at, (behind, ahead), end in zip(
                self.points[1:], reach[1:], self.table.shape[1:], strict=True
            )
        ]
        corners = (zip(*corner, strict=True) for corner in product(*bounds))
        total: Array = sum(
            math.prod(signs) * self.table[self.points[0], *at] for at, signs in corners
        )
        return total.astype(np.float64)


def _largest_error(
    x: Array, y: Array, layout: Layout, parameters: Parameters, tiny: float
) -> float:
    backend, largest = choose("numpy").backend, 0.0
    step = max(1, _SAMPLE_ELEMENTS // x[0].size)
    for start in range(0, len(x), step):
        source, wanted = (
            as_nchw(each[start : start + step], layout).astype(np.float32) for each in (x, y)
        )
        result = np.empty_like(source)
        backend.compute(parameters, [source], result)
        same = (result == wanted) | (np.isnan(result) & np.isnan(wanted))
        errors = np.abs(result - wanted) / np.maximum(np.abs(wanted), tiny)
        largest = max(
            largest,
            float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(where=~same, initial=0)),
        )
    return largest

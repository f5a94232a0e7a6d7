"""Finds the conventions that reproduce an output."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from service.analysis import blocks
from service.analysis.comparison import Case, Progress, Tolerance
from service.analysis.conventions import (
    LARGEST_SEARCHED_SIZE,
    USUAL_LAYOUTS,
    Convention,
    conventions,
)
from service.analysis.fitting import Samples
from service.spec.arrays import Array
from service.spec.layouts import NCHW, Layout, as_nchw, from_nchw, in_nchw_order
from service.spec.parameters import Parameters

_SAMPLE_ELEMENTS = 1 << 19
_SAMPLE_POINTS = 1500
_FINALISTS = 8
_LARGEST_IMAGE = 1 << 21  # a fit takes about 100 bytes an element, so larger images are cropped
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Beliefs(NamedTuple):
    """The values that the user thinks the framework was given."""

    size: int | None = None
    alpha: float | None = None
    beta: float | None = None
    bias: float | None = None


class Candidate(NamedTuple):
    convention: Convention
    parameters: Parameters
    error: float  # over the samples while fitting; in a Verdict, the largest over every element
    beta_settled: bool  # no other beta fits as well


class Verdict(NamedTuple):
    ranked: list[Candidate]
    matches: list[Candidate]  # the candidates that fit, and that the data cannot tell from the best


def identify(
    x: Array,
    y: Array,
    layouts: Sequence[Layout],
    beliefs: Beliefs,
    tolerance: Tolerance,
    progress: Progress,
) -> Verdict:
    """`x` and `y` have the same axes, which one of the `layouts` names."""
    ranked = []
    for each in _fit(x, y, layouts, beliefs, tolerance.tiny, progress):
        case = _case([x], y, each.convention.layout, each.parameters, tolerance)
        ranked.append(each._replace(error=case.compare(progress).worst.error))
    best = min((each.error for each in ranked), default=math.inf)
    limit = min(tolerance.rtol, 3 * best + tolerance.eps)
    ranked.sort(key=lambda each: max(each.error, limit))  # stable: equals keep the plainest first
    return Verdict(ranked, [each for each in ranked if each.error <= limit])


def explain(
    case: Case, layout: Layout, suspect: Sequence[int], progress: Progress
) -> tuple[Convention, Parameters] | None:
    """Another reading of the same size under which a mismatching output is right.

    If the convention's divisor is None, the output also needs another alpha, beta or bias.
    """
    *inputs, y = (from_nchw(each, layout) for each in (*case.inputs, case.output))
    in_file = [suspect[NCHW.index(axis)] for axis in layout]
    layouts = list(dict.fromkeys([layout, *USUAL_LAYOUTS[len(layout)]]))
    given = case.parameters

    def candidates() -> Iterator[tuple[Convention, Parameters]]:
        for each in conventions(given.local_size, True, layouts):
            yield each, each.parameters(given.alpha / (each.divisor or 1), given.beta, given.bias)
        if len(inputs) == 1:
            beliefs = Beliefs(size=given.local_size)
            for fit in _fit(inputs[0], y, layouts, beliefs, case.tolerance.tiny, progress):
                yield fit.convention, fit.parameters

    for convention, parameters in candidates():
        other = _case(inputs, y, convention.layout, parameters, case.tolerance)
        if other.is_right(in_nchw_order(in_file, convention.layout, 0), progress):
            return convention, parameters
    return None


def _case(
    inputs: Sequence[Array], y: Array, layout: Layout, parameters: Parameters, tolerance: Tolerance
) -> Case:
    return Case([as_nchw(x, layout) for x in inputs], as_nchw(y, layout), parameters, tolerance)


def _fit(
    x: Array, y: Array, layouts: Sequence[Layout], beliefs: Beliefs, tiny: float, progress: Progress
) -> list[Candidate]:
    """The few conventions that best fit a sample of the elements, each with its parameters."""
    with np.errstate(all="ignore"):
        box, inner = _sample(x.shape, layouts, beliefs.size or LARGEST_SEARCHED_SIZE)
        x, y = (blocks.read(each[box], np.float64) for each in (x, y))
        log_ratios = np.full(x.shape, np.nan)
        log_ratios[inner] = np.log(x[inner] / y[inner])
        usable = np.flatnonzero(np.isfinite(log_ratios) & (np.abs(y) >= tiny))
        if not len(usable):
            return []
        chosen = np.random.default_rng(0).choice(
            usable, min(len(usable), _SAMPLE_POINTS), replace=False
        )
        points = np.unravel_index(chosen, x.shape)
        summer = cache(lambda layout: _RegionSums(x, points, layout))

        fitted, seen = [], set()
        candidates = list(conventions(beliefs.size, beliefs.alpha is not None, layouts))
        for done, convention in enumerate(candidates, 1):
            progress(done, len(candidates))
            scale = None if beliefs.alpha is None else beliefs.alpha / (convention.divisor or 1)
            reach = convention.reach(as_nchw(x, convention.layout).shape)
            # Two conventions can sum the same elements, as the volume does in any layout.
            by_array_axis = tuple(reach[NCHW.index(axis)] for axis in convention.layout)
            if (key := (by_array_axis, convention.window, scale)) in seen:
                continue
            seen.add(key)
            samples = Samples(summer(convention.layout)(reach), log_ratios[points])
            fit = samples.roundest(convention.window, scale, beliefs.beta, beliefs.bias)
            parameters = convention.parameters(fit.scale, fit.beta, fit.bias)
            if max(abs(parameters.alpha), abs(parameters.bias)) < _FLOAT32_MAX:
                settled = beliefs.beta is not None or samples.settles_beta(fit, scale, beliefs.bias)
                fitted.append(Candidate(convention, parameters, fit.residual, settled))
    floor = 1.5 * min((each.error for each in fitted), default=0) + 1e-8
    return sorted(fitted, key=lambda each: max(each.error, floor))[:_FINALISTS]


def _sample(
    shape: tuple[int, ...], layouts: Sequence[Layout], reach: int
) -> tuple[blocks.Box, blocks.Box]:
    """Evenly spaced images, cropped if need be; and in those, where no window meets the crop."""
    steps, sizes = [1] * len(shape), list(shape)
    batch, *others = {layout.find("N") for layout in layouts}
    if batch >= 0 and not others:
        wanted = max(1, _SAMPLE_ELEMENTS * shape[batch] // math.prod(shape))
        steps[batch] = -(-shape[batch] // wanted)
        sizes[batch] = -(-shape[batch] // steps[batch])
    inner = list(sizes)
    while math.prod(sizes) > _LARGEST_IMAGE:
        longest = sizes.index(max(sizes))
        sizes[longest] //= 2
        inner[longest] = max(1, sizes[longest] - reach)
    box = tuple(slice(0, size * step, step) for size, step in zip(sizes, steps, strict=True))
    return box, tuple(map(slice, inner))


class _RegionSums:
    """Sums of squares round some elements, from a summed-area table in extended precision."""

    def __init__(self, x: Array, points: tuple[Array, ...], layout: Layout) -> None:
        squares = np.nan_to_num(as_nchw(x, layout) ** 2, posinf=0).astype(np.longdouble)
        self.table = np.pad(squares.cumsum(1).cumsum(2).cumsum(3), [(0, 0), *[(1, 0)] * 3])
        by_axis = dict(zip(layout, points, strict=True))
        self.points = [by_axis.get(axis, np.zeros_like(points[0])) for axis in NCHW]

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

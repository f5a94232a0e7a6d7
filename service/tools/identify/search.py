"""Finds the conventions that reproduce an output."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from service.kernels.tiles import Box
from service.spec.arrays import Array
from service.spec.layouts import NCHW, Layout, as_nchw, from_nchw, in_nchw_order, without_depth
from service.spec.parameters import FLOAT32_OVERFLOW, Parameters
from service.tools.compare.comparison import Case, Tolerance
from service.tools.files import file_arrays
from service.tools.identify.conventions import (
    MAX_SEARCHED_SIZE,
    USUAL_LAYOUTS,
    Convention,
    conventions,
)
from service.tools.identify.fitting import Samples
from service.tools.progress import with_bar

_SAMPLE_ELEMENTS = 1 << 19
_SAMPLE_POINTS = 1500
_FINALISTS = 8  # how many conventions are compared with every element
_LARGEST_IMAGE = 1 << 21  # in elements; a larger image is cropped, to limit a fit's memory


class Beliefs(NamedTuple):
    """The values that the user thinks the framework was given."""

    size: int | None = None
    alpha: float | None = None
    beta: float | None = None
    bias: float | None = None


class Candidate(NamedTuple):
    convention: Convention
    parameters: Parameters
    # While fitting, the next two cover only the samples. In a Verdict, they cover every element.
    mismatches: int
    error: float  # the root mean square while fitting, and the largest in a Verdict
    beta_settled: bool  # no other beta fits as well


class Verdict(NamedTuple):
    ranked: list[Candidate]
    matches: list[Candidate]  # the candidates that fit, and fit about as well as the best one


class Finding(NamedTuple):
    verdict: Verdict
    output_layouts: dict[Layout, Layout]  # from each possible input layout to the output's layout


# The output, transposed to the input's axis order, and the pairs of input layout and output layout
# that lead to this transposition.
Pairing = tuple[Array, dict[Layout, Layout]]


def pairings(x: Array, y: Array, sources: list[Layout], targets: list[Layout]) -> list[Pairing]:
    """Return the ways in which the output's elements may correspond to the input's.

    `sources` are the input's possible layouts, and `targets` the output's. Equal ones come first.
    """
    found: dict[tuple[int, ...], Pairing] = {}
    for source, target in sorted(product(sources, targets), key=lambda pair: pair[0] != pair[1]):
        if as_nchw(y, target).shape == as_nchw(x, source).shape:
            aligned = from_nchw(as_nchw(y, target), source)
            _, layouts = found.setdefault(aligned.squeeze().strides, (aligned, {}))
            layouts.setdefault(source, target)
    return list(found.values())


def best_finding(
    x: Array, pairings: list[Pairing], beliefs: Beliefs, tolerance: Tolerance
) -> Finding:
    """Try each pairing, and return the first finding with a match, or else the closest finding."""
    findings = []
    for y, layouts in pairings:
        findings.append(Finding(identify(x, y, list(layouts), beliefs, tolerance), layouts))
        if findings[-1].verdict.matches:
            return findings[-1]
    return min(
        findings,
        key=lambda each: (
            [(one.mismatches, one.error) for one in each.verdict.ranked] or [(math.inf,)]
        ),
    )


def identify(
    x: Array, y: Array, layouts: Sequence[Layout], beliefs: Beliefs, tolerance: Tolerance
) -> Verdict:
    """Rank the conventions by how many elements they fit, and then by their largest error.

    `x` and `y` have the same axes, which one of the `layouts` names.
    """
    ranked = []
    for each in _best_candidates(x, y, layouts, beliefs, tolerance):
        found = _case([x], y, each.convention.layout, each.parameters, tolerance).compare()
        ranked.append(each._replace(mismatches=found.mismatches, error=found.worst.error))
    best = min((each.error for each in ranked), default=math.inf)
    limit = min(tolerance.rtol, 3 * best + tolerance.eps)
    # The sort is stable, so among equals the simplest stays first.
    ranked.sort(key=lambda each: (each.mismatches, max(each.error, limit)))
    return Verdict(ranked, [each for each in ranked if each.error <= limit])


def other_convention(
    case: Case, layout: Layout, suspect: Sequence[int], refit: bool
) -> tuple[Convention, Parameters] | None:
    """Find another convention that makes a mismatching output right, with the same size.

    With `refit`, Alpha, Beta and Bias are fitted too, which is possible only for a forward output.
    """
    height = "DH" if "D" in layout else "H"  # the case's arrays have D and H merged into one axis
    layout = without_depth(layout)
    *inputs, y = (from_nchw(each, layout) for each in (*case.inputs, case.output))
    in_file = [suspect[NCHW.index(axis)] for axis in layout]
    layouts = list(dict.fromkeys([layout, *USUAL_LAYOUTS[len(layout)]]))
    size, alpha, beta, bias = case.parameters[:4]
    candidates = []
    if not refit:
        for each in conventions(size, True, layouts):
            candidates.append((each, each.parameters(alpha / (each.divisor or 1), beta, bias)))
    elif len(inputs) == 1:
        for fit in _best_candidates(inputs[0], y, layouts, Beliefs(size), case.tolerance):
            candidates.append((fit.convention, fit.parameters))
    for convention, parameters in candidates:
        other = _case(inputs, y, convention.layout, parameters, case.tolerance)
        if other.is_right(in_nchw_order(in_file, convention.layout, 0)):
            return convention._replace(layout=convention.layout.replace("H", height)), parameters
    return None


def _case(
    inputs: Sequence[Array], y: Array, layout: Layout, parameters: Parameters, tolerance: Tolerance
) -> Case:
    return Case([as_nchw(x, layout) for x in inputs], as_nchw(y, layout), parameters, tolerance)


def _best_candidates(
    x: Array, y: Array, layouts: Sequence[Layout], beliefs: Beliefs, tolerance: Tolerance
) -> list[Candidate]:
    """Return the few conventions that best fit a sample of the elements, with their parameters."""
    beta, bias = beliefs.beta, beliefs.bias
    with np.errstate(all="ignore"):
        promising = _promising_conventions(x, y, layouts, beliefs, tolerance)
        # Outliers are dropped only as a last resort: a few large values may be all the evidence.
        for trimming in (False, True):
            fitted = []
            for convention, scale, samples in with_bar(promising, "fit"):
                known = (scale, beta, bias)
                good = samples.without_outliers(*known, tolerance.rtol) if trimming else samples
                fit = good.best_rounded(convention.window, *known)
                parameters = convention.parameters(fit.scale, fit.beta, fit.bias)
                if max(abs(parameters.alpha), abs(parameters.bias)) < FLOAT32_OVERFLOW:
                    settled = beta is not None or good.determines_beta(fit, scale, bias)
                    misses = int((samples.errors(fit) > tolerance.rtol).sum())
                    fitted.append(Candidate(convention, parameters, misses, fit.residual, settled))
            if any(not each.mismatches for each in fitted):
                break
    # Residuals that differ only by noise count as equal, which keeps the simplest first.
    _, best = min(((each.mismatches, each.error) for each in fitted), default=(0, 0))
    fitted.sort(key=lambda each: (each.mismatches, max(each.error, 1.5 * best + 1e-8)))
    return fitted[:_FINALISTS]


def _promising_conventions(
    x: Array, y: Array, layouts: Sequence[Layout], beliefs: Beliefs, tolerance: Tolerance
) -> list[tuple[Convention, float | None, Samples]]:
    """Return the conventions worth fitting, each with its scale (if known) and its samples."""
    box, inner = _sample_boxes(x.shape, layouts, beliefs.size or MAX_SEARCHED_SIZE)
    x, y = (file_arrays.read(each[box], np.float64) for each in (x, y))
    log_ratios = np.full(x.shape, np.nan)
    log_ratios[inner] = np.log(x[inner] / y[inner])
    usable = np.flatnonzero(np.isfinite(log_ratios) & (np.abs(y) >= tolerance.tiny))
    if not len(usable):
        return []
    generator = np.random.default_rng(0)
    chosen = generator.choice(usable, min(len(usable), _SAMPLE_POINTS), replace=False)
    points = np.unravel_index(chosen, x.shape)
    table = lru_cache(1)(lambda layout: _RegionSums(x, points, layout))  # each one is large

    # Two conventions can sum the same elements, as the volume does in any layout.
    by_reach: dict[object, Samples] = {}
    distinct: dict[object, tuple[Convention, float | None, Samples]] = {}
    for convention in conventions(beliefs.size, beliefs.alpha is not None, layouts):
        scale = None if beliefs.alpha is None else beliefs.alpha / (convention.divisor or 1)
        reach = convention.reach(as_nchw(x, convention.layout).shape)
        key = tuple(reach[NCHW.index(axis)] for axis in convention.layout)
        if key not in by_reach:
            by_reach[key] = Samples(table(convention.layout)(reach), log_ratios[points])
        distinct.setdefault((key, convention.window, scale), (convention, scale, by_reach[key]))
    scatters = sorted(each.scatter for each in by_reach.values())[:_FINALISTS]
    limit = max(scatters[-1], 2 * scatters[0], tolerance.eps)
    return [each for each in distinct.values() if each[-1].scatter <= limit]


def _sample_boxes(shape: tuple[int, ...], layouts: Sequence[Layout], reach: int) -> tuple[Box, Box]:
    """Choose evenly spaced images, cropped if they are large.

    Return the box that selects them, and an inner box of elements whose windows are not cropped.
    """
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
    """Window sums of squares at chosen elements, from a summed-area table in extended precision."""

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

"""Fits (input / output) = (bias + scale * sum)^beta, for whichever of the three are unknown."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from service.spec.arrays import Array

_BETAS = np.geomspace(0.04, 10, 17)
_USUAL_BETAS = (0.75, 0.5, 1.0)
_NEIGHBOURS = 4  # on each side, for the running median
_MIN_SAMPLES_TO_TRIM = 30  # with fewer, an outlier cannot be told from the rest


class Fit(NamedTuple):
    residual: float
    scale: float
    beta: float
    bias: float


class Samples:
    """The window's sum of squares and log(input / output), at some elements of a tensor."""

    def __init__(self, sums: Array, log_ratios: Array) -> None:
        order = np.argsort(sums)
        self.sums, self.log_ratios = sums[order], log_ratios[order]

    @cached_property
    def _deviations(self) -> Array:
        """Each ratio's distance from the median of those with the nearest sums.

        With the right window the ratio rises or falls steadily with the sum, whatever the
        parameters, and then it is its own running median.
        """
        padded = np.pad(self.log_ratios, _NEIGHBOURS, "edge")
        runs = np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOURS + 1)
        deviations: Array = np.abs(self.log_ratios - np.sort(runs)[:, _NEIGHBOURS])
        return deviations

    @cached_property
    def scatter(self) -> float:
        """How badly the sums predict most ratios. It is much cheaper than a fit."""
        return float(np.quantile(self._deviations, 0.75))

    def errors(self, fit: Fit) -> Array:
        """Return each sample's relative error, which is infinite where the fit has no value."""
        errors = np.abs(fit.beta * np.log(fit.bias + fit.scale * self.sums) - self.log_ratios)
        return np.where(np.isnan(errors), np.inf, errors)

    def without_outliers(
        self, scale: float | None, beta: float | None, bias: float | None, rtol: float
    ) -> "Samples":
        """Drop samples that lie far from a fit of the rest. One outlier can ruin least squares."""
        if len(self.sums) < _MIN_SAMPLES_TO_TRIM:
            return self
        kept = self._deviations <= max(rtol, float(np.median(self._deviations)))
        kept[[0, -1]] = False  # the running median cannot judge the two ends
        for _ in range(3):
            fit = Samples(self.sums[kept], self.log_ratios[kept]).best(scale, beta, bias)
            errors, before = self.errors(fit), kept
            kept = errors <= max(rtol, 8 * float(np.median(errors)))
            if kept.all() or (kept == before).all():
                break
        return Samples(self.sums[kept], self.log_ratios[kept])

    def fit_for_beta(self, scale: float | None, beta: float, bias: float | None) -> Fit:
        """Fit for one beta, by least squares on the relative error of bias + scale * sum."""
        weights = np.exp(-self.log_ratios / beta) if beta else np.ones_like(self.sums)
        values, columns = [scale, bias], [self.sums * weights, weights]
        target = 1 - (scale or 0) * columns[0] - (bias or 0) * columns[1]
        free = [at for at, value in enumerate(values) if value is None]
        norms = np.array([np.linalg.norm(columns[at]) or 1 for at in free])
        if free and np.isfinite(norms).all() and np.isfinite(target).all():
            matrix = np.stack([columns[at] for at in free], axis=1) / norms
            for at, value in zip(free, np.linalg.lstsq(matrix, target)[0] / norms, strict=True):
                values[at] = float(value)
        fit = Fit(0, values[0] or 0.0, beta, values[1] or 0.0)
        return fit._replace(residual=float(np.sqrt(np.mean(self.errors(fit) ** 2))))

    def best(self, scale: float | None, beta: float | None, bias: float | None) -> Fit:
        if beta is not None:
            return self.fit_for_beta(scale, beta, bias)
        fits = [self.fit_for_beta(scale, each, bias) for each in _BETAS]
        for _ in range(24):  # narrow the search around the best beta so far
            at = int(np.argmin([fit.residual for fit in fits]))
            fits = fits[max(at - 1, 0) : at + 2]
            middles = [(low.beta + high.beta) / 2 for low, high in pairwise(fits)]
            fits += [self.fit_for_beta(scale, each, bias) for each in middles]
            fits.sort(key=lambda fit: fit.beta)
        return min(fits)

    def best_rounded(
        self, window: int, scale: float | None, beta: float | None, bias: float | None
    ) -> Fit:
        """Return the best fit, with each unknown cut to the fewest digits that the data allow."""
        fit = self.best(scale, beta, bias)
        allowed = _residual_limit(fit)

        def first(fits: Iterable[Fit]) -> Fit:
            return next((each for each in fits if each.residual <= allowed), fit)

        if beta is None:
            betas = [*_USUAL_BETAS, *roundings(fit.beta)]
            fit = first(self.fit_for_beta(scale, each, bias) for each in betas)
        if bias is None:
            fit = first(
                self.fit_for_beta(scale, fit.beta, each)
                for each in [1.0, 0.0, *roundings(fit.bias)]
            )
        if scale is None:
            scales = [alpha / window for alpha in roundings(fit.scale * window)]
            fit = first(self.fit_for_beta(each, fit.beta, fit.bias) for each in scales)
        return fit._replace(beta=float(fit.beta))

    def determines_beta(self, fit: Fit, scale: float | None, bias: float | None) -> bool:
        """Whether only this beta fits. Others do too if the sums are much smaller than the bias."""
        other = self.fit_for_beta(scale, 1.05 * fit.beta, bias)
        return other.residual > _residual_limit(fit)


def _residual_limit(fit: Fit) -> float:
    """Return the largest residual that differs from the fit's only by noise and rounding."""
    return 1.3 * fit.residual + 1e-7


def roundings(value: float) -> list[float]:
    return [float(f"{value:.{digits}g}") for digits in range(1, 8)]

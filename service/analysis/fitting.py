"""Fits (input / output) = (bias + scale * sum)^beta, for whichever of the three are unknown."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from service.spec.arrays import Array

_BETAS = np.geomspace(0.04, 10, 17)
_USUAL_BETAS = (0.75, 0.5, 1.0)


class Fit(NamedTuple):
    residual: float
    scale: float
    beta: float
    bias: float


class Samples:
    """Region sums, and the logarithm of input over output at the same elements."""

    def __init__(self, sums: Array, log_ratios: Array) -> None:
        self.sums, self.log_ratios = sums, log_ratios

    def linear(self, scale: float | None, beta: float, bias: float | None) -> Fit:
        """With beta fixed, D is linear in the other two. Least squares on its relative error."""
        weights = np.exp(-self.log_ratios / beta) if beta else np.ones_like(self.sums)
        values, columns = [scale, bias], [self.sums * weights, weights]
        target = 1 - sum(
            (value or 0) * column for value, column in zip(values, columns, strict=True)
        )
        free = [at for at, value in enumerate(values) if value is None]
        norms = np.array([np.linalg.norm(columns[at]) or 1 for at in free])
        if free and np.isfinite(norms).all():
            matrix = np.stack([columns[at] for at in free], axis=1) / norms
            if np.isfinite(target).all():
                for at, value in zip(free, np.linalg.lstsq(matrix, target)[0] / norms, strict=True):
                    values[at] = float(value)
        scale, bias = values[0] or 0.0, values[1] or 0.0
        errors = beta * np.log(bias + scale * self.sums) - self.log_ratios
        residual = float(np.sqrt(np.mean(errors**2)))
        return Fit(residual if math.isfinite(residual) else math.inf, scale, beta, bias)

    def best(self, scale: float | None, beta: float | None, bias: float | None) -> Fit:
        if beta is not None:
            return self.linear(scale, beta, bias)
        betas = _BETAS
        fits = [self.linear(scale, each, bias) for each in betas]
        for _ in range(24):  # halve the bracket round the best
            at = int(np.argmin([fit.residual for fit in fits]))
            fits = fits[max(at - 1, 0) : at + 2]
            middles = [(low.beta + high.beta) / 2 for low, high in pairwise(fits)]
            fits = sorted(
                [*fits, *(self.linear(scale, each, bias) for each in middles)],
                key=lambda fit: fit.beta,
            )
        return min(fits)

    def roundest(
        self, window: int, scale: float | None, beta: float | None, bias: float | None
    ) -> Fit:
        """The best fit, with each unknown cut to the fewest digits that the data allow."""
        fit = self.best(scale, beta, bias)
        allowed = _as_good_as(fit)

        def first(values: Iterable[float], refit: Callable[[float], Fit]) -> Fit:
            return next((each for each in map(refit, values) if each.residual <= allowed), fit)

        if beta is None:
            fit = first(
                [*_USUAL_BETAS, *_roundings(fit.beta)], lambda each: self.linear(scale, each, bias)
            )
        if bias is None:
            fit = first(
                [1.0, 0.0, *_roundings(fit.bias)], lambda each: self.linear(scale, fit.beta, each)
            )
        if scale is None:
            scales = [alpha / window for alpha in _roundings(fit.scale * window)]
            fit = first(scales, lambda each: self.linear(each, fit.beta, fit.bias))
        return fit._replace(beta=float(fit.beta))

    def settles_beta(self, fit: Fit, scale: float | None, bias: float | None) -> bool:
        """False if another beta does as well, as it does when the sums barely move D."""
        other = self.linear(scale, 1.05 * fit.beta, bias)
        return other.residual > _as_good_as(fit)


def _as_good_as(fit: Fit) -> float:
    """The largest residual that differs from the fit's only by noise and float32's rounding."""
    return 1.3 * fit.residual + 1e-7


def _roundings(value: float) -> list[float]:
    return [float(f"{value:.{digits}g}") for digits in range(1, 8)]

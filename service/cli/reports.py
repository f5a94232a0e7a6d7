"""How `compare` and `identify` take a tolerance, and put their findings into words."""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from service.analysis import file_arrays
from service.analysis.comparison import AXIS_NAMES, DEFAULT_RTOL, Case, Comparison, Tolerance
from service.analysis.conventions import Convention
from service.analysis.search import explain
from service.cli.terminal import argparse_type, enumeration
from service.spec.arrays import Array
from service.spec.layouts import NCHW, Layout
from service.spec.parameters import Parameters, finite_float32

MISMATCH, CANNOT_TELL = 3, 4  # exit codes

_RANGES_SHOWN = 8


def add_tolerance_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ", ".join(f"{value:g} in {name}" for name, value in DEFAULT_RTOL.items())
    for flag, description in (
        ("--rtol", f"the relative tolerance (default {defaults})"),
        ("--atol", "an absolute one, added to it (default: float32's smallest normal number)"),
    ):
        parser.add_argument(flag, type=argparse_type(_not_negative), metavar="X", help=description)


def _not_negative(value: Any) -> float:
    if (number := finite_float32(value)) < 0:
        raise ValueError(f"expected at least 0, found {number}")
    return number


def as_json(comparison: Comparison) -> dict[str, Any]:
    worst = comparison.worst
    return {
        "elements": math.prod(comparison.shape),
        "mismatches": comparison.mismatches,
        "worst": {
            "index": worst.position,
            "expected": _json_number(worst.expected),
            "actual": _json_number(worst.actual),
        },
        "axes": {
            axis: np.flatnonzero(flags).tolist()
            for axis, flags in zip(NCHW, comparison.axes, strict=True)
        },
    }


def _json_number(value: float) -> float | str:
    """Write NaN and the infinities, which JSON lacks, as strings. The service does the same."""
    return value if math.isfinite(value) else json.dumps(value)


def headline(comparison: Comparison, rivals: Sequence[str] = ()) -> str:
    elements, within = math.prod(comparison.shape), f"a relative {comparison.rtol:g}"
    if not comparison.mismatches:
        verdict = "The data cannot tell" if rivals else "Match"
        return f"{verdict}: all {elements:,} elements are within {within}"
    return f"Mismatch: {comparison.mismatches:,} of {elements:,} elements are not within {within}"


def as_text(comparison: Comparison, rivals: Sequence[str] = ()) -> list[str]:
    worst = comparison.worst
    place = ", ".join(f"{name} {at}" for name, at in zip(AXIS_NAMES, worst.position, strict=True))
    error = f" (relative error {worst.error:.2g})" if math.isfinite(worst.error) else ""
    lines = [
        headline(comparison, rivals),
        f"Worst: {place}: expected {worst.expected:.8g}, found {worst.actual:.8g}{error}",
    ]
    if comparison.mismatches:
        axes = zip(AXIS_NAMES, comparison.axes, strict=True)
        where = [_indices(name, flags) for name, flags in axes if len(flags) > 1]
        lines.append(f"Where: {'; '.join(where) or 'the only element'}")
    counts = {"zero": comparison.zeros, "NaN or infinite": comparison.not_finite}
    if kinds := [f"{count:,} {kind}" for kind, count in counts.items() if count]:
        lines.append(f"Among the wrong values: {', '.join(kinds)}")
    if rivals:
        advice = "Use larger inputs or a smaller tolerance."
        lines.append(f"But {enumeration(rivals, len(rivals))} would match too. {advice}")
    return lines


def _indices(name: str, flags: Array) -> str:
    """Describe the flagged indices, as in "channels 30-33 and 62-65"."""
    if flags.all():
        return f"all {name}s"
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    ranges = [f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in runs]
    return f"{name}{'s' if flags.sum() > 1 else ''} {enumeration(ranges, _RANGES_SHOWN)}"


def with_frameworks(convention: Convention) -> str:
    frameworks = ", ".join(convention.frameworks())
    return f"{convention.describe()}{frameworks and f'  [{frameworks}]'}"


def as_flags(convention: Convention, parameters: Parameters) -> str:
    """Return the flags that make `run` or `compare` compute this."""
    values = [f"--{name} {getattr(parameters, name):.9g}" for name in ("alpha", "beta", "bias")]
    flags = {
        "--no-cross-channel": convention.region == "spatial",
        "--cross-channel-region VOLUME": convention.region == "volume",
        "--even-window BEHIND": convention.side == "BEHIND",
        f"--layout {convention.layout}": convention.layout != NCHW,
    }
    return " ".join([f"--size {parameters.local_size}", *values, *filter(flags.get, flags)])


def explanation(
    case: Case, comparison: Comparison, layout: Layout, causes: Iterable[str]
) -> list[str]:
    """Say what reproduces a mismatch: another convention, one of `causes`, or other parameters."""
    suspect = comparison.worst.position
    if found := explain(case, layout, suspect, refit=False):
        cause = f"Another convention explains it: {with_frameworks(found[0])}"
        return [cause, f"It matches with {as_flags(*found)}"]
    for cause in causes:
        return [f"A known fault explains it: {cause}"]
    if found := explain(case, layout, suspect, refit=True):
        cause = f"Other parameters explain it: {found[0].describe()}"
        return [cause, f"It matches with {as_flags(*found)}"]
    hint = rounding_hint(case.output, case.tolerance)
    return ["No other convention with this size explains it.", *hint]


def rounding_hint(output: Array, tolerance: Tolerance) -> list[str]:
    """Return a hint if the output seems computed in a smaller type than it was saved in."""
    values = next(file_arrays.pieces(output))
    values = values[np.isfinite(values) & (values != 0)]
    for name in ("bfloat16", "float16"):
        with np.errstate(over="ignore"):
            exact = len(values) and (values.astype(name) == values).all()
        if exact and tolerance.rtol < DEFAULT_RTOL[name]:
            return [f"The output looks rounded to {name}. If so, give --rtol {DEFAULT_RTOL[name]}."]
    return []

"""The tolerance flags of `compare` and `identify`, and the text and JSON of their findings."""

import argparse
import json
import math
from typing import Any

import numpy as np

from service.cli.terminal import argparse_type, not_negative
from service.spec.arrays import Array
from service.spec.layouts import NCHW, Layout
from service.spec.parameters import Parameters
from service.tools.compare.comparison import AXIS_NAMES, DEFAULT_RTOL, Comparison
from service.tools.compare.rivals import Doubt
from service.tools.identify.conventions import Convention
from service.tools.identify.explanation import Explanation
from service.tools.messages import join_with_and

MISMATCH, CANNOT_TELL = 3, 4  # exit codes

_RANGES_SHOWN = 8


def add_tolerance_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ", ".join(f"{value:g} in {name}" for name, value in DEFAULT_RTOL.items())
    for flag, description in (
        ("--rtol", f"the relative tolerance (default {defaults})"),
        ("--atol", "an absolute one, added to it (default: float32's smallest normal number)"),
    ):
        parser.add_argument(flag, type=argparse_type(not_negative), metavar="X", help=description)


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


def headline(comparison: Comparison, doubt: Doubt | None = None) -> str:
    elements, within = math.prod(comparison.shape), f"a relative {comparison.rtol:g}"
    if not comparison.mismatches:
        verdict = "The data cannot tell" if doubt else "Match"
        return f"{verdict}: all {elements:,} elements are within {within}"
    return f"Mismatch: {comparison.mismatches:,} of {elements:,} elements are not within {within}"


def as_text(comparison: Comparison, doubt: Doubt | None = None) -> list[str]:
    worst = comparison.worst
    place = ", ".join(f"{name} {at}" for name, at in zip(AXIS_NAMES, worst.position, strict=True))
    error = f" (relative error {worst.error:.2g})" if math.isfinite(worst.error) else ""
    lines = [
        headline(comparison, doubt),
        f"Worst: {place}: expected {worst.expected:.8g}, found {worst.actual:.8g}{error}",
    ]
    if comparison.mismatches:
        axes = zip(AXIS_NAMES, comparison.axes, strict=True)
        where = [_indices(name, flags) for name, flags in axes if len(flags) > 1]
        lines.append(f"Where: {'; '.join(where) or 'the only element'}")
    counts = {"zero": comparison.zeros, "NaN or infinite": comparison.not_finite}
    if kinds := [f"{count:,} {kind}" for kind, count in counts.items() if count]:
        lines.append(f"Among the wrong values: {', '.join(kinds)}")
    if doubt:
        advice = f"Use normal random inputs with a deviation of {doubt.deviation:.3g}"
        if doubt.scale:
            advice = f"Multiply the input by {doubt.scale:g} and run the port again"
        lines.append(f"But {join_with_and(doubt.rivals, len(doubt.rivals))} would match too.")
        lines.append(f"{advice}, or give a smaller tolerance.")
    return lines


def _indices(name: str, flags: Array) -> str:
    """Describe the flagged indices, as in "channels 30-33 and 62-65"."""
    if flags.all():
        return f"all {name}s"
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    ranges = [f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in runs]
    return f"{name}{'s' if flags.sum() > 1 else ''} {join_with_and(ranges, _RANGES_SHOWN)}"


def with_frameworks(convention: Convention) -> str:
    frameworks = ", ".join(convention.frameworks())
    return f"{convention.describe()}{frameworks and f'  [{frameworks}]'}"


def as_flags(parameters: Parameters, layout: Layout) -> str:
    """Return the flags that make `run` or `compare` compute this."""
    values = [f"--{name} {getattr(parameters, name):.9g}" for name in ("alpha", "beta", "bias")]
    flags = {
        "--no-cross-channel": not parameters.cross_channel,
        "--cross-channel-region VOLUME": parameters.cross_channel_region == "VOLUME",
        "--even-window BEHIND": parameters.even_window == "BEHIND",
        f"--layout {layout}": layout != NCHW,
    }
    return " ".join([f"--size {parameters.local_size}", *values, *filter(flags.get, flags)])


def explanation(found: Explanation) -> list[str]:
    flags = [f"It matches with {as_flags(*found.match)}"] if found.match else []
    if found.convention:
        return [f"Another convention explains it: {with_frameworks(found.convention)}", *flags]
    if found.fault:
        return [f"A known fault explains it: {found.fault}"]
    if found.match:
        marked = ", ".join(f"{name} {new} in place of {old}" for name, new, old in found.changes)
        return [f"Other parameters explain it: {marked}", *flags]
    return ["No other convention with this size explains it.", *rounding_hint(found.rounded_to)]


def rounding_hint(type_name: str | None) -> list[str]:
    if not type_name:
        return []
    return [
        f"The output looks rounded to {type_name}. If so, give --rtol {DEFAULT_RTOL[type_name]}."
    ]

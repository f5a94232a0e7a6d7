"""How `compare` and `identify` take a tolerance, and put their findings into words."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from service.analysis.comparison import AXIS_NAMES, DEFAULT_RTOL, Comparison, Tolerance
from service.analysis.conventions import Convention
from service.cli.terminal import argparse_type
from service.spec.arrays import Array
from service.spec.layouts import NCHW
from service.spec.parameters import Parameters, finite_float32

_RANGES_SHOWN = 8
_SAMPLE_ELEMENTS = 4096


def add_tolerance_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = ", ".join(f"{value:g} in {name}" for name, value in DEFAULT_RTOL.items())
    for flag, description in (
        ("--rtol", f"the relative tolerance (default {defaults})"),
        (
            "--atol",
            "an absolute tolerance, added to it (default: float32's smallest normal number)",
        ),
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
    """JSON has no NaN or infinity, so they are strings, as in the service's replies."""
    return value if math.isfinite(value) else json.dumps(value)


def headline(comparison: Comparison) -> str:
    elements, within = math.prod(comparison.shape), f"a relative {comparison.rtol:g}"
    if not comparison.mismatches:
        return f"Match: all {elements:,} elements are within {within}"
    return f"Mismatch: {comparison.mismatches:,} of {elements:,} elements are not within {within}"


def as_text(comparison: Comparison) -> list[str]:
    worst = comparison.worst
    place = ", ".join(f"{name} {at}" for name, at in zip(AXIS_NAMES, worst.position, strict=True))
    error = f" (relative error {worst.error:.2g})" if math.isfinite(worst.error) else ""
    lines = [
        headline(comparison),
        f"Worst: {place}: expected {worst.expected:.8g}, found {worst.actual:.8g}{error}",
    ]
    if comparison.mismatches:
        axes = zip(AXIS_NAMES, comparison.axes, strict=True)
        where = [_indices(name, flags) for name, flags in axes if len(flags) > 1]
        lines.append(f"Where: {'; '.join(where) or 'the only element'}")
    counts = {"zero": comparison.zeros, "NaN or infinite": comparison.not_finite}
    if kinds := [f"{count:,} {kind}" for kind, count in counts.items() if count]:
        lines.append(f"Among the wrong values: {', '.join(kinds)}")
    return lines


def _indices(name: str, flags: Array) -> str:
    """Such as "channels 30-33 and 62-65"."""
    if flags.all():
        return f"all {name}s"
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    ranges = [f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in runs]
    return f"{name}{'s' if flags.sum() > 1 else ''} {enumeration(ranges, _RANGES_SHOWN)}"


def enumeration(items: Sequence[str], most: int) -> str:
    *leading, last = items if len(items) <= most else [*items[:most], f"{len(items) - most} more"]
    return f"{', '.join(leading)} and {last}" if leading else last


def with_frameworks(convention: Convention) -> str:
    frameworks = ", ".join(convention.frameworks())
    return f"{convention.describe()}{frameworks and f'  [{frameworks}]'}"


def explanation(convention: Convention, parameters: Parameters) -> list[str]:
    values = f"--size {parameters.local_size}" + "".join(
        f" --{name} {getattr(parameters, name):.9g}" for name in ("alpha", "beta", "bias")
    )
    flags = {
        "--no-cross-channel": convention.region == "spatial",
        "--cross-channel-region VOLUME": convention.region == "volume",
        "--even-window BEHIND": convention.side == "BEHIND",
        f"--layout {convention.layout}": convention.layout != NCHW,
    }
    cause = (
        f"Another convention explains it: {with_frameworks(convention)}"
        if convention.divisor
        else f"Other parameters explain it: {convention.describe()}"
    )
    return [cause, " ".join(["It matches with", values, *(key for key in flags if flags[key])])]


def rounding_hint(output: Array, tolerance: Tolerance) -> list[str]:
    """A line if the output seems to have been computed in a smaller type than it was saved in."""
    values = output.flat[:_SAMPLE_ELEMENTS].astype(np.float64)
    values = values[np.isfinite(values) & (values != 0)]
    for name in ("bfloat16", "float16"):
        with np.errstate(over="ignore"):
            exact = len(values) and (values.astype(name) == values).all()
        if exact and tolerance.rtol < DEFAULT_RTOL[name]:
            return [f"The output looks rounded to {name}. If so, give --rtol {DEFAULT_RTOL[name]}."]
    return []

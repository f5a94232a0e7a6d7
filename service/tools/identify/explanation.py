"""Explains a wrong output, by finding a convention, a fault or parameters that reproduce it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from service.spec.arrays import Array
from service.spec.layouts import Layout
from service.spec.parameters import Parameters, scalar_fields
from service.tools.compare.comparison import DEFAULT_RTOL, Case, Tolerance
from service.tools.files import file_arrays
from service.tools.identify import search
from service.tools.identify.conventions import Convention


class Explanation(NamedTuple):
    """A convention, a fault or changed parameters. If all are empty, nothing was found."""

    convention: Convention | None = None
    fault: str | None = None
    changes: Sequence[tuple[str, str, str]] = ()  # as `changes` returns them
    match: tuple[Parameters, Layout] | None = None  # with these, the output is right
    rounded_to: str | None = None


def explain(
    case: Case,
    suspect: Sequence[int],
    layout: Layout,
    faults: Iterable[str],
    altered: Iterable[Parameters],
    refit: bool = True,
) -> Explanation:
    """Return the simplest explanation. `faults` and `altered` are known to reproduce the output.

    With `refit`, the last resort is to fit all the parameters at once, which is slow.
    """
    if found := search.other_convention(case, layout, suspect, refit=False):
        return Explanation(convention=found[0], match=(found[1], found[0].layout))
    if fault := next(iter(faults), None):
        return Explanation(fault=fault)
    other = next(iter(altered), None)
    if refit and not other and (found := search.other_convention(case, layout, suspect, refit)):
        other, layout = found[1], found[0].layout
    if other:
        return Explanation(changes=changes(other, case.parameters), match=(other, layout))
    return Explanation(rounded_to=rounded_to(case.output, case.tolerance))


def changes(found: Parameters, given: Parameters) -> list[tuple[str, str, str]]:
    """Return (name, found value, given value) for each parameter that differs."""
    return [
        (name, str(new).removesuffix(".0"), str(old).removesuffix(".0"))
        for (name, new), old in zip(scalar_fields(found).items(), given, strict=True)
        if new != old
    ]


def rounded_to(output: Array, tolerance: Tolerance) -> str | None:
    """Name the 16-bit type that the output seems rounded to, if rtol is too tight for that type."""
    values = next(file_arrays.pieces(output))
    values = values[np.isfinite(values) & (values != 0)]
    for name in ("bfloat16", "float16"):
        with np.errstate(over="ignore"):
            exact = len(values) and (values.astype(name) == values).all()
        if exact and tolerance.rtol < DEFAULT_RTOL[name]:
            return name
    return None

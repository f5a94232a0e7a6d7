"""Sums up a suite's failures: what the cases have in common, and which faults explain them."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from service.spec.arrays import Array
from service.spec.descriptor import Descriptor
from service.tools.conformance.suite import has_strides
from service.tools.files import file_arrays

HAVE_STRIDES = "have strides"
_LIMITS = (65535, 4096, 1024, 256, 64, 32, 16, 8, 4, 2)  # common limits of loops and buffers


class Evidence(NamedTuple):
    """What one case adds to a diagnosis. It holds no array, so the case's files can be closed."""

    traits: Sequence[str] = ()
    causes: Sequence[str] = ()  # the faults that reproduce its output, simplest first


def traits(descriptor: Descriptor, x: Array) -> list[str]:
    """Describe a case in phrases that complete "the cases that ...". Earlier phrases win ties."""
    given, (n, c, h, w) = descriptor.parameters, x.shape
    lengths = [x.shape[axis] for axis in given.windowed_axes]
    largest = np.max([np.abs(piece).max() for piece in file_arrays.pieces(x)])
    phrases = {
        HAVE_STRIDES: has_strides(descriptor),
        "are gradients" if len(descriptor.inputs) > 1 else "are forward": True,
        f"are {descriptor.output.data_type}": True,
        "sum across channels" if given.cross_channel else "sum within a channel": True,
        "have an even window": given.local_size % 2 == 0,
        "have huge, tiny or NaN inputs": not 1e-2 < largest < 1e3,
        "have a Beta other than 0.75": given.beta != 0.75,
        "have a window longer than its axis": given.local_size > min(lengths),
        "have several images": n > 1,
        "have a single pixel": h * w == 1,
    }
    counts = {
        "images": n,
        "channels": c,
        "rows": h,
        "columns": w,
        "pixels": h * w,
        "planes": n * c,
        "elements along a summed axis": max(lengths),
        "elements across a window": given.local_size,
    }
    for (noun, count), limit in product(counts.items(), _LIMITS):
        phrases[f"have more than {limit} {noun}"] = count > limit
    for noun, width in product(("channels", "columns", "pixels"), (4, 8, 16)):
        phrases[f"have a multiple of {width} {noun}"] = counts[noun] % width == 0
    for name, value in (
        ("LocalSize", given.local_size),
        ("Beta", given.beta),
        ("Bias", given.bias),
    ):
        phrases[f"have {name} {value:g}"] = True
    return [phrase for phrase, holds in phrases.items() if holds]


def diagnose(failed: Sequence[Evidence], passed: Sequence[Evidence]) -> list[str]:
    """Return the diagnosis. It is one line, unless no single fault explains every failure."""
    summary = in_common(failed, passed, "fail")
    explained, rest = {}, failed
    while counts := Counter(cause for each in rest for cause in dict.fromkeys(each.causes)):
        [(cause, count)] = counts.most_common(1)
        explained[cause], rest = count, [each for each in rest if cause not in each.causes]
    # Report faults only if they explain at least half of the failures. A few cases can fit one by
    # chance: an output of zeros, for example, looks like an overflow.
    if len(rest) > len(failed) / 2:
        share = "most" if explained else "any"
        return [f"{summary} No known convention or fault explains {share} of them."]
    # Once the cause is known, it would mislead to name traits that some passing cases have too.
    if _shared_traits(failed, passed)[1]:
        summary = f"{len(failed)} of {len(failed) + len(passed)} cases fail."
    if len(explained) == 1 and not rest:
        return [f"{summary} All are explained by {cause}."]
    lines = [summary, *(f"{count} explained by {cause}." for cause, count in explained.items())]
    if rest:
        shared = " and ".join(_shared_traits(rest, passed)[0])
        lines.append(f"{len(rest)} not explained{shared and f', which all {shared}'}.")
    return lines


def in_common(cases: Sequence[Evidence], passed: Sequence[Evidence], verb: str) -> str:
    """Say what sets these cases apart from those that passed."""
    if not passed:
        return "No case passes."
    shared, alike = _shared_traits(cases, passed)
    if not shared:
        return f"The cases that {verb} have nothing in common."
    if not alike:
        return f"The cases that {' and '.join(shared)} {verb}, and no others."
    total = len(cases) + alike
    return f"Only cases that {' and '.join(shared)} {verb}: {len(cases)} of those {total}."


def _shared_traits(cases: Sequence[Evidence], passed: Sequence[Evidence]) -> tuple[list[str], int]:
    """Return the shared traits that best set `cases` apart, and how many passing ones have them."""
    shared = [trait for trait in cases[0].traits if all(trait in each.traits for each in cases)]
    chosen = []
    while shared:
        best = min(shared, key=lambda trait: sum(trait in each.traits for each in passed))
        alike = [each for each in passed if best in each.traits]
        if not passed or len(alike) > len(passed) / 2:  # most cases have it, so it may be chance
            break
        chosen.append(best)
        passed = alike
    return chosen, len(passed)

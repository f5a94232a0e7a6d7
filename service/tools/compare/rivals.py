"""Decides whether a match proves anything.

Data is "strong" if its values are large and varied enough for the window to affect the result. On
weak data, a kernel with one of the usual mistakes would match too. Such a mistake is a "rival".
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple, get_args

import numpy as np

from service.spec.parameters import EvenWindow
from service.tools.compare import reference
from service.tools.compare.comparison import Case, Tolerance, type_info
from service.tools.compare.reference import Flaws
from service.tools.files import file_arrays

Fault = tuple[str, Case]  # a description, and the case changed to expect that fault's output

_USUAL_ALPHA = 0.0001
_TRIAL_ELEMENTS = 2048
_CLEAR_MARGIN = 3  # an error this many times the tolerance shows on nearly any strong data


class Doubt(NamedTuple):
    """Why a match proves nothing, and what data would prove something."""

    rivals: list[str]  # the mistakes that would match too
    deviation: float  # the standard deviation of normal random inputs that would expose them
    scale: float | None  # what to multiply the input by, or None if scaling it would not help


def doubt(case: Case, error: float) -> Doubt | None:
    """Return why a match proves nothing, or None. `error` is the output's largest error."""
    given = case.parameters
    if not (given.alpha and given.beta):  # the window has no effect
        return None
    # Widen the tolerance by the output's own error, so that this error cannot rule out a mistake.
    lenient = case._replace(tolerance=case.tolerance._replace(rtol=case.tolerance.rtol + error))
    zeros = np.broadcast_to(np.zeros((), case.output.dtype), case.output.shape)
    trivial = {
        "Alpha 0": lenient.with_parameters(alpha=0),
        "an output of zeros": lenient._replace(output=zeros),
    }
    rivals = list(matching_faults(trivial.items()))
    # Try each mistake at the two ends of the tensor first. Strong data rules it out there, which
    # saves reading the whole tensor again.
    end = [max(length - 2, 0) for length in case.output.shape]
    suspects = [
        (name, each)
        for name, each in _mistakes(lenient)
        if each.is_right_near((0, 0, 0, 0)) and each.is_right_near(end)
    ]
    hides_bias = given.bias and lenient.with_parameters(bias=2 * given.bias).is_right()
    if not (rivals or suspects or hides_bias):
        return None

    # This standard deviation gives strong data with the usual Alpha and Bias. Scale it for others.
    usual = 100 if case.tolerance.eps >= type_info("bfloat16").eps else 50
    deviation = usual * math.sqrt(abs((given.bias or 1) * _USUAL_ALPHA / given.alpha))
    typical, largest = _input_magnitudes(case)
    # If the data is already as large and varied as we would advise, count only clear mistakes, and
    # not those that only a lucky random input would expose.
    is_strong = typical > 0.85 * min(usual, deviation) and largest > 2 * typical
    margin = _CLEAR_MARGIN if is_strong else 1
    rivals += matching_faults(
        (name, each) for name, each in suspects if _would_show(each, case, deviation, margin)
    )
    # Report that the inputs hide Bias only if they are much larger than we would advise.
    if too_large := hides_bias and typical > 2 * max(usual, deviation):
        rivals.append("twice the Bias")
    scale = _rounded_up(deviation / typical) if too_large or 0 < typical < deviation else None
    if scale and scale * largest > float(type_info(case.inputs[0].dtype.name).max):
        scale = None
    return Doubt(rivals, deviation, scale) if rivals else None


def matching_faults(
    faults: Iterable[Fault], suspect: Sequence[int] = (0, 0, 0, 0)
) -> Iterator[str]:
    """Yield the description of each fault that reproduces the output, without repeats."""
    found = set()
    for description, variant in faults:
        if description not in found and variant.is_right(suspect):
            found.add(description)
            yield description


def shrinking_divisors(case: Case) -> Iterator[Case]:
    given = case.parameters
    # Within a channel, a whole window's divisor may be LocalSize squared, or just LocalSize.
    alphas = {given.alpha, given.alpha * given.local_size ** (len(given.windowed_axes) - 1)}
    for alpha, flaws in product(alphas, (Flaws("neighbours"), Flaws("own"))[: len(case.inputs)]):
        yield case.with_parameters(alpha=alpha)._replace(flaws=flaws)


def _mistakes(case: Case) -> Iterator[Fault]:
    given, size = case.parameters, case.parameters.local_size
    if size % 2 == 0:
        side = "BEHIND" if given.even_window == "AHEAD" else "AHEAD"
        yield f"EvenWindow {side}", case.with_parameters(even_window=side)
    for length in (size - 2, size - 1, size + 1, size + 2):
        name = "a longer window" if length > size else "a shorter window"
        sides = [given.even_window] if length % 2 else get_args(EvenWindow)
        # The port may divide Alpha by its own window's length, or by the right one.
        for side, alpha in product(sides, (given.alpha, given.alpha * length / size)):
            if length > 0:
                yield name, case.with_parameters(local_size=length, alpha=alpha, even_window=side)
    # Change Beta by 10% or by 0.1, whichever is smaller and so harder to notice.
    tenth = min(abs(given.beta), 1) / 10
    for beta in (given.beta - tenth, given.beta + tenth):
        yield "a Beta that is off by a tenth", case.with_parameters(beta=beta)
    for variant in shrinking_divisors(case):
        yield "a divisor that shrinks at the edges", variant


def _would_show(mistake: Case, case: Case, deviation: float, margin: float) -> bool:
    """Whether strong data would show the mistake, in a tensor of this shape and type.

    It would not show a longer window, for example, if the right one covers the whole axis.
    """
    given = case.parameters
    shape = [
        min(length, given.local_size + 2) if axis in given.windowed_axes else 1
        for axis, length in enumerate(case.output.shape)
    ]
    shape[0] = math.ceil(_TRIAL_ELEMENTS / math.prod(shape))
    x, gradient = np.random.default_rng(0).standard_normal((2, *shape))
    inputs = [deviation * x, gradient][: len(case.inputs)]
    # Use at most the default tolerance, so that a loose --rtol cannot hide a mistake.
    rtol = min(case.tolerance.rtol, Tolerance.of([*case.inputs, case.output]).rtol)
    trial = mistake._replace(
        inputs=inputs,
        output=reference.evaluate(inputs, given)[0],
        tolerance=case.tolerance._replace(rtol=margin * rtol, atol=0),
    )
    return not trial.is_right()


def _input_magnitudes(case: Case) -> tuple[float, float]:
    """Return the root mean square of the input, and its largest finite magnitude."""
    squares = largest = 0.0
    for piece in file_arrays.pieces(case.inputs[0]):
        magnitudes = np.abs(piece[np.isfinite(piece)])
        squares += float(np.square(magnitudes).sum())
        largest = max(largest, float(magnitudes.max(initial=0)))
    return math.sqrt(squares / case.output.size), largest


def _rounded_up(value: float) -> float:
    """Round up to one significant digit."""
    exponent = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10**exponent)}e{exponent}")

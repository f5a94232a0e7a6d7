"""The usual mistakes in kernels. Each is imitated by changing a case to expect its output."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np

from service.spec.arrays import Array
from service.spec.parameters import Parameters
from service.tools.compare.comparison import AXIS_NAMES, Case, Comparison, type_info
from service.tools.compare.reference import Flaws, ShortWindow
from service.tools.compare.rivals import Fault, shrinking_divisors
from service.tools.identify.conventions import MAX_SEARCHED_SIZE
from service.tools.identify.fitting import roundings

_SECANT_STEPS = 8


def arithmetic_faults(case: Case) -> Iterator[Fault]:
    """Yield the faults that no parameters can express. Most have several variants."""
    for variant in shrinking_divisors(case):
        yield "a divisor that shrinks at the edges, where a window has fewer elements", variant

    windowed, whole = case.parameters.windowed_axes, ShortWindow()
    for axes, end, clamped in product({windowed, *zip(windowed)}, (1, 0), (True, False)):
        short = ShortWindow(axes, end, clamped)
        # A gradient has two loops. Either may have the fault, and the second may mirror it.
        loops = [
            (short, whole),
            (whole, short),
            (short, short),
            (short, short._replace(end=1 - end)),
        ]
        for first, second in loops if len(case.inputs) > 1 else loops[:1]:
            variant = case._replace(flaws=Flaws(squares_window=first, neighbours_window=second))
            yield f"a window that is one short at its {('start', 'end')[end]}", variant

    dtype = case.inputs[0].dtype
    largest, tiny = float(type_info(dtype.name).max), float(type_info(dtype.name).tiny)
    for verb, store in (
        ("overflow", lambda values: np.where(values > largest, np.inf, values)),
        ("underflow", lambda values: np.where(values < tiny, values.astype(dtype), values)),
        ("underflow", lambda values: np.where(values < tiny, 0, values)),
    ):
        for flaws in (Flaws(store_square=store), Flaws(store_square=store, store_sum=store)):
            yield f"squares that {verb} {dtype.name.upper()}", case._replace(flaws=flaws)


def altered_parameters(case: Case, suspect: Sequence[int]) -> Iterator[Parameters]:
    """Yield the parameters that reproduce the output, and differ from the case's in one value."""
    for name in ("bias", "beta", "alpha", "local_size"):
        for value in _likely_values(case, name, suspect):
            if (other := case.with_parameters(**{name: value})).is_right(suspect):
                yield other.parameters
                break


def _likely_values(case: Case, name: str, suspect: Sequence[int]) -> Iterator[float]:
    """Yield the values that a kernel may have used for one parameter, the simplest first."""
    given = getattr(case.parameters, name)
    if name == "local_size":
        yield from sorted({*range(1, MAX_SEARCHED_SIZE + 1), *range(max(given - 2, 1), given + 3)})
        return
    yield from (Parameters._field_defaults[name], 0.0, -given)
    estimate = _solve(case, name, suspect)
    if case.with_parameters(**{name: estimate}).is_right_near(suspect):
        yield from dict.fromkeys(roundings(estimate))


def _solve(case: Case, name: str, suspect: Sequence[int]) -> float:
    """Estimate one parameter by the secant method, from the elements near `suspect`."""
    given, block = case.parameters, case.around(suspect)

    def residuals(value: float) -> Array:
        """Return errors that are linear in `value`. For a gradient, they are only nearly so."""
        expected, actual, _ = case.with_parameters(**{name: value}).judge(block)
        ratios = expected / actual
        return np.log(ratios) if name == "beta" else ratios ** (-1 / (given.beta or 1)) - 1

    with np.errstate(all="ignore"):
        value = getattr(given, name)
        before, step = residuals(value), value / 100 or 0.01
        for _ in range(_SECANT_STEPS):
            value += step
            after = residuals(value)
            steps = step * after / (before - after)
            if not len(steps := steps[np.isfinite(steps)]):
                break
            before, step = after, float(np.median(steps))
            if abs(step) < 1e-8 * abs(value):
                break
    return float(value)


def stride_faults(
    case: Case, packed_inputs: Sequence[Array], packed_output: Array
) -> Iterator[Fault]:
    """Yield the ways to misread a buffer. The arrays are the case's buffers, read as packed."""
    both = case._replace(inputs=packed_inputs, output=packed_output)
    yield "ignored strides: the tensors are taken as packed N, C, H, W", both
    yield "ignored strides of the inputs", case._replace(inputs=packed_inputs)
    yield "ignored strides of the output", case._replace(output=packed_output)
    n, c, h, w = case.output.shape
    *inputs, output = (
        each.reshape(n, h, w, c).transpose(0, 3, 1, 2) for each in (*packed_inputs, packed_output)
    )
    yield "tensors that are taken as N, H, W, C", case._replace(inputs=inputs, output=output)


def tail_causes(comparison: Comparison, input_strides: Iterable[Sequence[int]]) -> list[str]:
    """Describe the faults that leave the tail of one axis as zeros or NaN, and the rest right."""
    partly_wrong = [axis for axis, flags in enumerate(comparison.axes) if not flags.all()]
    if len(partly_wrong) != 1 or comparison.zeros + comparison.not_finite < comparison.mismatches:
        return []
    [axis] = partly_wrong
    flags = comparison.axes[axis]
    first = int(flags.argmax())
    # An infinity was computed, so the kernel did reach that element.
    if not flags[first:].all() or np.isinf(comparison.worst.actual):
        return []
    causes = [f"a loop or a launch that ends before {AXIS_NAMES[axis]} {first}"]
    if first == 1 and any(strides[axis] == 0 for strides in input_strides):
        causes.insert(0, "a stride of 0 that is ignored")  # the kernel reads past the input's end
    return causes


def convention_causes(case: Case, suspect: Sequence[int]) -> list[str]:
    """Describe the misreadings of the descriptor that reproduce the output, simplest first.

    The wording does not depend on the case's size or region, so one cause can cover a whole suite.
    """
    given = case.parameters
    size, even = given.local_size, 1 - given.local_size % 2
    behind, shorter = given._replace(even_window="BEHIND"), given._replace(local_size=size - even)
    windows = {
        "": given,
        "an even window's extra element behind, as in PyTorch": behind if even else given,
        "an even window that is one shorter, as in OpenVINO": shorter,
        "an even window that is one longer": given._replace(local_size=size + even),
        "LocalSize taken as a radius, as in TensorFlow": given._replace(local_size=2 * size + 1),
    }
    regions = {
        "": given.cross_channel,
        "sums that always run across channels": True,
        "sums that always stay within a channel": False,
        "CrossChannel inverted": not given.cross_channel,
    }
    # Many readings come to the same parameters for one case.
    is_right = cache(lambda parameters: case._replace(parameters=parameters).is_right(suspect))
    found = []
    for (window, changed), (region, across) in product(windows.items(), regions.items()):
        length = changed.local_size
        elements = length if across else length**2
        divisors = {
            "": size,
            "Alpha divided by the number of elements in a window, as in Caffe": elements,
            "Alpha left undivided": 1,
        }
        for division, divisor in divisors.items():
            alpha = given.alpha * length / divisor
            if is_right(changed._replace(alpha=alpha, cross_channel=across)):
                found.append([each for each in (window, region, division) if each])
    return ["; with ".join(changes) for changes in sorted(found, key=len)]

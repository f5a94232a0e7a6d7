"""The usual mistakes of a kernel, each as a variant of a case that such a kernel would pass."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np

from service.analysis.comparison import Case, type_info
from service.analysis.reference import Flaws
from service.spec.arrays import Array

Fault = tuple[str, Case]  # its description, and the case as a kernel with that fault sees it


def causes(faults: Iterable[Fault], suspect: Sequence[int] = (0, 0, 0, 0)) -> Iterator[str]:
    """Yield the description of each fault that reproduces the output."""
    return (description for description, variant in faults if variant.is_right(suspect))


def arithmetic_faults(case: Case) -> Iterator[Fault]:
    """Yield the faults that no parameters can express. Most have several variants."""
    given, dtype = case.parameters, case.inputs[0].dtype
    # Within a channel, a whole window's divisor may be LocalSize squared, or just LocalSize.
    alphas = {given.alpha, given.alpha * given.local_size ** (len(given.windowed_axes) - 1)}
    for alpha, count in product(alphas, ("neighbours", "own")):
        variant = case._replace(parameters=given._replace(alpha=alpha), flaws=Flaws(count))
        yield "a divisor that shrinks at the edges, where a window has fewer elements", variant

    largest, tiny = float(type_info(dtype.name).max), float(type_info(dtype.name).tiny)
    for verb, store in (
        ("overflow", lambda values: np.where(values > largest, np.inf, values)),
        ("underflow", lambda values: np.where(values < tiny, values.astype(dtype), values)),
        ("underflow", lambda values: np.where(values < tiny, 0, values)),
    ):
        for flaws in (Flaws(store_square=store), Flaws(store_square=store, store_sum=store)):
            yield f"squares that {verb} {dtype.name.upper()}", case._replace(flaws=flaws)


def stride_faults(
    case: Case, packed_inputs: Sequence[Array], packed_output: Array
) -> Iterator[Fault]:
    """Yield the ways to misread a buffer. The arrays are the case's buffers, taken as packed."""
    both = case._replace(inputs=packed_inputs, output=packed_output)
    yield "ignored strides: the tensors are taken as packed N, C, H, W", both
    yield "ignored strides of the inputs", case._replace(inputs=packed_inputs)
    yield "ignored strides of the output", case._replace(output=packed_output)
    n, c, h, w = case.output.shape
    *inputs, output = (
        each.reshape(n, h, w, c).transpose(0, 3, 1, 2) for each in (*packed_inputs, packed_output)
    )
    yield "tensors that are taken as N, H, W, C", case._replace(inputs=inputs, output=output)


def convention_causes(case: Case, suspect: Sequence[int]) -> list[str]:
    """Describe the other readings of its descriptor that reproduce the output, plainest first.

    The words hold for any size and region, so that one reading can explain a whole suite.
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

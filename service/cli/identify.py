"""Find which framework's convention turned one tensor into another.

Give whichever of size, alpha, beta and bias you believe were used, as that framework was given
them. The rest are fitted. The ranking and the matching descriptor are printed.
"""

import argparse
import math
import shlex
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from service.analysis.comparison import Tolerance
from service.analysis.conventions import USUAL_LAYOUTS
from service.analysis.search import Beliefs, Verdict, identify
from service.cli import operation, reports
from service.cli.tensor_files import Tensor, read_tensor
from service.cli.terminal import argparse_type, print_json, progress_bar
from service.errors import InvalidTensorError
from service.spec.arrays import Array
from service.spec.descriptor import LrnDescriptor
from service.spec.layouts import NCHW, Layout, check_shape, from_nchw, parse_layout
from service.spec.parameters import finite_float32, scalar_fields, window_size

NOTHING_FITS, AMBIGUOUS = 3, 4
_SHOWN = 5


class _Pairing(NamedTuple):
    """One way in which the output's elements may correspond to the input's."""

    x: Tensor
    y: Tensor
    aligned: Array  # the output, with the input's axes
    layouts: dict[Layout, Layout]  # each layout that the input may have, with the output's


class _Finding(NamedTuple):
    pairing: _Pairing
    verdict: Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=f"what went in: {operation.TENSOR_HELP}")
    parser.add_argument("output", help="what came out")
    parser.add_argument(
        "--size",
        "--local-size",
        type=argparse_type(window_size),
        metavar="N",
        help="the size or the radius",
    )
    for name in ("alpha", "beta", "bias"):
        parser.add_argument(
            f"--{name}", type=argparse_type(finite_float32), metavar="X", help="fitted if not given"
        )
    for flag, whose in (("--layout", "input"), ("--output-layout", "output")):
        parser.add_argument(
            flag,
            type=argparse_type(parse_layout),
            metavar="AXES",
            help=f"the {whose}'s axes; the usual orders are tried if not given",
        )
    parser.add_argument(
        "--descriptor", type=Path, metavar="FILE", help="for raw bytes: only its tensors are used"
    )
    parser.add_argument("--layer", metavar="NAME", help="which of the model's LRN layers")
    reports.add_tolerance_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    operator = operation.named_operator(arguments)
    descriptor = operator.descriptor if operator and operator.sized else None
    x = read_tensor(arguments.input, descriptor.input_tensor if descriptor else None)
    if operator and operator.layer is not None and not x.is_raw:
        descriptor = None  # a model may be run with any batch, image size or type
    like, described = x.array, descriptor.output if descriptor else None
    if arguments.output_layout:
        like = from_nchw(x.nchw(_layouts(x, arguments.layout)[0]), arguments.output_layout)
        described = None
    y = read_tensor(arguments.output, described, like)
    pairings = _pairings(x, y, arguments.layout, arguments.output_layout)
    beliefs = Beliefs(*(getattr(arguments, name) for name in Beliefs._fields))
    tolerance = Tolerance.of([x.array, y.array], arguments.rtol, arguments.atol)
    finding = _search(pairings, beliefs, tolerance)
    if not finding.verdict.ranked:
        print("Nothing can be fitted: no output is a normal number with its input's sign.")
        if not x.array.any() and not y.array.any():
            return AMBIGUOUS
    else:
        _print_ranking(finding.verdict)
        if finding.verdict.matches:
            return _print_matches(finding)
        print(f"Nothing fits: no convention is within {tolerance.rtol:g} of every element.")
        if (
            beliefs != Beliefs()
            and (free := _search(pairings, Beliefs(), tolerance)).verdict.matches
        ):
            print(
                f"\nWithout your values, this fits: {free.verdict.matches[0].convention.describe()}"
            )
            _print_descriptor(free)
            return NOTHING_FITS
    print(*reports.rounding_hint(y.array, tolerance), _compare_advice(arguments), sep="\n")
    return NOTHING_FITS


def _pairings(
    x: Tensor, y: Tensor, layout: Layout | None, output_layout: Layout | None
) -> list[_Pairing]:
    """Those in which both files have the same layout come first."""
    sources, targets = _layouts(x, layout), _layouts(y, output_layout)
    if layout and not output_layout and not y.is_raw and len(layout) == y.array.ndim:
        targets = [layout, *targets]
    pairings: dict[tuple[int, ...], _Pairing] = {}
    for source, target in sorted(product(sources, targets), key=lambda pair: pair[0] != pair[1]):
        if y.nchw(target).shape == x.nchw(source).shape:
            aligned = from_nchw(y.nchw(target), source)
            pairing = pairings.setdefault(aligned.squeeze().strides, _Pairing(x, y, aligned, {}))
            pairing.layouts.setdefault(source, target)
    if not pairings:
        raise InvalidTensorError(
            f"{y.name}: expected the shape {x.array.shape} like the input, found {y.array.shape}; "
            "--layout and --output-layout name other axis orders"
        )
    return list(pairings.values())


def _layouts(tensor: Tensor, given: Layout | None) -> list[Layout]:
    if tensor.is_raw:
        return [NCHW]
    layouts = [given] if given else list(USUAL_LAYOUTS.get(tensor.array.ndim, [NCHW]))
    check_shape(tensor.name, tensor.array.shape, layouts[0])
    return layouts


def _search(pairings: list[_Pairing], beliefs: Beliefs, tolerance: Tolerance) -> _Finding:
    """The first pairing under which something fits, or else the one that comes closest."""
    findings = []
    for each in pairings:
        with progress_bar("step") as report:
            layouts = list(each.layouts)
            verdict = identify(each.x.array, each.aligned, layouts, beliefs, tolerance, report)
        findings.append(_Finding(each, verdict))
        if verdict.matches:
            return findings[-1]
    return min(findings, key=lambda each: [one.error for one in each.verdict.ranked] or [math.inf])


def _print_ranking(verdict: Verdict) -> None:
    print(f"{'error':>8}  convention")
    for each in verdict.ranked[: max(_SHOWN, len(verdict.matches))]:
        print(f"{each.error:8.1e}  {reports.with_frameworks(each.convention)}")
    print()


def _print_matches(finding: _Finding) -> int:
    best, *rivals = finding.verdict.matches
    if rivals:
        print(
            f"The data cannot tell the first {len(rivals) + 1} apart. Try larger values, "
            "axes longer than the window, or give more of --size, --alpha, --beta and --bias."
        )
    elif not best.beta_settled:
        print("The data cannot tell Alpha and Beta apart. Give one of them, or try larger values.")
    settled = best.beta_settled and not rivals
    print(f"{'Match' if settled else 'One that fits'}: {best.convention.describe()}")
    _print_descriptor(finding)
    return 0 if settled else AMBIGUOUS


def _print_descriptor(finding: _Finding) -> None:
    (x, y, _, layouts), best = finding.pairing, finding.verdict.matches[0]
    source = best.convention.layout
    if layouts[source] != source:
        print(f"The output's axes are {layouts[source]}.")
    sizes = x.nchw(source).shape
    common = {
        "DataType": "FLOAT16" if x.array.dtype.name == "float16" else "FLOAT32",
        "Sizes": sizes,
    }
    tensors = {
        "InputTensor": common | _strides(x, source),
        "OutputTensor": common | _strides(y, layouts[source]),
    }
    print_json(LrnDescriptor.parse(tensors | scalar_fields(best.parameters)).normalised())


def _strides(tensor: Tensor, layout: Layout) -> dict[str, Any]:
    """The field that describes a tensor's memory, if that is not packed N, C, H, W."""
    array = tensor.array
    if tensor.is_raw:
        strides = [step // array.itemsize for step in array.strides]
        return {} if array.flags.c_contiguous else {"Strides": strides}
    packed = sorted(layout, key=NCHW.index) == list(layout)
    return {} if packed else {"Strides": operation.strides_of(tensor.nchw(layout).shape, layout)}


def _compare_advice(arguments: argparse.Namespace) -> str:
    command = ["lrn", "compare", arguments.input, arguments.output]
    source = ("descriptor", "layer") if arguments.descriptor else Beliefs._fields
    for name in (*source, "layout", "output_layout"):
        if (value := getattr(arguments, name)) is not None or name == "size":
            command += [f"--{name.replace('_', '-')}", "N" if value is None else str(value)]
    return f"With the parameters that you expect, this shows where: {shlex.join(command)}"

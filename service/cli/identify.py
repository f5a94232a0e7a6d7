"""Find which framework's convention turned one tensor into another.

Give whichever of size, alpha, beta and bias you believe were used, as that framework was given
them. The rest are fitted. The ranking and the matching descriptor are printed.
"""

import argparse
import os
import shlex
import subprocess
from pathlib import Path

from service.cli import operands, reports
from service.cli.reports import CANNOT_TELL, MISMATCH
from service.cli.terminal import argparse_type, print_json, print_lines
from service.spec.layouts import parse_layout
from service.spec.parameters import finite_float32, window_size
from service.tools.compare.comparison import DEFAULT_RTOL, Tolerance
from service.tools.files import file_arrays
from service.tools.files.opening import failing_if_changed
from service.tools.files.tensors import Tensor, file_of
from service.tools.identify import search
from service.tools.identify.explanation import rounded_to
from service.tools.identify.pairs import descriptor_of, read_pair
from service.tools.identify.search import Beliefs, Finding, Verdict

_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=f"what went in: {operands.TENSOR_HELP}")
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
        "--descriptor",
        type=Path,
        metavar="FILE",
        help="only its tensors are used: they describe raw bytes, and the input must fit them",
    )
    parser.add_argument("--layer", metavar="NAME", help="which of the model's LRN layers")
    reports.add_tolerance_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    source, target, pairings = read_pair(
        arguments.input,
        arguments.output,
        arguments.layout,
        arguments.output_layout,
        operands.named_operator(arguments),
    )
    x, y = source.array, target.array
    beliefs = Beliefs(*(getattr(arguments, name) for name in Beliefs._fields))
    tolerance = Tolerance.of([x, y], arguments.rtol, arguments.atol)
    with failing_if_changed([file_of(arguments.input), file_of(arguments.output)]):
        finding = search.best_finding(x, pairings, beliefs, tolerance)
    if not finding.verdict.ranked:
        print_lines("Nothing can be fitted: no output is a normal number with its input's sign.")
        if not any(piece.any() for each in (x, y) for piece in file_arrays.pieces(each)):
            return CANNOT_TELL
    else:
        _print_ranking(finding.verdict, x.size)
        if finding.verdict.matches:
            code = _print_matches(finding.verdict, beliefs, tolerance)
            _print_descriptor(source, target, finding)
            return code
        print_lines(f"Nothing fits: no convention is within {tolerance.rtol:g} of every element.")
        refit = finding
        if beliefs != Beliefs():
            refit = search.best_finding(x, pairings, Beliefs(), tolerance)
        if refit.verdict.matches:
            print_lines(
                "",
                f"Without your values, this fits: {refit.verdict.matches[0].convention.describe()}",
            )
            _print_descriptor(source, target, refit)
            return MISMATCH
        if (best := finding.verdict.ranked[0]).mismatches < x.size / 2:
            flags = reports.as_flags(best.parameters, best.convention.layout)
            print_lines(f"The first fits all but {best.mismatches:,} of {x.size:,}, with {flags}")
    print_lines(*reports.rounding_hint(rounded_to(y, tolerance)), _compare_advice(arguments))
    return MISMATCH


def _print_ranking(verdict: Verdict, elements: int) -> None:
    print_lines(f"{'error':>8}  {'fits':>6}  convention")
    for each in verdict.ranked[: max(_SHOWN, len(verdict.matches))]:
        share = (elements - each.mismatches) * 1000 // elements / 1000  # never round up to 100%
        print_lines(f"{each.error:8.1e}  {share:6.1%}  {reports.with_frameworks(each.convention)}")
    print_lines("")


def _print_matches(verdict: Verdict, beliefs: Beliefs, tolerance: Tolerance) -> int:
    best, *rivals = verdict.matches
    if rivals:
        print_lines(
            f"The data cannot tell the first {len(rivals) + 1} apart. Try larger values, "
            "axes longer than the window, or give more of --size, --alpha, --beta and --bias."
        )
    elif not best.beta_settled:
        print_lines(
            "The data cannot tell Alpha and Beta apart. Give one of them, or try larger values."
        )
    settled = best.beta_settled and not rivals
    print_lines(f"{'Match' if settled else 'One that fits'}: {best.convention.describe()}")
    fitted = [name.title() for name in ("alpha", "beta", "bias") if getattr(beliefs, name) is None]
    if settled and fitted and tolerance.rtol > DEFAULT_RTOL["float32"]:
        print_lines(
            f"Fitted: {', '.join(fitted)}. Within a relative {tolerance.rtol:g} nearby values can "
            "fit too, so these may not be the true ones."
        )
    return 0 if settled else CANNOT_TELL


def _print_descriptor(x: Tensor, y: Tensor, finding: Finding) -> None:
    layouts, source = finding.output_layouts, finding.verdict.matches[0].convention.layout
    if layouts[source] != source:
        print_lines(f"The output's axes are {layouts[source]}.")
    print_json(descriptor_of(x, y, finding).normalised())


def _compare_advice(arguments: argparse.Namespace) -> str:
    command = ["lrn", "compare", arguments.input, arguments.output]
    source = ("descriptor", "layer") if arguments.descriptor else Beliefs._fields
    for name in (*source, "layout", "output_layout"):
        if (value := getattr(arguments, name)) is not None or name == "size":
            command += [f"--{name.replace('_', '-')}", "N" if value is None else str(value)]
    quoted = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    return f"With the parameters that you expect, this shows where: {quoted}"

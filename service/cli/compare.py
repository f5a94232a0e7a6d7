"""Judge an output against float64 arithmetic, and show where it is wrong.

Given a folder that `lrn vectors` wrote, judge the output.npy of each of its cases.
Example: lrn compare x.npy y.npy --descriptor alexnet.onnx --layer norm1 --plot errors.png
"""

import argparse
import io
from pathlib import Path
from typing import Any

from service.analysis import vectors
from service.analysis.comparison import Case, Comparison, Tolerance
from service.analysis.search import explain
from service.cli import operation, reports
from service.cli.descriptor_files import read_operator
from service.cli.files import written_atomically
from service.cli.tensor_files import read_tensor
from service.cli.terminal import UsageError, argparse_type, print_json, progress_bar
from service.errors import InvalidTensorError, LrnError
from service.spec.layouts import NCHW, Layout, from_nchw, parse_layout

MISMATCH = 3
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_WEAK_MATCH = "Alpha 0 would match too, so these inputs do not test the window. Use larger values."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=f"{operation.TENSOR_HELP}; or a folder of test vectors")
    parser.add_argument("output", nargs="?", help="the result to judge")
    parser.add_argument(
        "--output-layout",
        type=argparse_type(parse_layout),
        metavar="AXES",
        help="the output's axes, if they are not the input's",
    )
    reports.add_tolerance_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the errors, as .png, .svg or .pdf"
    )
    operation.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.output is None:
        return _compare_folder(arguments)
    if arguments.plot:
        if arguments.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise UsageError(f"--plot: expected a name that ends in {', '.join(_PLOT_SUFFIXES)}")
        from service.analysis import plot  # before the work, in case matplotlib is missing

    job = operation.from_flags(arguments)
    case = _case(job, arguments.output, arguments)
    with progress_bar("block") as report:
        comparison = case.compare(report, with_maps=bool(arguments.plot))
    if arguments.json:
        print_json(reports.as_json(comparison))
    else:
        print(*reports.as_text(comparison), sep="\n", flush=True)
    if arguments.plot:
        picture = io.BytesIO()
        plot.draw(comparison, reports.headline(comparison), picture, arguments.plot.suffix[1:])
        with written_atomically(arguments.plot, len(picture.getvalue())) as memory:
            memory[:] = picture.getvalue()
    if not arguments.json:
        for line in _remarks(case, comparison, NCHW if job.first.is_raw else job.layout):
            print(line)
    return MISMATCH if comparison.mismatches else 0


def _case(job: operation.Operation, path: str, arguments: argparse.Namespace) -> Case:
    layout = arguments.output_layout or job.layout
    described = job.descriptor.output if job.descriptor and not arguments.output_layout else None
    output = read_tensor(path, described, from_nchw(job.inputs[0], layout)).nchw(layout)
    advice = "; --output-layout names another axis order"
    operation.check_sizes(path, output, job.inputs[0].shape, "the input", advice)
    tolerance = Tolerance.of([*job.inputs, output], arguments.rtol, arguments.atol)
    return Case(job.inputs, output, job.parameters, tolerance)


def _remarks(case: Case, comparison: Comparison, layout: Layout) -> list[str]:
    """What may have caused a mismatch, or why a match proves little."""
    suspect = comparison.worst.position
    with progress_bar("step") as report:
        if not comparison.mismatches:
            without_sums = case._replace(parameters=case.parameters._replace(alpha=0))
            weak = case.parameters.alpha and without_sums.is_right(suspect, report)
            return [_WEAK_MATCH] if weak else []
        found = explain(case, layout, suspect, report)
    if found:
        return reports.explanation(*found)
    lines = ["No other convention with this size explains it."]
    return lines + reports.rounding_hint(case.output, case.tolerance)


def _compare_folder(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.input)
    if not folder.is_dir():
        raise UsageError(f"{folder} is no folder of test vectors, so give an input and an output")
    for name in (*operation.FLAGS, "output_layout", "plot"):
        if getattr(arguments, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} is for one output, not for a folder")
    cases = [each for each in (folder, *sorted(folder.iterdir())) if _is_case(each)]
    if not cases:
        raise InvalidTensorError(f"{folder}: no folder in it has a {vectors.DESCRIPTOR_FILE}")

    results: dict[str, dict[str, Any]] = {}
    missing = [each.name for each in cases if not (each / vectors.OUTPUT_FILE).exists()]
    for each in cases:
        if each.name in missing:
            results[each.name] = {"error": f"it has no {vectors.OUTPUT_FILE}"}
            continue
        results[each.name], lines = _judge_case(each, arguments)
        if lines and not arguments.json:
            print(f"FAIL {each.name}", *lines, sep="\n  ")
    passed = sum(each.get("mismatches") == 0 for each in results.values())
    if arguments.json:
        print_json({"cases": results})
    else:
        if missing:
            print(f"No {vectors.OUTPUT_FILE} in: {reports.enumeration(missing, 3)}")
        failed = len(cases) - passed - len(missing)
        print(f"{passed} passed, {failed} failed, {len(missing)} missing")
    return 0 if passed == len(cases) else MISMATCH


def _is_case(folder: Path) -> bool:
    return (folder / vectors.DESCRIPTOR_FILE).is_file()


def _judge_case(folder: Path, arguments: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The result as JSON, and what to say if it failed. A bad file fails only its own case."""
    try:
        operator = read_operator(folder / vectors.DESCRIPTOR_FILE)
        x, *gradient = (str(folder / f"{name}.npy") for name in operator.descriptor.inputs)
        parameters = operator.descriptor.parameters
        job = operation.from_files(x, next(iter(gradient), None), parameters, NCHW, operator)
        case = _case(job, str(folder / vectors.OUTPUT_FILE), arguments)
    except (LrnError, OSError) as error:
        return {"error": str(error)}, [str(error)]
    # An output that was saved in a coarser type must not earn that type's tolerance.
    case = case._replace(tolerance=Tolerance.of(case.inputs, arguments.rtol, arguments.atol))
    comparison = case.compare(lambda *_: None)
    lines = []
    if comparison.mismatches and not arguments.json:
        lines = reports.as_text(comparison) + _remarks(case, comparison, NCHW)
    return reports.as_json(comparison), lines

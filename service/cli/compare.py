"""Judge an output against float64 arithmetic, and show where it is wrong.

Given a folder that `lrn vectors` wrote, judge the output.bin or output.npy of each of its cases.
Example: lrn compare x.npy y.npy --descriptor alexnet.onnx --layer norm1 --plot errors.png
"""

import argparse
from importlib import import_module
from pathlib import Path

from service.cli import operands, reports, suites
from service.cli.terminal import argparse_type, print_json, print_lines
from service.errors import InvalidTensorError
from service.spec.layouts import NCHW, from_nchw, parse_layout_with_depth
from service.tools import workload
from service.tools.compare import rivals
from service.tools.compare.comparison import Case, Comparison, Tolerance
from service.tools.conformance import judging
from service.tools.files.opening import failing_if_changed
from service.tools.files.outputs import check_output, replacing
from service.tools.files.tensors import file_of, read_tensor
from service.tools.identify import faults
from service.tools.identify.explanation import explain
from service.tools.messages import UsageError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help=f"{operands.TENSOR_HELP}; or a folder of test vectors")
    parser.add_argument("output", nargs="?", help="the result to judge")
    parser.add_argument(
        "--output-layout",
        type=argparse_type(parse_layout_with_depth),
        metavar="AXES",
        help="the output's axes, if they are not the input's",
    )
    reports.add_tolerance_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the errors, as .png, .svg or .pdf")
    suites.add_selection_arguments(parser)
    operands.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.plot:  # check before the work that the plot can be drawn and saved
        if Path(arguments.plot).suffix.lower() not in _PLOT_SUFFIXES:
            raise UsageError(f"--plot: expected a name that ends in {', '.join(_PLOT_SUFFIXES)}")
        check_output(arguments.plot, keep=_input_files(arguments))
        import_module("service.tools.compare.plot")
    return _compare_suite(arguments) if arguments.output is None else _compare_files(arguments)


def _input_files(arguments: argparse.Namespace) -> list[Path]:
    """Return the files that the command line names for reading."""
    names = (arguments.input, arguments.output, arguments.gradient, arguments.descriptor)
    return [file_of(str(name)) for name in names if name]


def _compare_files(arguments: argparse.Namespace) -> int:
    for name in ("only", "skip"):
        if getattr(arguments, name):
            raise UsageError(f"--{name} is for a folder of test vectors, not for one output")
    work = operands.from_flags(arguments)
    layout = arguments.output_layout or work.layout
    described = work.descriptor.output if work.descriptor and not arguments.output_layout else None
    like = from_nchw(work.inputs[0], layout)
    output = read_tensor(arguments.output, described, like).nchw(layout)
    advice = "; --output-layout names another axis order"
    workload.check_sizes(arguments.output, output, work.inputs[0].shape, "the input", advice)
    tolerance = Tolerance.of([*work.inputs, output], arguments.rtol, arguments.atol)
    case = Case(work.inputs, output, work.parameters, tolerance)

    files = [each for each in _input_files(arguments) if each.is_file()]
    with failing_if_changed(files):
        case.check_range()
        comparison = case.compare(with_maps=bool(arguments.plot))
        doubt = None if comparison.mismatches else rivals.doubt(case, comparison.worst.error)
    if arguments.json:
        doubts = {"cannot_tell": doubt.rivals, "scale_by": doubt.scale} if doubt else {}
        print_json(reports.as_json(comparison) | doubts)
    else:
        print_lines(*reports.as_text(comparison, doubt))
    if arguments.plot:
        _draw(arguments.plot, comparison, reports.headline(comparison, doubt))
    if not comparison.mismatches:
        return reports.CANNOT_TELL if doubt else 0
    if not arguments.json:
        suspect = comparison.worst.position
        causes = rivals.matching_faults(faults.arithmetic_faults(case), suspect)
        altered = faults.altered_parameters(case, suspect)
        layout = NCHW if work.first.is_raw else work.layout
        print_lines(*reports.explanation(explain(case, suspect, layout, causes, altered)))
    return reports.MISMATCH


def _compare_suite(arguments: argparse.Namespace) -> int:
    suite = Path(arguments.input)
    if not suite.is_dir():
        raise UsageError(f"{suite} is not a folder of test vectors; give an input and an output")
    for name in (*operands.FLAGS, "output_layout"):
        if getattr(arguments, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} is for one output, not for a folder")
    cases = judging.find_cases(suite)
    names = suites.selected(cases, arguments)
    if arguments.plot and len(names) > 1:
        raise UsageError(f"--plot draws one case, found {len(names)}; give its folder, or --only")
    options = judging.Options(
        arguments.rtol, arguments.atol, with_maps=bool(arguments.plot), refit=len(names) == 1
    )
    outcomes = {}
    for name in names:
        outcomes[name] = judging.judge(suite, *cases[name], options)
        if outcomes[name].status == "failed" and not arguments.json:
            suites.print_failure(name, outcomes[name])
    suites.print_summary(outcomes, arguments.json)
    if arguments.plot:
        if not (comparison := outcomes[names[0]].comparison):
            raise InvalidTensorError("--plot: the case has no output that can be drawn")
        _draw(arguments.plot, comparison, reports.headline(comparison))
    return 0 if all(each.status == "passed" for each in outcomes.values()) else reports.MISMATCH


def _draw(path: str, comparison: Comparison, title: str) -> None:
    from service.tools.compare import plot

    with replacing(path) as [file]:
        plot.draw(comparison, title, file, Path(path).suffix[1:])

"""Finds the cases of a conformance suite, judges their outputs, and reports on them."""

import argparse
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from service.analysis import diagnosis, faults
from service.analysis.comparison import Case, Comparison, Tolerance
from service.analysis.diagnosis import Evidence
from service.analysis.suite import DESCRIPTOR_FILE, OUTPUT_FILES
from service.cli import reports, workload
from service.cli.descriptor_files import read_operator
from service.cli.files import mapped
from service.cli.tensor_files import read_tensor
from service.cli.terminal import UsageError, enumeration, print_json, print_lines
from service.errors import InvalidTensorError, LrnError
from service.spec.arrays import Array
from service.spec.descriptor import Descriptor
from service.spec.layouts import NCHW

_ANY_OUTPUT = " or ".join(OUTPUT_FILES)


class Judgement(NamedTuple):
    status: str  # passed, failed or missing
    result: dict[str, Any]  # for --json
    lines: list[str]  # what is printed about a failure
    evidence: Evidence = Evidence()
    comparison: Comparison | None = None  # kept only for a plot


def add_only_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="only the cases whose names have these words, such as forward-float32 or "
        "'forward-*-strided'; repeat it to add more",
    )


def selected(names: Collection[str], patterns: list[str] | None) -> list[str]:
    """Return the names that --only picks. A pattern matches whole words, between hyphens."""
    if patterns is None:
        return list(names)
    picked: set[str] = set()
    for pattern in patterns:
        words = f"*-{pattern.strip('-')}-*"
        if not (matches := [name for name in names if fnmatchcase(f"-{name}-", words)]):
            raise UsageError(f"--only: no case matches {pattern}; one is {next(iter(names))}")
        picked.update(matches)
    return [name for name in names if name in picked]


def find_cases(suite: Path, patterns: list[str] | None) -> dict[str, Path]:
    """Return each case's folder by its name. `suite` may itself be one."""
    cases = {each.name: each for each in sorted(suite.iterdir()) if _is_case(each)}
    if _is_case(suite):
        cases["." if cases else suite.resolve().name] = suite
    if not cases:
        raise InvalidTensorError(f"{suite}: no folder in it has a {DESCRIPTOR_FILE}")
    return {name: cases[name] for name in selected(cases, patterns)}


def _is_case(folder: Path) -> bool:
    return (folder / DESCRIPTOR_FILE).is_file()


def judge_all(
    suite: Path, cases: dict[str, Path], arguments: argparse.Namespace
) -> list[Judgement]:
    """Judge each case, and print the failures, the counts and one diagnosis."""
    outcomes = {}
    for name, folder in cases.items():
        try:
            if not folder.resolve().is_relative_to(suite.resolve()):
                raise InvalidTensorError("it is a link to a folder outside the suite")
            outcome = _judge_case(folder, arguments)
        except (LrnError, OSError) as error:  # a bad file fails only its own case
            outcome = _unreadable(error)
        if outcome.status == "failed" and not arguments.json:
            print_lines(f"FAIL {name}", *(f"  {line}" for line in outcome.lines))
        outcomes[name] = outcome
    _print_summary(outcomes, arguments.json)
    return list(outcomes.values())


def _print_summary(outcomes: dict[str, Judgement], as_json: bool) -> None:
    passed, failed, missing = (
        {name: each.evidence for name, each in outcomes.items() if each.status == status}
        for status in ("passed", "failed", "missing")
    )
    verdict = []
    if failed and len(outcomes) > 1:  # one case's own lines say it all
        verdict = diagnosis.diagnose([*failed.values()], [*passed.values()])
    elif missing and passed:
        common = diagnosis.in_common([*missing.values()], [*passed.values()], "lack an output")
        verdict = [f"{common} --only picks the cases to judge."]
    if as_json:
        results = {name: each.result for name, each in outcomes.items()}
        print_json({"cases": results} | ({"diagnosis": " ".join(verdict)} if verdict else {}))
        return
    if missing:
        print_lines(f"No {_ANY_OUTPUT} in: {enumeration(list(missing), 3)}")
    strided = [name for name, each in passed.items() if diagnosis.HAVE_STRIDES in each.traits]
    if packed := sum(outcomes[name].result["output"] == "output.npy" for name in strided):
        print_lines(f"Strides were not tested in {packed} cases: only an output.bin shows them.")
    print_lines(f"{len(passed)} passed, {len(failed)} failed, {len(missing)} missing")
    if verdict:
        print_lines(f"Diagnosis: {verdict[0]}", *(f"  {line}" for line in verdict[1:]))


def _judge_case(folder: Path, arguments: argparse.Namespace) -> Judgement:
    operator = read_operator(folder / DESCRIPTOR_FILE)
    descriptor = operator.descriptor
    # The packed inputs bound the work, whatever sizes and strides the descriptor claims.
    paths = [folder / f"{name}.npy" for name in descriptor.inputs]
    for path in paths:
        path.stat()  # a path that is missing would be read as FILE:NAME, which can lead elsewhere
    x, *gradient = map(str, paths)
    work = workload.from_files(x, next(iter(gradient), None), descriptor.parameters, NCHW, operator)
    traits = diagnosis.traits(descriptor, work.inputs[0])
    # An output that was saved in a coarser type must not earn that type's tolerance.
    tolerance = Tolerance.of(work.inputs, arguments.rtol, arguments.atol)
    case = Case(work.inputs, work.inputs[0], descriptor.parameters, tolerance)
    case.check_range()

    outcome = Judgement("missing", {"error": f"it has no {_ANY_OUTPUT}"}, [])
    for path in (folder / name for name in OUTPUT_FILES):  # if there are two, both must match
        if outcome.status != "failed" and path.exists():
            outcome = _judge_output(path, descriptor, case, arguments)
    return outcome._replace(evidence=outcome.evidence._replace(traits=traits))


def _judge_output(
    path: Path, descriptor: Descriptor, case: Case, arguments: argparse.Namespace
) -> Judgement:
    x = case.inputs[0]
    try:
        output = read_tensor(str(path), descriptor.output, x)
        case = case._replace(output=output.nchw(NCHW))
        workload.check_sizes(str(path), case.output, x.shape, "the input")
    except (LrnError, OSError) as error:
        causes = []
        # A kernel that ignores strides may write a packed tensor, which is too short.
        if descriptor.output.strides and (packed := _as_packed(path, x)) is not x:
            causes = _stride_causes(path, descriptor, case._replace(output=packed))
        return _unreadable(error, causes)

    comparison = case.compare(with_maps=bool(arguments.plot))
    result = reports.as_json(comparison) | {"output": path.name}
    outcome = Judgement("passed", result, [], comparison=comparison if comparison.maps else None)
    if not comparison.mismatches:
        return outcome
    causes = [
        *faults.convention_causes(case, comparison.worst.position),
        *_stride_causes(path, descriptor, case),
        *faults.causes(faults.arithmetic_faults(case), comparison.worst.position),
    ]
    lines = reports.as_text(comparison)
    if not arguments.json:
        lines += reports.explanation(case, comparison, NCHW, causes)
    return outcome._replace(status="failed", lines=lines, evidence=Evidence(causes=causes))


def _stride_causes(output: Path, descriptor: Descriptor, case: Case) -> list[str]:
    inputs = [
        _as_packed(output.with_name(f"{name}.bin"), array) if tensor.strides else array
        for (name, tensor), array in zip(descriptor.inputs.items(), case.inputs, strict=True)
    ]
    packed = _as_packed(output, case.output) if output.suffix == ".bin" else case.output
    return list(faults.causes(faults.stride_faults(case, inputs, packed)))


def _as_packed(path: Path, like: Array) -> Array:
    """Read the start of a raw file as a packed tensor. Return `like` if the file is too short."""
    if not path.is_file() or path.stat().st_size < like.nbytes:
        return like
    return np.ndarray(like.shape, like.dtype, mapped(path))


def _unreadable(error: Exception, causes: Sequence[str] = ()) -> Judgement:
    evidence = Evidence(causes=causes or ["a file that cannot be read, as each case says"])
    return Judgement("failed", {"error": str(error)}, [str(error)], evidence)

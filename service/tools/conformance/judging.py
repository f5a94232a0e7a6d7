"""Finds the cases in a conformance suite's folder, and judges their output files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from service.errors import InvalidTensorError, LrnError, safe_repr
from service.spec.arrays import Array
from service.spec.descriptor import Descriptor
from service.spec.layouts import NCHW
from service.tools import workload
from service.tools.compare import rivals
from service.tools.compare.comparison import Case, Comparison, Tolerance
from service.tools.conformance import case_list, diagnosis
from service.tools.conformance.case_list import LIST_FILE, Row
from service.tools.conformance.suite import DESCRIPTOR_FILE, OUTPUT_FILES
from service.tools.descriptors import read_operator
from service.tools.files import file_arrays
from service.tools.files.opening import check_limit, map_file, reporting_parse_errors
from service.tools.files.tensors import read_tensor
from service.tools.identify import faults
from service.tools.identify.explanation import Explanation, changes, explain

GONE = f"{LIST_FILE} lists it, but it has gone"
NO_OUTPUT = f"it has no {' or '.join(OUTPUT_FILES)}"

_MAX_LIST_BYTES = 1 << 20
_MAX_LOADED_ELEMENTS = 1 << 20


class Options(NamedTuple):
    rtol: float | None
    atol: float | None
    with_maps: bool  # for a plot
    refit: bool  # see `explain`


class Judgement(NamedTuple):
    """The verdict on a case. It holds none of the case's arrays, so their files can be closed."""

    status: str  # passed, failed or missing
    error: str = ""  # why there is no comparison
    output: str = ""  # the name of the file that was compared
    comparison: Comparison | None = None
    explanation: Explanation = Explanation()
    evidence: diagnosis.Evidence = diagnosis.Evidence()


def find_cases(suite: Path) -> dict[str, tuple[Path, Row]]:
    """Map each case's name to its folder and its row of cases.tsv. `suite` may be a single case."""
    listed = _read_list(suite / LIST_FILE)
    present = (each.name for each in suite.iterdir() if _is_case(each))
    folders = {name: suite / name for name in sorted({*listed, *present})}
    if _is_case(suite):
        folders["." if folders else suite.resolve().name] = suite
    if not folders:
        raise InvalidTensorError(f"{suite}: no folder in it has a {DESCRIPTOR_FILE}")
    return {name: (folder, listed.get(name, {})) for name, folder in folders.items()}


def _read_list(path: Path) -> dict[str, Row]:
    if not os.path.lexists(path):  # suites from releases before 3.0.0 have no list
        return {}
    data = map_file(path)
    check_limit(path, len(data), _MAX_LIST_BYTES)
    with reporting_parse_errors(path, "UTF-8 text"):
        return case_list.parse(data.head(len(data)).decode("utf-8-sig"), path)


def _is_case(folder: Path) -> bool:
    return (folder / DESCRIPTOR_FILE).is_file()


def judge(suite: Path, folder: Path, row: Row, options: Options) -> Judgement:
    """Judge one case. A bad file fails only its own case."""
    try:
        if not folder.resolve().is_relative_to(suite.resolve()):
            raise InvalidTensorError("it is a link to a folder outside the suite")
        if not _is_case(folder):
            return Judgement("missing", GONE)
        descriptor, case = _read_case(folder, row, options)
        outcome = Judgement("missing", NO_OUTPUT)
        for path in (folder / name for name in OUTPUT_FILES):  # if there are two, both must match
            if outcome.status != "failed" and path.exists():
                outcome = _judge_output(path, descriptor, case, options)
        traits = diagnosis.traits(descriptor, case.inputs[0])
        return outcome._replace(evidence=outcome.evidence._replace(traits=traits))
    except (LrnError, OSError) as error:
        return _unreadable(error)


def _read_case(folder: Path, row: Row, options: Options) -> tuple[Descriptor, Case]:
    """Read a case's descriptor and inputs. The Case has the input as a placeholder output."""
    operator = read_operator(folder / DESCRIPTOR_FILE)
    descriptor = operator.descriptor
    for column, value in case_list.row(descriptor).items():
        if row.get(column, value) != value:
            listed = f"{LIST_FILE} gives {column} as {safe_repr(row[column])}"
            raise InvalidTensorError(f"{listed}, but {DESCRIPTOR_FILE} gives {value}")
    # Read the .npy inputs, whose file sizes limit the work whatever sizes the descriptor claims.
    paths = [folder / f"{name}.npy" for name in descriptor.inputs]
    for path in paths:
        path.stat()  # fail now: a missing path could be taken as FILE:NAME, and open another file
    x, *gradient = map(str, paths)
    work = workload.from_files(x, next(iter(gradient), None), descriptor.parameters, NCHW, operator)
    # Only the inputs set the tolerance, so an output saved in a coarser type cannot loosen it.
    tolerance = Tolerance.of(work.inputs, options.rtol, options.atol)
    case = Case(work.inputs, work.inputs[0], descriptor.parameters, tolerance)
    case.check_range()
    return descriptor, case


def _judge_output(path: Path, descriptor: Descriptor, case: Case, options: Options) -> Judgement:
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

    comparison = case.compare(options.with_maps)
    if not comparison.mismatches:
        return Judgement("passed", "", path.name, comparison)
    if x.size <= _MAX_LOADED_ELEMENTS:  # load them once, or every fault would read the files again
        *inputs, loaded = map(file_arrays.read, (*case.inputs, case.output))
        case = case._replace(inputs=inputs, output=loaded)
    suspect = comparison.worst.position
    input_strides = [each.strides for each in descriptor.inputs.values() if each.strides]
    causes = [
        *faults.convention_causes(case, suspect),
        *_stride_causes(path, descriptor, case),
        *rivals.matching_faults(faults.arithmetic_faults(case), suspect),
        *faults.tail_causes(comparison, input_strides),
    ]
    altered = list(faults.altered_parameters(case, suspect))
    explanation = explain(case, suspect, NCHW, causes, altered, options.refit)
    for other in altered:
        for name, value, _ in changes(other, case.parameters):
            causes += [f"{name} taken as {value}", f"another {name} than the descriptor's"]
    evidence = diagnosis.Evidence(causes=causes)
    return Judgement("failed", "", path.name, comparison, explanation, evidence)


def _stride_causes(output: Path, descriptor: Descriptor, case: Case) -> list[str]:
    inputs = [
        _as_packed(output.with_name(f"{name}.bin"), array) if tensor.strides else array
        for (name, tensor), array in zip(descriptor.inputs.items(), case.inputs, strict=True)
    ]
    packed = _as_packed(output, case.output) if output.suffix == ".bin" else case.output
    return list(rivals.matching_faults(faults.stride_faults(case, inputs, packed)))


def _as_packed(path: Path, like: Array) -> Array:
    """Read the start of a raw file as a packed tensor. Return `like` if the file is too short."""
    if not path.is_file() or path.stat().st_size < like.nbytes:
        return like
    return np.ndarray(like.shape, like.dtype, map_file(path))


def _unreadable(error: Exception, causes: Sequence[str] = ()) -> Judgement:
    causes = causes or ["a file that cannot be read, as each case says"]
    return Judgement("failed", str(error), evidence=diagnosis.Evidence(causes=causes))

"""Measures the conformance suite: it must catch every planted fault, and name the plain ones."""

import json
import shutil

import numpy as np
import pytest

from service.spec.descriptor import parse_either
from service.tools.compare.comparison import Case, Tolerance
from tests.tools.conformance.planted_faults import FAULTS, Kernel, kinds, rows
from tests.tools.conformance.test_vectors import written

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return Kernel(tmp_path_factory.mktemp("kernel"))


@pytest.mark.parametrize("kind", kinds("any fault"))
def test_every_fault_is_caught_by_each_direction_and_type_alone(kernel, tmp_path, kind):
    suite = written(tmp_path, f"--only={kind}")
    uncaught = [fault for fault in FAULTS if kind in kinds(fault)]
    for row in sorted(rows(suite), key=lambda row: int(row[-1])):  # the small cases are quickest
        folder = suite / row[0]
        descriptor = parse_either(json.loads((folder / "descriptor.json").read_text()))
        inputs = [np.load(each) for each in sorted(folder.glob("input*.npy"))]
        right = kernel.run(folder, row)
        view = descriptor.output.view
        case = Case(inputs, view(right), descriptor.parameters, Tolerance.of(inputs))
        assert case.is_right(), row[0]
        outputs = {fault: kernel.run(folder, row, fault) for fault in uncaught}
        uncaught = [
            fault
            for fault, output in outputs.items()
            if output.tobytes() == right.tobytes() or case._replace(output=view(output)).is_right()
        ]
    assert uncaught == []


def diagnosis(cli, kernel, tmp_path, kind, *faults):
    suite = written(tmp_path / "suite", f"--only={kind}", "--skip=large")
    kernel.answer(suite, *faults)
    code, printed = cli(f"compare {suite} --json")
    assert code == 3
    return json.loads(printed[printed.index("{") :])["diagnosis"]


@pytest.mark.parametrize(
    ("kind", "fault", "ending"),
    [
        ("gradient-float16", "Bias fixed", "cases fail. All are explained by Bias taken as 1."),
        ("forward-float16", "Beta fixed", "no others. All are explained by Beta taken as 0.75."),
        ("float32-spatial", "LocalSize fixed", "All are explained by LocalSize taken as 5."),
        ("gradient-float32-channels", "Alpha doubled", "by another Alpha than the descriptor's."),
        ("forward-float32", "Alpha undivided", "All are explained by Alpha left undivided."),
        ("forward-float32", "< for <= on the offset", "a window that is one short at its end."),
        ("gradient-*-spatial", "clamped start one late", "that is one short at its start."),
        ("forward-float32", "four images", "a loop or a launch that ends before image 4."),
        ("forward-float32", "even window behind", "extra element behind, as in PyTorch."),
        ("forward-*-spatial", "Alpha divided by the area", "in a window, as in Caffe."),
        ("strided", "Alpha divided by the count", "where a window has fewer elements."),
        ("strided", "strides ignored", "the tensors are taken as packed N, C, H, W."),
        ("forward-*-strided", "input strides ignored", "by ignored strides of the inputs."),
        ("forward-*-strided", "output strides ignored", "by ignored strides of the output."),
        ("forward-*-strided", "always channels last", "tensors that are taken as N, H, W, C."),
        ("strided", "a stride of 0 taken as packed", "by a stride of 0 that is ignored."),
        ("strided", "one image", "by a loop or a launch that ends before image 1."),
        ("forward-*-strided", "size as a radius", "taken as a radius, as in TensorFlow."),
    ],
)
def test_one_cause_is_named_for_all_failures(cli, kernel, tmp_path, kind, fault, ending):
    found = diagnosis(cli, kernel, tmp_path, kind, fault)
    assert ("All are explained by" in found, found.endswith(ending)) == (True, True), found


@pytest.mark.parametrize(
    ("faults", "phrases"),
    [
        (
            ["tiles of 32 without a halo"],
            ["32 elements along a summed axis fail, and no others. No"],
        ),
        (["a single pixel"], ["have a single pixel"]),
        (["a running sum"], ["have huge, tiny or NaN inputs", "No known convention or fault"]),
        (["float32: squares in float32"], ["2 explained by squares that underflow FLOAT32."]),
        (["even window behind", "input strides ignored"], ["by ignored str", "by an even window"]),
        (["Alpha undivided", "input strides ignored"], ["by Alpha", "which all have strides."]),
    ],
)
def test_other_failures_are_described(cli, kernel, tmp_path, faults, phrases):
    found = diagnosis(cli, kernel, tmp_path, "forward-float32", *faults)
    assert [each for each in phrases if each not in found] == [], found

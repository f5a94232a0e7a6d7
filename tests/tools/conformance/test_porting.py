"""Runs the manual's C driver and its walk-through, and checks what they are shown to print."""

import doctest
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.servers import ROOT
from tests.tools.conformance.planted_faults import FAULTS, KERNEL

PAGE = (ROOT / "docs/porting.md").read_text("utf-8")
STEP = re.compile(r"```(sh|python|c)\n(.*?)```(?:[^`]*```text\n(.*?)```)?", re.DOTALL)


def steps(heading):
    return STEP.findall(PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0])


def assert_shown(shown, printed):
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def drive(kernel):
    """Build the manual's driver with this kernel, and run it as the manual does."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    _, (_, driver, _), (_, commands, _) = steps("Test a kernel")
    Path("driver.c").write_text(driver)
    Path("kernel.c").write_text(kernel)
    subprocess.run(commands.splitlines()[0], shell=True, check=True)


@pytest.mark.slow
def test_a_right_c_kernel_passes_the_whole_suite_through_the_driver(cli):
    assert cli("vectors suite")[0] == 0
    drive(KERNEL.read_text())
    assert cli("compare suite") == (0, "316 passed, 0 failed, 0 missing\n")


@pytest.mark.slow
def test_a_kernel_that_ignores_bias_gets_the_report_in_the_manual(cli):
    (_, vectors, _), _, (_, commands, shown) = steps("Test a kernel")
    assert cli(vectors.removeprefix("lrn "))[0] == 0
    drive(KERNEL.read_text().replace("bias = given_bias", "bias = 1"))
    code, printed = cli(commands.splitlines()[1].removeprefix("lrn "))
    assert code == 3
    assert_shown(shown, printed)


@pytest.mark.slow
def test_the_dump_gives_what_the_manual_shows(cli):
    pytest.importorskip("onnxruntime")
    (_, dump, _), *comparisons = steps("Check one dump")
    exec(dump, {})
    for (_, commands, shown), expected in zip(comparisons, (0, 4, 3), strict=True):
        *earlier, (code, printed) = (cli(line[len("lrn ") :]) for line in commands.splitlines())
        assert (earlier, code) == ([(0, "")] * len(earlier), expected), printed
        assert_shown(shown, printed)


def test_the_manual_counts_the_planted_faults():
    assert f"catches all {len(FAULTS)} faults" in PAGE

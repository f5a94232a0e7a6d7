"""Runs the walk-through in the manual from top to bottom."""

import doctest
import re

import pytest

from tests.servers import ROOT

STEP = re.compile(r"```(sh|python)\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.slow
def test_the_walk_through_prints_what_the_manual_shows(cli):
    pytest.importorskip("onnxruntime")
    steps = STEP.findall((ROOT / "docs/porting.md").read_text("utf-8"))
    assert len(steps) == 11
    names = {}
    for language, code, shown in steps:
        if language == "python":
            exec(code, names)
            continue
        *earlier, (status, printed) = (cli(line.removeprefix("lrn ")) for line in code.splitlines())
        assert earlier == [(0, "")] * len(earlier)
        expected = {"Mismatch:": 3, "FAIL": 3, "The": 4}.get(shown.split()[0], 0)
        # Rounding picks the worst element, and differs between processors.
        wanted = re.sub("Worst: .*", "Worst: ...", shown)
        assert status == expected, printed
        assert doctest.OutputChecker().check_output(wanted, printed, doctest.ELLIPSIS), printed

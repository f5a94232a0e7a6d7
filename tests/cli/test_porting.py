"""Runs the walk-through in the manual from top to bottom."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import ROOT

STEP = re.compile(r"```(sh|python)\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.slow
def test_the_walk_through_prints_what_the_manual_shows(tmp_path):
    pytest.importorskip("torch")
    paths = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": paths, "PYTHONPATH": str(ROOT)}
    steps = STEP.findall((ROOT / "docs/porting.md").read_text())
    assert len(steps) == 7
    for language, code, shown in steps:
        script = f'lrn() {{ python -m service "$@"; }}\n{code}'
        command = ["sh", "-ec", script] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == (3 if shown.startswith("Mismatch") else 0), done.stderr
        # Rounding picks the worst element, and differs between processors.
        wanted = re.sub("Worst: .*", "Worst: ...", shown)
        assert doctest.OutputChecker().check_output(wanted, done.stdout, doctest.ELLIPSIS), code

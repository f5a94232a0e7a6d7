"""Runs each example of the README that is followed by its output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import ROOT

EXAMPLE = re.compile(r"```(sh|python)\n([^`]*)```\s*```text\n([^`]*)```")
EXAMPLES = EXAMPLE.findall((ROOT / "README.md").read_text())


def test_the_examples_are_found():
    assert {"sh", "python"} == {language for language, _, _ in EXAMPLES}


@pytest.mark.parametrize(("language", "code", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(server, tmp_path, language, code, output):
    code = code.replace("http://127.0.0.1:8000", server.url)
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    paths = {"PATH": [Path(sys.executable).parent], "PYTHONPATH": [ROOT]}
    environment = {
        name: os.pathsep.join(map(str, [*first, *filter(None, [os.environ.get(name)])]))
        for name, first in paths.items()
    }
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | environment, text=True
    )
    assert printed.split() == output.split()

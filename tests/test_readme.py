"""Runs the README's examples, and checks the manual's links."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.onnx_models import save
from tests.servers import ROOT

EXAMPLE = re.compile(r"```(sh|python)\n([^`]*)```\s*```text\n([^`]*)```")
MEASURED = re.compile(r"\d\.\de-0[678]|0\.0e\+00|[\d.]+ ms")  # rounding errors and times
EXAMPLES = EXAMPLE.findall((ROOT / "README.md").read_text(encoding="utf-8"))


def test_the_examples_are_found():
    assert [language for language, _, _ in EXAMPLES] == ["sh", "python", "sh", "sh"]


@pytest.mark.parametrize(("language", "code", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(server, tmp_path, language, code, output):
    if language == "sh" and not (shutil.which("sh") and shutil.which("curl")):
        pytest.skip("needs a POSIX shell and curl")
    if "model.onnx" in code:
        pytest.importorskip("onnxruntime")
        layer = "[norm] y = LRN <size = 5> (x)"
        save(f"main (float[1, 8, 6, 6] x) => (y) {{ {layer} }}", path=tmp_path / "model.onnx")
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
    assert MEASURED.sub("", printed).split() == MEASURED.sub("", output).split()


def test_the_manual_shows_the_back_end_that_is_tested():
    source = (ROOT / "tests/kernels/plain_backend.py").read_text(encoding="utf-8")
    page = (ROOT / "docs/development.md").read_text(encoding="utf-8")
    assert source[source.index("class ") :] in page


def test_every_link_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text(encoding="utf-8")
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []

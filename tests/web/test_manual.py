"""Runs the examples of docs/http.md."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from tests import oracle
from tests.samples import tensor
from tests.servers import ROOT

MANUAL = (ROOT / "docs" / "http.md").read_text(encoding="utf-8")
X = 30 * tensor((1, 96, 55, 55))

needs_curl = pytest.mark.skipif(
    not (shutil.which("sh") and shutil.which("curl")), reason="needs a POSIX shell and curl"
)


def examples(language, server):
    blocks = re.findall(rf"```{language}\n([^`]*)```", MANUAL)
    return [block.replace("http://127.0.0.1:8000", server.url) for block in blocks]


def curl_commands(server):
    lines = "".join(examples("sh", server)).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("curl")]


@needs_curl
def test_the_curl_examples(numpy_server, tmp_path):
    nhwc = np.ascontiguousarray(X.transpose(0, 2, 3, 1))
    for name, array in (("in", X), ("nhwc", nhwc)):
        np.save(tmp_path / f"{name}.npy", array)
        array.tofile(tmp_path / f"{name}.bin")
    for command in curl_commands(numpy_server):
        subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True)
    oracle.check(np.load(tmp_path / "out.npy"), X, 5)
    oracle.check(np.fromfile(tmp_path / "out.bin", "f4").reshape(X.shape), X, 5)
    raw = np.fromfile(tmp_path / "nhwc-out.bin", "f4").reshape(nhwc.shape)
    oracle.check(raw.transpose(0, 3, 1, 2), X, 5)
    oracle.check(np.load(tmp_path / "nhwc-out.npy").transpose(0, 3, 1, 2), X, 5, beta=0.5)


@needs_curl
def test_on_an_error_the_curl_examples_fail_and_save_nothing(numpy_server, tmp_path):
    inputs = {tmp_path / name for name in ("in.npy", "in.bin", "nhwc.npy", "nhwc.bin")}
    for path in inputs:
        path.write_bytes(b"too short")
    for command in curl_commands(numpy_server):
        assert subprocess.run(["sh", "-c", command], cwd=tmp_path).returncode == 22
    assert set(tmp_path.iterdir()) == inputs


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_fetch_example(numpy_server):
    [code] = examples("js", numpy_server)
    code += "console.log(JSON.stringify([...y]));"
    printed = subprocess.check_output(["node", "--input-type=module"], input=code, text=True)
    assert json.loads(printed) == pytest.approx([0.4, 0.2, 0.5])

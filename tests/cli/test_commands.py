"""What every command does with its arguments, its errors and its output streams."""

import io
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from service.cli import _COMMANDS, main, run
from service.version import __version__
from tests import requests
from tests.conftest import has_gpu
from tests.samples import tensor
from tests.servers import LRN, ROOT, clean_environment, free_port

DATA = ROOT / "tests" / "data"
X = tensor((3, 6, 4, 5))


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("run x.npy -o y.npy", 2, "--local-size"),
        ("run x.npy -o y.npy --size 3 --beta 0,75", 2, "decimal point"),
        ("run x.npy -o y.npy --preset pytorch size=3 bias=1", 2, "size, alpha, beta, k"),
        ("run x.npy -o y.npy --preset pytorch size=3 --alpha 1", 2, "--alpha cannot join"),
        ("run x.npy -o y.npy --preset keras", 2, "expected one of"),
        ("run x.npy -o y.npy --preset caffe local_size=4", 1, "only odd"),
        ("run x.npy -o y.npy --size 3 --url localhost:1", 2, "http://"),
        ("run missing.npy -o y.npy --size 3", 1, "error: missing.npy: "),
        ("run integers.npy -o y.npy --size 3", 1, "found 'int32'; convert it"),
        ("run x.npy -o y.npy --size 3 --layout CHW", 1, "expected 3 dimensions"),
        ("run x.npy -o y.npy --size 3 --layer norm1", 2, "--layer needs --descriptor"),
        ("run x.npy -o y.npy --size 3 --gradient halves.npy", 1, "expected float32 like the input"),
        ("run huge.npy -o y.npy --size 3", 1, "too large to compute in float32"),
        ("run short.npy -o y.npy --size 3", 1, "promises 1440 bytes"),
        ("run y.npy -o y.npy --size 3", 1, "expected a .npy file"),
        (f"run x.npy -o y.npy --descriptor {DATA}/model.json", 1, "like the descriptor"),
        ("run x.npy -o y.npy --size 3 --threads 0", 2, "--threads: expected a whole number"),
        ("run x.npy -o y.npy --size 3 --threads 99999", 2, "--threads: expected a whole number"),
        ("run x.npy -o y.npy --size 3 --threads 1 --url http://127.0.0.1:1", 2, "cannot join"),
        ("run x.npy -o y.npy --size 3 --threads 1 --backend cuda", 2, "cannot join"),
        ("run x.npy -o y.npy --preset pytorch size=3 size=5", 2, "each argument once"),
        ("check x.npy", 1, "x.npy: it is damaged or in another format"),
        (f"check {DATA}/request.json", 1, "unknown field 'descriptor'"),
        (f"check {DATA}/descriptor.json --layer norm", 1, "needs a model"),
        ("identify x.npy integers.npy", 1, "convert it"),
        ("identify x.npy other.npy", 1, "expected the shape (3, 6, 4, 5)"),
        ("compare x.npy x.npy", 2, "--local-size"),
        ("compare x.npy --size 3", 2, "an input and an output"),
        ("compare x.npz:a --size 3", 2, "an input and an output"),
        ("compare x.npy other.npy --size 3", 1, "--output-layout"),
        ("compare x.npy x.npy --size 3 --rtol -1", 2, "at least 0"),
        ("compare x.npy x.npy --size 3 --plot y.npy", 2, ".png"),
        ("compare .", 1, "no folder in it has a descriptor.json"),
        ("compare . --size 3", 2, "not for a folder"),
        ("vectors y.npy", 1, "Not a directory"),
        ("serve --port 99999", 2, "--port"),
        ("serve --ssl-keyfile x.npy", 2, "ssl_certfile"),
        ("", 2, "COMMAND"),
    ],
)
def test_errors_are_one_line_and_lose_nothing(cli, line, code, words):
    np.save("x.npy", X)
    np.save("integers.npy", X.astype(np.int32))
    np.save("halves.npy", X.astype(np.float16))
    np.save("huge.npy", X.astype(float) * 1e300)
    np.save("other.npy", X[:2])
    Path("short.npy").write_bytes(requests.npy(X)[:-4])
    Path("y.npy").write_text("precious")
    result = cli(line)
    assert (result[0], words in result[1]) == (code, True), result
    assert Path("y.npy").read_text() == "precious"


@pytest.mark.parametrize(
    "line",
    [
        "run x.npy -o y.npy --size 3 --gradient",
        "run x.npy -o y.npy --size 3 --url",
        "run x.npy -o y.npy --size 3 --layout",
        "run x.npy -o y.npy --descriptor",
        "run x.npy --size 3 -o",
        "run -o y.npy --size 3",
        "compare x.npy x.npy --size 3 --gradient",
        "compare x.npy x.npy --size 3 --plot",
        "compare . ",
        "identify x.npy x.npy --descriptor",
        "check model.onnx --layer",
        "vectors",
    ],
)
def test_an_empty_value_is_wrong_usage(capsys, monkeypatch, tmp_path, line):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    with pytest.raises(SystemExit, match="2"):
        main([*line.split(), ""])
    assert "error: argument " in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("x.npy")]


@pytest.mark.parametrize("line", ["run -o y.npy --size 3", "check", "check d.json"])
def test_a_name_cannot_control_the_terminal(capsys, line):
    with suppress(SystemExit):
        main([*line.split(), "é\x1b[2K\r\n\x9b\u202e"])
    printed = capsys.readouterr().err
    assert (r"é\x1b[2K\r\n\x9b\u202e" in printed, printed[:-1].isprintable()) == (True, True)


def test_a_name_outside_the_code_page_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr(run, "execute", lambda arguments: print(arguments.input, end="") or 0)
    assert main(["run", "é層", "-o", "y"]) == 0
    assert pipe.buffer.getvalue() == b"\xe9\\u5c64"


@pytest.mark.parametrize(
    ("error", "code", "words"), [(KeyboardInterrupt, 130, ""), (MemoryError, 1, "out of memory")]
)
def test_an_interruption_has_no_traceback(cli, monkeypatch, error, code, words):
    monkeypatch.setattr(run, "execute", Mock(side_effect=error))
    result = cli("run x.npy -o y.npy")
    assert (result[0], words in result[1]) == (code, True)


def test_a_reader_that_leaves_early_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        command = [*LRN, "check", DATA / "descriptor.json"]
        process = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (1, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error(capsys, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["check", str(DATA / "descriptor.json")]) == 1
    assert "No space left" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", *_COMMANDS])
def test_help(cli, command):
    code, printed = cli(f"{command} --help")
    assert (code, "exit codes" in printed) == (0, True)


def test_version(cli):
    assert cli("--version") == (0, f"lrn-service {__version__}\n")


@pytest.mark.parametrize(
    ("package", "line", "extra"),
    [
        ("onnx", "check x.onnx", "tools"),
        ("google.protobuf", "check x.prototxt", "tools"),
        ("onnx", "run x.pb -o y.npy --size 3", "tools"),
        ("safetensors", "run x.safetensors -o y.npy --size 3", "tools"),
        ("matplotlib", "compare x.pb x.pb --size 3 --plot p.png", "tools"),
        ("torch", "run x.pt -o y.npy --size 3", "torch"),
    ],
)
def test_a_missing_extra_is_named(cli, monkeypatch, package, line, extra):
    # Forget the modules that have imported the package already.
    lazy = ("service.tools.compare.plot", "service.tools.models.", "service.tools.files.pytorch")
    for module in [name for name in sys.modules if name.startswith(lazy)]:
        monkeypatch.delitem(sys.modules, module)
        monkeypatch.delattr(module, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    Path(line.split()[1]).write_text("anything")
    code, printed = cli(line)
    assert (code, f"install the extra `{extra}`" in printed) == (1, True), printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"api_key": ""}, 2, "LRN_API_KEY"),
        ({"memory_budget_bytes": "lots"}, 2, "LRN_MEMORY_BUDGET_BYTES"),
        ({"backend": "numpy", "ssl_certfile": DATA / "model.json"}, 1, "TLS"),
        ({"backend": "numpy", "port": "taken"}, 1, "in use"),
        pytest.param(
            {"backend": "cuda"},
            1,
            "cuda back end cannot run",
            marks=pytest.mark.skipif(has_gpu(), reason="has a GPU"),
        ),
    ],
)
def test_a_start_that_cannot_work_says_why(server, settings, code, words):
    port = server.port if "port" in settings else free_port()
    environment = clean_environment(**settings | {"port": port})
    process = subprocess.run(
        [*LRN, "serve"], env=environment, capture_output=True, text=True, timeout=60
    )
    assert (process.returncode, words in process.stderr) == (code, True), process.stderr
    assert "Traceback" not in process.stderr

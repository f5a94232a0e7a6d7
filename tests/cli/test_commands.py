import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import oracle, requests
from tests.cases import quick_and_slow
from tests.conftest import has_gpu
from tests.samples import STRONG, tensor
from tests.servers import LRN, ROOT, clean_environment, free_port

DATA = ROOT / "tests" / "data"
X = tensor((3, 6, 4, 5))
FLAGS = "--local-size 3 --alpha 2.5 --bias 1.5"


@pytest.fixture(params=["in process", "served"])
def where(request):
    return "" if request.param == "in process" else f"--url {request.getfixturevalue('server').url}"


@pytest.mark.parametrize(
    "x", quick_and_slow([X, np.asfortranarray(X)], [X.astype(">f2")]), ids=["C", "F", "big"]
)
def test_run_on_npy(cli, where, x):
    np.save("x.npy", x)
    assert cli(f"run x.npy -o y.npy {FLAGS} --no-cross-channel {where}") == (0, "")
    oracle.check(np.load("y.npy"), x, 3, **STRONG, cross_channel=False)
    assert cli(f"run x.npy --gradient x.npy -o x.npy {FLAGS} {where}") == (0, "")
    oracle.check(np.load("x.npy"), x, 3, x, **STRONG)
    assert sorted(map(str, Path().iterdir())) == ["x.npy", "y.npy"]


def test_run_on_raw_bytes(cli, where):
    nhwc = {"Sizes": X.shape, "Strides": [120, 1, 30, 6]}
    description = requests.descriptor(
        X, InputTensor=nhwc, OutputTensor={"TotalTensorSizeInBytes": 1500}
    )
    Path("d.json").write_text(json.dumps(description), encoding="utf-16")
    Path("x.bin").write_bytes(X.transpose(0, 2, 3, 1).tobytes())
    assert cli(f"run x.bin -o y.bin --descriptor d.json {where}") == (0, "")
    result = np.fromfile("y.bin", np.float32)
    oracle.check(result[:360].reshape(X.shape), X, 3, **STRONG)
    assert result[360:].tolist() == [0] * 15


def test_run_with_presets(cli):
    np.save("x.npy", X)
    cli("run x.npy -o y.npy --preset tensorflow depth_radius=1")
    oracle.check(
        np.load("y.npy").transpose(0, 3, 1, 2), X.transpose(0, 3, 1, 2), 3, alpha=3, beta=0.5
    )
    cli("run x.npy -o y.npy --preset OpenVINO axes=2,3 alpha=3 beta=1 bias=2 size=3")
    oracle.check(np.load("y.npy"), X, 3, alpha=1, beta=1, bias=2, cross_channel=False)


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
        ("run missing.npy -o y.npy --size 3", 1, "missing.npy: No such file"),
        ("run x.npy -o nowhere/y.npy --size 3", 1, "nowhere/y.npy: No such file"),
        ("run x.npy -o . --size 3", 1, "regular file"),
        ("run integers.npy -o y.npy --size 3", 1, "found 'int32'; convert it"),
        ("run x.npy -o y.npy --size 3 --layout CHW", 1, "expected 3 dimensions"),
        ("run x.npy -o y.npy --size 3 --layer norm1", 2, "--layer needs --descriptor"),
        ("run x.npy -o y.npy --size 3 --gradient halves.npy", 1, "expected float32 like the input"),
        ("run x.npz -o y.npz --size 3", 2, "the result is a .npy file"),
        ("run huge.npy -o y.npy --size 3", 1, "too large to compute in float32"),
        ("run short.npy -o y.npy --size 3", 1, "promises 1440 bytes"),
        ("run y.npy -o y.npy --size 3", 1, "expected a .npy file"),
        (f"run x.npy -o y.npy --descriptor {DATA}/model.json", 1, "like the descriptor"),
        (f"run y.npy -o y.npy --descriptor {DATA}/model.json", 1, "expected 12 bytes"),
        ("check x.npy", 1, "x.npy: expected UTF-8"),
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


def test_a_failure_part_way_keeps_the_old_output(cli, small_server):
    np.save("x.npy", tensor((1, 96, 55, 55)))
    Path("y.npy").write_text("precious")
    assert cli(f"run x.npy -o y.npy --size 3 --url {small_server.url}")[0] == 1
    assert Path("y.npy").read_text() == "precious"
    assert len(list(Path().iterdir())) == 2


def test_a_reader_that_leaves_early_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        command = [*LRN, "check", DATA / "descriptor.json"]
        run = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr) == (1, b"")


@pytest.mark.parametrize("command", ["", "serve", "run", "check", "compare", "identify", "vectors"])
def test_help(cli, command):
    code, printed = cli(f"{command} --help")
    assert (code, "exit codes" in printed) == (0, True)


@pytest.mark.parametrize(
    ("package", "line", "extra"),
    [
        ("onnx_ir", "check x.onnx", "tools"),
        ("google.protobuf", "check x.prototxt", "tools"),
        ("onnx", "run x.pb -o y.npy --size 3", "tools"),
        ("safetensors", "run x.safetensors -o y.npy --size 3", "tools"),
        ("matplotlib", "compare x.pb x.pb --size 3 --plot p.png", "tools"),
        ("torch", "run x.pt -o y.npy --size 3", "torch"),
    ],
)
def test_a_missing_extra_is_named(cli, monkeypatch, package, line, extra):
    for module in ("plot", "models.onnx", "models.caffe"):
        monkeypatch.delitem(sys.modules, f"service.analysis.{module}", raising=False)
    monkeypatch.delattr("service.analysis.plot", raising=False)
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
    run = subprocess.run(
        [*LRN, "serve"], env=environment, capture_output=True, text=True, timeout=60
    )
    assert (run.returncode, words in run.stderr, "Traceback" in run.stderr) == (
        code,
        True,
        False,
    ), run.stderr

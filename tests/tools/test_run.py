"""`lrn run`: its flags, and what it may and may not replace."""

import json
import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from service import kernels
from service.cli import main
from service.kernels import threads
from service.tools import run, workload
from tests import oracle, requests
from tests.cases import quick_and_slow
from tests.samples import STRONG, tensor
from tests.servers import ROOT, running_server

X = tensor((3, 6, 4, 5))
NHWC = {"Sizes": X.shape, "Strides": [120, 1, 30, 6]}
FLAGS = "--local-size 3 --alpha 2.5 --bias 1.5"
# Numba would compile a kernel for each kind of window.
QUICKLY = "--backend numpy"

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's links and devices")


@pytest.fixture(params=["in process", "served"])
def where(request):
    if request.param == "in process":
        return QUICKLY
    return f"--url {request.getfixturevalue('small_server').url}"


def describe(**tensors):
    Path("d.json").write_text(json.dumps(requests.descriptor(X, **tensors)))


def contents():
    return {each: each.is_file() and each.read_bytes() for each in Path().rglob("*")}


def refusal(cli, line):
    """What a command says when it fails. It must have changed no file."""
    before = contents()
    code, printed = cli(line)
    assert (code in (1, 2), contents()) == (True, before), printed
    return printed


@pytest.mark.parametrize(
    "x", quick_and_slow([X, np.asfortranarray(X)], [X.astype(">f2")]), ids=["C", "F", "big"]
)
def test_npy_files_and_a_result_in_place(cli, where, x):
    np.save("x.npy", x)
    assert cli(f"run x.npy -o y.npy {FLAGS} --no-cross-channel {where}") == (0, "")
    oracle.check(np.load("y.npy"), x, 3, **STRONG, cross_channel=False)
    assert np.load("y.npy").flags.c_contiguous
    assert cli(f"run x.npy --gradient x.npy -o x.npy {FLAGS} {where}") == (0, "")
    oracle.check(np.load("x.npy"), x, 3, x, **STRONG)
    assert sorted(map(str, Path().iterdir())) == ["x.npy", "y.npy"]


def test_raw_bytes(cli, where):
    description = requests.descriptor(
        X, InputTensor=NHWC, OutputTensor={"TotalTensorSizeInBytes": 1500}
    )
    Path("d.json").write_text(json.dumps(description), encoding="utf-16")
    X.transpose(0, 2, 3, 1).tofile("x.bin")
    assert cli(f"run x.bin -o x.bin --descriptor d.json {where}") == (0, "")
    result = np.fromfile("x.bin", np.float32)
    oracle.check(result[:360].reshape(X.shape), X, 3, **STRONG)
    assert result[360:].tolist() == [0] * 15


@pytest.mark.parametrize("strides", [{}, {"InputTensor": NHWC}], ids=["no strides", "the same"])
def test_a_layout_orders_raw_bytes(cli, strides):
    describe(**strides)
    g = tensor(X.shape, seed=1)
    X.transpose(0, 2, 3, 1).tofile("x.bin")
    g.transpose(0, 2, 3, 1).tofile("g.bin")
    flags = "--gradient g.bin --descriptor d.json --layout NHWC"
    assert cli(f"run x.bin -o y.bin {flags} {QUICKLY}") == (0, "")
    result = np.fromfile("y.bin", np.float32).reshape(3, 4, 5, 6).transpose(0, 3, 1, 2)
    oracle.check(result, X, 3, g, **STRONG)
    np.save("flat.npy", np.fromfile("g.bin", np.float32))
    for gradient in ("g.bin", "flat.npy"):
        assert cli(f"compare x.bin y.bin {flags} --gradient {gradient}")[0] == 0


def test_a_layout_that_raw_bytes_cannot_have_is_refused(cli):
    describe(InputTensor=NHWC)
    X.transpose(0, 2, 3, 1).tofile("x.bin")
    for command in ("run x.bin -o y.bin", "compare x.bin x.bin", "identify x.bin x.bin"):
        assert "contradicts" in refusal(cli, f"{command} --descriptor d.json --layout NCHW")
    assert "has no H" in refusal(cli, "run x.bin -o y.bin --descriptor d.json --layout NCW")
    np.save("y.npy", oracle.lrn(X, 3, **STRONG))  # here the flag has another file to describe
    assert cli("compare x.bin y.npy --descriptor d.json --layout NCHW")[0] == 0


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--alpha 2 --beta 0.6 --bias 3", {"alpha": 2, "beta": 0.6, "bias": 3}),
        ("--alpha 2 --even-window behind --cross-channel", {"alpha": 2, "even_window": "BEHIND"}),
        ("--alpha 2 --cross-channel-region VOLUME", {"alpha": 2, "cross_channel_region": "VOLUME"}),
    ],
)
def test_each_parameter_flag(cli, flags, options):
    np.save("x.npy", 30 * X)
    assert cli(f"run x.npy -o y.npy --size 4 {flags} {QUICKLY}") == (0, "")
    oracle.check(np.load("y.npy"), 30 * X, 4, **options)


def test_presets(cli):
    np.save("x.npy", X)
    cli(f"run x.npy -o y.npy {QUICKLY} --preset tensorflow depth_radius=1")
    oracle.check(
        np.load("y.npy").transpose(0, 3, 1, 2), X.transpose(0, 3, 1, 2), 3, alpha=3, beta=0.5
    )
    cli(f"run x.npy -o y.npy --preset OpenVINO axes=2,3 alpha=3 beta=1 bias=2 size=3 {QUICKLY}")
    oracle.check(np.load("y.npy"), X, 3, alpha=1, beta=1, bias=2, cross_channel=False)


def test_a_preset_is_told_the_layout(cli):
    np.save("x.npy", np.full((1, 1, 1), 3, np.float32))
    preset = "onednn local_size=3 alpha=1 beta=1 k=1 algorithm=lrn_within_channel"
    assert cli(f"run x.npy -o y.npy --preset {preset} --layout NCW {QUICKLY}") == (0, "")
    assert np.load("y.npy").item() == pytest.approx(0.75)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("layout", "axes"), [("NCDHW", range(5)), ("NDHWC", (0, 2, 3, 4, 1))])
def test_a_layout_with_a_depth(cli, layout, axes, order):
    def arranged(array):
        return array.reshape(3, 6, 2, 2, 5).transpose(*axes)

    np.save("x.npy", arranged(X).copy(order))
    line = f"run x.npy -o y.npy {FLAGS} --layout {layout} {QUICKLY}"
    assert cli(line) == (0, "")
    oracle.assert_close(np.load("y.npy"), arranged(oracle.lrn(X, 3, **STRONG)))
    assert "across channels" in refusal(cli, f"{line} --no-cross-channel")


@pytest.mark.parametrize("name", ["x.npy", "k=1.npy", "k=1.npz:arr_0"])
def test_files_may_stand_anywhere_among_the_flags(cli, name):
    np.save("x.npy", X)
    np.save("k=1.npy", X)
    np.savez("k=1.npz", X)
    preset = "--preset pytorch size=3 alpha=2.5 k=1.5"
    assert cli(f"run {preset} {name} -o y.npy {QUICKLY}") == (0, "")
    oracle.check(np.load("y.npy"), X, 3, **STRONG)
    for line in (f"{preset} {name} y.npy", f"{name} {preset} y.npy", f"{name} {FLAGS} y.npy"):
        assert cli(f"compare {line}")[0] == 0


@pytest.mark.parametrize(
    "flags",
    ["--size 3 --alpha -1e-3 --beta -1e-1", "--preset=pytorch size=3 alpha=-1e-3 beta=-1e-1"],
)
@pytest.mark.parametrize("files", ["x.npy -o y.npy", "-o y.npy -- x.npy"])
def test_spellings_that_argparse_misreads(cli, flags, files):
    np.save("x.npy", X)
    assert cli(f"run {QUICKLY} {flags} {files}") == (0, "")
    oracle.check(np.load("y.npy"), X, 3, alpha=-1e-3, beta=-0.1)


@pytest.mark.parametrize("name", ["-x.npy", "--preset=x.npy"])
def test_a_file_whose_name_begins_with_a_dash(cli, name):
    np.save(name, X)
    assert cli(f"run -o y.npy {QUICKLY} --preset onnx size=3 -- {name}") == (0, "")


def test_threads_and_backend_reach_the_call(cli, monkeypatch):
    calls = []

    def record(x, backend, **_):
        calls.append((backend, threads.thread_count()))
        return x

    monkeypatch.setattr(kernels, "lrn", record)
    np.save("x.npy", X)
    cli(f"run x.npy -o y.npy {FLAGS} --threads 77 {QUICKLY}")
    cli(f"run x.npy -o y.npy {FLAGS} --backend numba")
    assert calls == [("numpy", 77), ("numba", threads.default_thread_count())]
    monkeypatch.setenv("LRN_THREADS", "many")
    threads.default_thread_count.cache_clear()
    code, printed = cli(f"run x.npy -o y.npy {FLAGS}")
    assert (code, "LRN_THREADS" in printed) == (2, True)


@pytest.mark.parametrize(
    ("dtype", "inputs", "megabytes", "expected"),
    [
        ("f4", 1, 400, "numpy"),
        ("f4", 1, 2000, "auto"),
        ("f2", 1, 400, "numpy"),
        ("f2", 1, 1000, "auto"),
        ("f4", 2, 400, "numpy"),
        ("f4", 2, 1000, "auto"),
    ],
)
def test_auto_loads_numba_only_for_work_that_repays_it(dtype, inputs, megabytes, expected):
    x = np.broadcast_to(np.ones(1, dtype), (megabytes, 1, 1000, 1000 // np.dtype(dtype).itemsize))
    work = workload.Workload(None, "NCHW", None, [], [x] * inputs, None)
    assert run.in_process(work, "auto").keywords == {"backend": expected}


def test_a_small_file_is_run_without_importing_numba(tmp_path):
    np.save(tmp_path / "x.npy", X)
    program = "import sys, service.cli as it; print(it.main(), 'numba' in sys.modules)"
    line = ["run", tmp_path / "x.npy", "-o", tmp_path / "y.npy", *FLAGS.split()]
    printed = subprocess.check_output([sys.executable, "-c", program, *line], cwd=ROOT, text=True)
    assert printed.split() == ["0", "False"]
    oracle.check(np.load(tmp_path / "y.npy"), X, 3, **STRONG)


@pytest.mark.parametrize("name", ["y.bin", "y.RAW", "y.f32", "y.npy.dat", "y.csv"])
def test_a_npy_result_is_not_given_a_name_that_hides_its_header(cli, name):
    np.save("x.npy", X)
    np.savez("x.npz", X)
    for source in ("x.npy", "x.npz"):
        assert "so name it .npy" in refusal(cli, f"run {source} -o {name} {FLAGS}")
    for allowed in ("y", "y.NPY"):
        assert cli(f"run x.npy -o {allowed} {FLAGS}") == (0, "")
        oracle.check(np.load(allowed), X, 3, **STRONG)


@pytest.mark.parametrize(
    "name",
    [
        "y.npz",
        "y.pt",
        "y.PTH",
        "y.safetensors",
        "y.pb",
        "y.onnx",
        "y.prototxt",
        "y.json",
        "y.caffemodel",
        "y.onnx.data",
    ],
)
def test_an_output_named_as_another_format_is_refused(cli, name):
    np.save("x.npy", X)
    assert f"do not name it {name}" in refusal(cli, f"run x.npy -o {name} {FLAGS}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"x.npy --gradient dump.npz:g -o dump.npz {FLAGS}", "do not name it"),
        (f"x.npy -o dump.npz:y {FLAGS}", "do not name it"),
        (f"x.npy -o model.ckpt {FLAGS}", "a checkpoint"),
        (f"x.npy -o old.ckpt {FLAGS}", "a checkpoint"),
        (f"x.npy -o model.h5 {FLAGS}", "a checkpoint"),
        ("x.npy -o descriptor --descriptor descriptor", "which this command reads"),
        ("x.bin -o y.npy --descriptor descriptor", "raw bytes like the input"),
        (f"wide.npy -o wide.npy {FLAGS}", "would replace the float64 input"),
        (f"x.npy --gradient wide.npy -o ./wide.npy {FLAGS}", "would replace the float64 input"),
        (f"x.npy -o - {FLAGS}", "not a stream"),
        (f"x.npy -o new/ {FLAGS}", "not a folder"),
        (f"x.npy -o . {FLAGS}", "not a folder"),
        (f"x.npy -o {os.devnull} {FLAGS}", "a device"),
        (f"x.npy -o nowhere/y.npy {FLAGS}", "nowhere/y.npy: No such file"),
    ],
)
def test_no_other_file_is_lost(cli, line, words):
    np.save("x.npy", X)
    X.tofile("x.bin")
    np.save("wide.npy", X.astype(float))
    np.savez("dump.npz", g=X)
    with zipfile.ZipFile("model.ckpt", "w") as archive:
        archive.writestr("model/data.pkl", "weights")
    Path("old.ckpt").write_bytes(b"\x80\x02\x8a\x0a")
    Path("model.h5").write_bytes(b"\x89HDF\r\n")
    Path("descriptor").write_text(json.dumps(requests.descriptor(X)))
    assert words in refusal(cli, f"run {line}")


def test_a_models_weights_are_not_replaced(cli):
    import onnx
    from onnx import helper

    weights = onnx.numpy_helper.from_array(X, "x")
    node = helper.make_node("LRN", ["x"], ["y"], size=3)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, X.shape)
    model = helper.make_model(helper.make_graph([node], "g", [], [y], [weights]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights.bin")
    np.save("x.npy", X)
    line = "run x.npy -o weights.bin --descriptor m.onnx"
    assert "which this command reads" in refusal(cli, line)


@posix
def test_a_link_does_not_hide_what_the_output_is(cli):
    np.save("x.npy", X)
    Path("model.onnx").write_text("precious")
    Path("y.npy").symlink_to("model.onnx")
    assert "model.onnx" in refusal(cli, f"run x.npy -o y.npy {FLAGS}")
    Path("x.safetensors").symlink_to("x.npy")
    assert "this command reads" in refusal(cli, f"run x.safetensors:a -o x.npy {FLAGS}")
    Path("loop").symlink_to("loop")
    assert "loop: Too many levels" in refusal(cli, f"run x.npy -o loop {FLAGS}")
    with Path("log").open("a") as log:  # as in `-o /dev/stdout >> log`
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        for name in ("stdout", f"/dev/fd/{log.fileno()}", "/dev/stdout"):
            assert "not a stream" in refusal(cli, f"run x.npy -o {name} {FLAGS}")


def test_a_write_protected_output_is_refused(cli, monkeypatch):
    if os.name == "posix" and os.geteuid() == 0:  # answer as for the file's owner, not for root
        monkeypatch.setattr(os, "access", lambda name, _: Path(name).stat().st_mode & 0o200)
    np.save("x.npy", X)
    Path("x.npy").chmod(0o444)
    assert "write-protected" in refusal(cli, f"run x.npy -o x.npy {FLAGS}")


def test_a_failure_part_way_keeps_the_old_output(cli, small_server):
    np.save("x.npy", tensor((1, 96, 55, 55)))
    Path("y.npy").write_text("precious")
    for output in ("y.npy", "x.npy"):
        refusal(cli, f"run x.npy -o {output} --size 3 --url {small_server.url}")


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be cut")
@pytest.mark.parametrize("block_bytes", [480, 1 << 20], ids=["first block", "last block"])
def test_an_input_that_is_cut_short_meanwhile(cli, monkeypatch, block_bytes):
    monkeypatch.setattr(run, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(kernels, "lrn", lambda x, **_: os.truncate("x.npy", 0) or x)
    np.save("x.npy", X)
    assert cli(f"run x.npy -o y.npy {FLAGS}") == (
        1,
        "lrn: error: x.npy: the file changed while it was being read\n",
    )
    assert list(contents()) == [Path("x.npy")]


@pytest.mark.parametrize(
    "flags", ["--bias 0 --beta 0.5", "--bias 1e-30", "--beta=-1", "--alpha=-1"]
)
def test_float64_that_float32_would_spoil_is_refused(cli, flags):
    np.save("tiny.npy", X.astype(float) * 1e-59)
    np.save("x.npy", X)
    for files in ("tiny.npy", "x.npy --gradient tiny.npy"):
        printed = refusal(cli, f"run {files} -o y.npy --size 3 {flags}")
        assert "tiny.npy: a float64 value is too small" in printed


def test_tiny_float64_values_are_fine_where_they_change_nothing(capsys, tmp_path):
    x = X.astype(float)
    x[0, 0], x[1, 2] = 1e-59, 1e-40
    np.save(tmp_path / "x.npy", x)
    files = [str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npy")]
    assert main(["run", *files, *f"{FLAGS} {QUICKLY}".split()]) == 0
    expected = oracle.lrn(x, 3, **STRONG)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, rtol=2e-5, atol=1.2e-38)


def test_an_input_must_suit_its_descriptor(cli):
    describe()
    np.save("x.npy", X.astype(np.float16))
    assert "float32 like the descriptor" in refusal(cli, "run x.npy -o y.npy --descriptor d.json")
    tensors = dict.fromkeys(["InputTensor", "InputGradientTensor"], NHWC)
    Path("d.json").write_text(json.dumps(tensors | {"LocalSize": 3}))
    assert "--gradient is needed" in refusal(cli, "run x.npy -o y.npy --descriptor d.json")


def test_a_layer_is_chosen_by_name(cli):
    layer = 'layer { name: "n#" type: "LRN" lrn_param { local_size: # alpha: 2 } }'
    Path("m.prototxt").write_text(layer.replace("#", "3") + layer.replace("#", "5"))
    np.save("x.npy", X)
    assert cli(f"run x.npy -o y.npy --descriptor m.prototxt --layer n5 {QUICKLY}") == (0, "")
    oracle.check(np.load("y.npy"), X, 5, alpha=2)


@pytest.mark.parametrize(("order", "largest"), [("C", 960), ("F", 2880)])
def test_blocks_are_larger_only_between_two_axis_orders(cli, monkeypatch, order, largest):
    sizes = []
    monkeypatch.setattr(run, "_BLOCK_BYTES", 960)
    monkeypatch.setattr(kernels, "lrn", lambda x, **_: sizes.append(x.nbytes) or x)
    np.save("x.npy", tensor((40, 6, 4, 5)).copy(order))
    assert cli(f"run x.npy -o y.npy {FLAGS}") == (0, "")
    assert largest / 2 < max(sizes) <= largest


def test_a_dump_with_the_channels_last_is_recognised(cli):
    describe()
    np.save("x.npy", X.transpose(0, 2, 3, 1))
    Path("m.prototxt").write_text(
        'input: "x" input_dim: [0, 6, 9, 9] layer { name: "n" type: "LRN" bottom: "x" top: "y" }'
    )
    for name in ("d.json", "m.prototxt"):
        line = f"run x.npy -o y.npy --descriptor {name} {QUICKLY}"
        assert "give --layout NHWC" in refusal(cli, line)
        assert cli(f"{line} --layout NHWC") == (0, "")


@pytest.mark.slow
def test_the_key_comes_from_the_environment(cli, monkeypatch):
    np.save("x.npy", X)
    monkeypatch.delenv("LRN_API_KEY", raising=False)
    with running_server(backend="numpy", api_key="open-sesame") as server:
        line = f"run x.npy -o y.npy {FLAGS} --url {server.url}"
        assert "needs a key; set LRN_API_KEY" in refusal(cli, line)
        for key, words in (("wrong", "refused the key in LRN_API_KEY"), ("é", "LRN_API_KEY: ")):
            monkeypatch.setenv("LRN_API_KEY", key)
            assert words in refusal(cli, line)
        monkeypatch.setenv("LRN_API_KEY", "open-sesame")
        assert cli(line) == (0, "")


@pytest.mark.parametrize(
    ("name", "value"), [("NO_PROXY", "127.0.0.1,fd00::/8"), ("ALL_PROXY", "socks5://127.0.0.1:1")]
)
def test_proxy_variables_do_not_touch_a_local_server(cli, monkeypatch, small_server, name, value):
    monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv(name, value)
    np.save("x.npy", X)
    assert cli(f"run x.npy -o y.npy {FLAGS} --url {small_server.url}") == (0, "")


def test_a_bad_proxy_variable_is_named(cli, monkeypatch):
    monkeypatch.delenv("all_proxy", raising=False)
    monkeypatch.setenv("ALL_PROXY", "gopher://127.0.0.1:1")
    monkeypatch.setattr(socket, "create_connection", None)  # nothing may be sent anywhere
    np.save("x.npy", X)
    assert (
        "ALL_PROXY" in refusal(cli, f"run x.npy -o y.npy {FLAGS} --url http://lrn.invalid").upper()
    )

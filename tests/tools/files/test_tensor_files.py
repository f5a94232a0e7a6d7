import errno
import json
import pickle
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

from service.cli import main
from service.tools.files import tensors
from tests import oracle, requests
from tests.samples import STRONG, tensor

X = tensor((2, 6, 4, 5))
FLAGS = "--size 3 --alpha 2.5 --bias 1.5"


def save_npz(path, x):
    np.savez_compressed(path, **{"other": np.zeros(3), "conv1/out:0": x})


def save_safetensors(path, x):
    from safetensors.numpy import save_file

    save_file({"other": np.zeros(3), "conv1/out:0": x}, path)


def save_pb(path, x):
    import onnx

    onnx.save_tensor(onnx.numpy_helper.from_array(x, "conv1/out:0"), path)


def save_pt(path, x):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(x.astype(float)).to(getattr(torch, x.dtype.name))
    x = x.to(memory_format=torch.channels_last).requires_grad_()
    torch.save({"epoch": 3, "other": [torch.zeros(3)], "conv1/out:0": x}, path)


SAVERS = {"npz": save_npz, "safetensors": save_safetensors, "pb": save_pb, "pt": save_pt}


def saved(suffix, x):
    """The argument that names x in a new file."""
    SAVERS.get(suffix, np.save)(f"x.{suffix}", x)
    return f"x.{suffix}" + ":conv1/out:0" * (suffix in SAVERS)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("suffix", ["npy", *SAVERS])
def test_every_format_and_type(cli, capsys, suffix, dtype):
    x = X.astype(dtype)
    name, converted = saved(suffix, x), dtype not in (np.float32, np.float16)
    assert main(f"run {name} -o y.npy {FLAGS} --backend numpy".split()) == 0
    note = f"lrn: {x.dtype.name} was computed and saved in float32\n"
    assert capsys.readouterr() == ("", note * converted)
    oracle.check(np.load("y.npy"), x.astype(np.float32) if converted else x, 3, **STRONG)
    assert cli(f"compare {name} y.npy {FLAGS}")[0] == 0


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_wrong_name_lists_the_right_ones(cli, suffix):
    saved(suffix, X)
    code, printed = cli(f"identify x.{suffix}:conv2 y.npy")
    assert (code, "'conv1/out:0'" in printed, "'conv2' is not one" in printed) == (1, True, True)
    if suffix != "pb":
        assert f"choose one as x.{suffix}:NAME" in cli(f"identify x.{suffix} y.npy")[1]


def test_a_file_with_one_tensor_needs_no_name(cli):
    torch = pytest.importorskip("torch")
    np.savez("x.npz", X)
    save_pb("x.pb", X)
    torch.save(torch.from_numpy(X), "X.PTH", _use_new_zipfile_serialization=False)
    torch.save({"a": [1, {"b": torch.from_numpy(X)}]}, "x.pt")
    for name in ("x.npz", "x.pb", "X.PTH", "x.pt", "x.pt:a.1.b"):
        np.testing.assert_array_equal(tensors.read_tensor(name).array, X)


@pytest.mark.parametrize("suffix", ["npy", *SAVERS])
def test_a_damaged_file_gets_one_line(cli, suffix):
    name, path = saved(suffix, X), Path(f"x.{suffix}")
    data, noise = path.read_bytes(), np.random.default_rng(0).bytes(300)
    cut_short = (data[:length] for length in (0, 1, 9, 40, len(data) // 2, len(data) - 1))
    pointer = b"version 1\noid sha256:0\n"
    for number, damaged in enumerate((*cut_short, noise, data[:12] + noise, pointer)):
        Path(f"{number}{path}").write_bytes(damaged)
        code, printed = cli(f"compare {number}{name} {number}{name} {FLAGS}")
        assert (code, f"x.{suffix}" in printed) == (1, True), printed


@pytest.mark.parametrize("suffix", ["npz", "pb", "pt"])
def test_an_oversized_file_is_refused(cli, monkeypatch, suffix):
    name = saved(suffix, X)
    monkeypatch.setattr(tensors, "_MAX_UNPACKED_BYTES", X.nbytes - 1)
    code, printed = cli(f"run {name} -o y.npy {FLAGS}")
    assert (code, "at most 959 bytes" in printed) == (1, True), printed


def test_the_wrong_contents_are_named(cli):
    saved("safetensors", X.astype(ml_dtypes.float8_e4m3fn))
    assert "found 'F8_E4M3'; convert it" in cli(f"run x.safetensors:conv1/out:0 -o y {FLAGS}")[1]
    np.savez("x.npz", X)
    Path("x.npz").rename("x.npy")
    assert "found a zip archive" in cli(f"run x.npy -o y.npy {FLAGS}")[1]


def test_a_small_pytorch_file_with_a_huge_view_is_refused(cli):
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(1).expand(2**10, 2**10, 2**10, 2**10), "x.pt")
    assert f"at most {2 << 30} bytes" in cli(f"run x.pt -o y.npy {FLAGS}")[1]


def test_namesakes_are_all_listed_and_none_is_guessed(cli):
    torch = pytest.importorskip("torch")
    first, second, third = (torch.from_numpy(X * n) for n in (1, 2, 3))
    torch.save({"a.b": first, "a": {"b": second, "b#1": third}}, "x.pt")
    with zipfile.ZipFile("x.npz", "w") as archive:
        for name, each in {"a.b": first, "a.b.npy": second, "a.b#1.npy": third}.items():
            archive.writestr(name, requests.npy(each.numpy()))
    for file in ("x.pt", "x.npz"):
        assert "are 'a.b#2', 'a.b#3' and 'a.b#1';" in cli(f"run {file}:a.b -o y.npy {FLAGS}")[1]
        for name, n in {"a.b#2": 1, "a.b#3": 2, "a.b#1": 3}.items():
            np.testing.assert_array_equal(tensors.read_tensor(f"{file}:{name}").array, X * n)


def test_a_long_list_of_names_begins_with_the_likely_ones(cli):
    np.savez("x.npz", **{f"layer{n}": np.zeros(1) for n in range(30)}, **{"norm1.out": X})
    printed = cli(f"run x.npz:norm1 -o y.npy {FLAGS}")[1]
    assert ("are 'norm1.out', 'layer0'" in printed, "and 11 more" in printed) == (True, True)


def test_containers_that_repeat_without_end_are_refused(cli):
    torch = pytest.importorskip("torch")
    x, history = torch.from_numpy(X), [0] * 20_000
    doubled, cycle = x, [x]
    for _ in range(40):
        doubled = [doubled, doubled]
    cycle.append(cycle)
    for document in (doubled, cycle):
        torch.save(document, "x.pt")
        assert "exceed 20000000 characters" in cli(f"run x.pt -o y.npy {FLAGS}")[1]
    shared = {("key", 1): x}
    torch.save({"a": shared, "b": shared, "log": [history] * 20_000}, "x.pt")
    np.testing.assert_array_equal(tensors.read_tensor("x.pt:b.('key', 1)").array, X)


linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")


@pytest.mark.parametrize(
    "opcodes",
    [
        pytest.param(b"})" + b"q\0h\0\x86" * 60 + b"Ns", id="a key that doubles 60 times"),
        pytest.param(b"})" + b"\x85" * 400_000 + b"Ns", id="a key nested too deep for the stack"),
        pytest.param(b"cbuiltins\nbytearray\n\x8a\5\0\0\0\0\2\x85R", id="8 GiB", marks=linux),
        pytest.param(b"]" * 30_000_000, id="a compressed flood of lists"),
    ],
)
def test_a_small_pickle_cannot_take_time_or_memory_without_bound(cli, monkeypatch, opcodes):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("service.tools.files.pytorch._BASE_SECONDS", 1)
    torch.save({}, "empty.pt")
    with (
        zipfile.ZipFile("empty.pt") as empty,
        zipfile.ZipFile("x.pt", "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in empty.namelist():
            pickled = name.endswith("data.pkl")
            archive.writestr(name, b"\x80\x02" + opcodes + b"." if pickled else empty.read(name))
    assert "x.pt: it cannot be loaded within 1 s and" in cli(f"run x.pt -o y.npy {FLAGS}")[1]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_protocol_that_pytorch_refuses_is_named(cli, protocol, zipped):
    torch = pytest.importorskip("torch")
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(torch.from_numpy(X), "x.pt", **options)
    assert f"pickle protocol {protocol}" in cli(f"run x.pt -o y.npy {FLAGS}")[1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_things_named_pt_are_told_apart(cli):
    torch = pytest.importorskip("torch")
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "program.pt")
    torch.save(X, "array.pt")
    torch.save({"epoch": 3}, "none.pt")
    torch.save(torch.eye(2).to_sparse(), "sparse.pt")
    Path("text.pt").write_text("version https://git-lfs.github.com/spec/v1")
    for name, words in {
        "program": "TorchScript",
        "array": "NumPy array",
        "none": "holds no tensor",
        "sparse": "expected a dense array",
        "text": "not what torch.save writes",
    }.items():
        assert words in cli(f"run {name}.pt -o y.npy {FLAGS}")[1]


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "pb"])
def test_a_quantized_dump_is_not_told_to_just_convert(cli, suffix):
    name = saved(suffix, X.astype(np.int8))
    assert "scale * (value - zero_point)" in cli(f"run {name} -o y.npy {FLAGS}")[1]


def test_raw_bytes_of_another_type_are_named(cli):
    np.save("x.npy", X)
    X.astype(np.int8).tofile("int8.bin")
    X.astype(np.float16).tofile("half.bin")
    Path("d.json").write_text(json.dumps(requests.descriptor(X)))
    printed = cli("run int8.bin -o y.bin --descriptor d.json")[1]
    assert (
        "expected 960 bytes for FLOAT32 [2, 6, 4, 5], found 240, which would suit int8" in printed
    )
    assert "would suit float16" in cli(f"compare x.npy half.bin {FLAGS}")[1]


def test_a_full_temporary_folder_is_not_blamed_on_the_archive(cli, monkeypatch):
    np.savez("x.npz", X)
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(tensors.shutil, "copyfileobj", Mock(side_effect=full))
    assert "No space left on device; set TMPDIR" in cli(f"run x.npz -o y.npy {FLAGS}")[1]


def test_an_archive_that_unpacks_with_no_bound_on_memory_is_refused(cli):
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", requests.npy(X))
    assert "another method than deflate" in cli(f"run x.npz -o y.npy {FLAGS}")[1]


class MakesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pt", "plain.pt"])
def test_no_file_runs_code(cli, name):
    objects = np.array([MakesAFile()], object)
    np.save("x.npy", objects)
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.npy")
    if name.endswith(".pt"):
        pytest.importorskip("torch").save({"x": MakesAFile()}, "x.pt")
        Path("plain.pt").write_bytes(pickle.dumps(MakesAFile()))
    code, printed = cli(f"run {name} -o y.npy {FLAGS}")
    assert (code, Path("ran").exists()) == (1, False)
    assert "never loaded" in printed or "running its code" in printed


def test_a_pytorch_whose_loader_is_unsafe_is_not_used(cli, monkeypatch):
    name, torch = saved("pt", X), pytest.importorskip("torch")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    monkeypatch.delattr(torch, "load")
    assert "before PyTorch 2.10" in cli(f"run {name} -o y.npy {FLAGS}")[1]


def test_an_onnx_tensor_opens_no_other_file(cli):
    import onnx

    X.tofile("values")
    proto = onnx.numpy_helper.from_array(X)
    onnx.external_data_helper.set_external_data(proto, "values")
    proto.ClearField("raw_data")
    onnx.save_tensor(proto, "x.pb")
    assert "in another file" in cli(f"run x.pb -o y.npy {FLAGS}")[1]


@pytest.mark.parametrize("layout", ["NHWC", "HWCN", "CHW", "HWC", "NCW", "C"])
def test_any_axis_order(cli, layout):
    def arranged(array):
        kept = "".join(axis for axis in "NCHW" if axis in layout)
        picked = array[tuple(slice(None) if axis in layout else 0 for axis in "NCHW")]
        return picked.transpose([kept.index(axis) for axis in layout])

    np.save("x.npy", arranged(X))
    assert cli(f"run x.npy -o y.npy {FLAGS} --layout {layout} --backend numpy") == (0, "")
    oracle.assert_close(np.load("y.npy"), arranged(oracle.lrn(X, 3, **STRONG)))
    assert cli(f"compare x.npy y.npy {FLAGS} --layout {layout}")[0] == 0


def test_compare_takes_raw_bytes(cli):
    y = oracle.lrn(X, 3, **STRONG).astype(np.float32)
    np.save("x.npy", X)
    X.tofile("x.bin")
    y.tofile("y.bin")
    y.transpose(0, 2, 3, 1).tofile("nhwc.bin")
    tensors = {"InputTensor": {"Sizes": X.shape}, "OutputTensor": {"Strides": [120, 1, 30, 6]}}
    Path("d.json").write_text(json.dumps(tensors | {"LocalSize": 3, "Alpha": 2.5, "Bias": 1.5}))
    assert cli(f"compare x.npy y.bin {FLAGS}")[0] == 0
    assert cli("compare x.bin nhwc.bin --descriptor d.json")[0] == 0
    assert cli("compare x.npy nhwc.bin --descriptor d.json")[0] == 0
    assert cli("compare x.bin y.bin --descriptor d.json --json")[0] == 3
    assert "raw bytes with a --descriptor" in cli(f"compare x.bin y.bin {FLAGS}")[1]


@pytest.mark.parametrize("shape", [(2, 6, 4, 5), (1, 6, 6, 6)], ids=["unequal", "equal"])
@pytest.mark.parametrize("name", ["y.bin", "y.npy"])
def test_an_output_without_a_shape_takes_the_output_layout(cli, shape, name):
    x = tensor(shape)
    y = oracle.lrn(x, 3, **STRONG).astype(np.float32).transpose(0, 2, 3, 1).ravel()
    np.save("x.npy", x)
    np.save("y.npy", y)
    y.tofile("y.bin")
    fields = {"InputTensor": {"Sizes": shape}, "LocalSize": 3, "Alpha": 2.5, "Bias": 1.5}
    Path("d.json").write_text(json.dumps(fields))
    assert cli(f"compare x.npy {name} {FLAGS} --json")[0] == 3
    for command in ("compare", "identify"):
        for flags in (FLAGS, "--descriptor d.json" + " --size 3" * (command == "identify")):
            code, printed = cli(f"{command} x.npy {name} {flags} --output-layout NHWC")
            assert code == 0, printed

"""`lrn vectors`: right implementations pass its suite, and its files agree with each other."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from service.cli import main
from service.spec.descriptor import parse_either
from tests import oracle


def written(folder, *flags):
    assert main(["vectors", str(folder), *flags]) == 0
    return folder


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return written(tmp_path_factory.mktemp("vectors"))


def cases(folder, prefix=""):
    """Each case's folder, inputs and parameters."""
    for path in sorted(folder.glob(f"{prefix}*/descriptor.json")):
        parameters = parse_either(json.loads(path.read_text())).parameters
        inputs = [np.load(each) for each in sorted(path.parent.glob("input*.npy"))]
        yield path.parent, inputs, parameters


def plain(inputs, parameters, bug=None):
    """An implementation as someone might write it, with one of the usual bugs."""
    size, alpha, beta, bias, across = parameters[:5]
    x, *gradient = (each.astype(float) for each in inputs)
    axes = [1] if across else [2, 3]
    behind, ahead = (size - 1) // 2, size // 2
    behind, ahead = {
        "even window behind": (ahead, behind),
        "even window one longer": (ahead, ahead),
    }.get(bug, (behind, ahead))

    def sums(values, behind, ahead):
        for axis in axes:
            lines = np.moveaxis(values, axis, -1)
            at, length = np.arange(lines.shape[-1]), lines.shape[-1]
            if bug == "running sum":
                padded = np.pad(lines, [(0, 0)] * 3 + [(behind + ahead + 1,) * 2])
                entering = padded[..., behind + ahead + 1 :].astype(np.float32)
                steps = entering - padded[..., : entering.shape[-1]].astype(np.float32)
                total = steps.cumsum(-1)[..., ahead : ahead + length]
            else:
                total = 0
                for source in (at + offset for offset in range(-behind, ahead + 1)):
                    inside = (source >= 0) & (source < length)
                    inside = {
                        "edges wrap": True,
                        "last element left out": inside & (source < length - 1),
                        "tiles without a halo": inside & (source // 64 == at // 64),
                    }.get(bug, inside)
                    total = total + np.where(inside, lines[..., source % length], 0)
            values = np.moveaxis(total, -1, axis)
        return values

    squares = x * x
    if bug == "divisor counts the elements":
        size = sums(np.ones_like(x), behind, ahead)
    scale = alpha / {"no divisor": 1, "divisor is the area": size ** len(axes)}.get(bug, size)
    beta = 0.75 if bug == "beta is always 0.75" else beta
    d = bias + scale * sums(squares, behind, ahead)
    result = (gradient or [x])[0] / d**beta
    if gradient:
        reach = (behind, ahead) if bug == "window not mirrored" else (ahead, behind)
        factor = 1 if bug == "factor of 2 left out" else 2
        result = result - factor * scale * beta * x * sums(result * x / d, *reach)
    return result


@pytest.mark.slow
def test_every_back_end_passes(cli, suite, backend):
    shutil.copytree(suite, "v")
    for case in Path("v").glob("*/"):
        gradient = f"--gradient {case}/input_gradient.bin" * case.name.startswith("gradient")
        files = f"{case}/input.bin {gradient} -o {case}/output.bin"
        assert cli(f"run {files} --descriptor {case}/descriptor.json --backend {backend}")[0] == 0
    assert cli("compare v") == (0, "316 passed, 0 failed, 0 missing\n")


def test_the_expected_files_hold_the_oracles_results(suite):
    for path, (x, *gradient), parameters in cases(suite):
        expected = np.load(path / "expected.npy")
        oracle.check(expected, x, g=next(iter(gradient), None), **parameters._asdict())
        assert np.isfinite(expected).all() != path.name.endswith("-nan")


def test_the_raw_files_hold_the_same_tensors_in_the_descriptors_order(suite):
    strides = set()
    for path in suite.glob("*/descriptor.json"):
        *inputs, output = (
            each for each in json.loads(path.read_text()).values() if type(each) is dict
        )
        stems = [*["input", "input_gradient"][: len(inputs)], "expected"]
        for stem, tensor in zip(stems, [*inputs, output], strict=True):
            packed = np.load(path.with_name(f"{stem}.npy"))
            raw = np.fromfile(path.with_name(f"{stem}.bin"), packed.dtype)
            assert packed.flags.c_contiguous
            assert (
                raw.nbytes == tensor.get("TotalTensorSizeInBytes", packed.nbytes) >= packed.nbytes
            )
            steps = tensor.get("Strides", np.array(packed.strides) // packed.itemsize)
            places = np.tensordot(steps, np.indices(packed.shape), 1)
            np.testing.assert_array_equal(raw[places], packed)
            assert np.isnan(np.delete(raw, places.ravel())).all()
            strides.add(tuple(tensor.get("Strides", ())))
    assert len(strides) > 5


def test_the_list_gives_each_descriptor(suite):
    header, *lines = (line.split("\t") for line in (suite / "cases.tsv").read_text().splitlines())
    assert sorted(line[0] for line in lines) == sorted(path.name for path in suite.glob("*/"))
    [line] = (line for line in lines if line[0] == "gradient-float16-strided-padded")
    strides = "320 44 8 1 290 1 56 9 500 70 13 2"
    length = (suite / line[0] / "expected.bin").stat().st_size
    assert " ".join(line[1:]) == f"gradient FLOAT16 2 7 5 6 {strides} 1 5 2.5 0.75 1.5 {length}"
    assert len(header) == len(line)


def contents(folder):
    return {each.relative_to(folder): each.read_bytes() for each in folder.glob("*/*")}


def test_a_seed_gives_the_same_small_cases_and_overwrites_no_other(cli, suite):
    assert cli("vectors v --only size4 --seed 0")[0] == cli("vectors v --only size4")[0] == 0
    code, printed = cli("vectors v --only size4 --seed 1")
    assert (code, "choose another folder" in printed) == (1, True)
    whole = contents(suite)
    assert contents(Path("v")) == {path: whole[path] for path in whole if "size4" in str(path)}
    assert sum(each.stat().st_size for each in suite.rglob("*")) < 50e6


@pytest.mark.parametrize(
    ("patterns", "count"),
    [
        (["forward-float32"], 79),
        (["forward-*-strided-nhwc*"], 6),
        (["size1"], 8),  # and not size15
        (["size1", "forward-float16-channels-size1?"], 11),
    ],
)
def test_only_picks_the_cases_to_write(cli, patterns, count):
    code, printed = cli(f"vectors v --only {' --only '.join(patterns)}")
    assert (code, printed.split()[1]) == (0, str(count))
    model = json.loads(Path("v/dxdispatch.json").read_text())
    assert sorted(model["dispatchables"]) == [path.name for path, *_ in cases(Path("v"))]
    assert len(model["dispatchables"]) == count


@pytest.mark.parametrize(
    "flags", ["--only nan --only nothing", "--only=", "--skip nothing", "--skip *", "--seed -1"]
)
def test_a_flag_that_cannot_take_effect_is_refused(cli, flags):
    assert (cli(f"vectors v {flags}")[0], list(Path().iterdir())) == (2, [])


@pytest.mark.parametrize("mishap", ["Ctrl-C", "full disk"])
def test_an_interruption_never_leaves_half_a_suite(cli, monkeypatch, mishap):
    write, calls = Path.write_bytes, []

    def interrupted(path, data):
        calls.append(path)
        if len(calls) == 9:
            if mishap == "full disk":
                raise OSError(28, "No space left on device")
            signal.raise_signal(signal.SIGINT)
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    code, _ = cli("vectors v --only nan")
    assert (code, list(Path().iterdir())) == (130 if mishap == "Ctrl-C" else 1, [])


@pytest.mark.slow
def test_the_dxdispatch_model_writes_every_output(cli, suite):
    """Follows the model's commands as DxDispatch's guide describes them."""
    shutil.copytree(suite, "v")
    model, buffers = json.loads(Path("v/dxdispatch.json").read_text()), {}
    for name, resource in model["resources"].items():
        values = resource["initialValues"]
        dtype = resource["initialValuesDataType"].lower()
        if "sourcePath" not in values:
            buffers[name] = np.full(values["valueCount"], values["value"], dtype)
        elif (path := Path("v", values["sourcePath"])).suffix == ".npy":
            buffers[name] = np.load(path).ravel()
        else:
            buffers[name] = np.fromfile(path, dtype)
        assert buffers[name].nbytes % 4 == 0  # or padding would be written too
    for command in model["commands"]:
        if command["type"] == "dispatch":
            descriptor = parse_either(model["dispatchables"][command["dispatchable"]])
            *inputs, output = (
                tensor.view(buffers[command["bindings"][name]])
                for name, tensor in zip(descriptor.tensor_names, descriptor.tensors, strict=True)
            )
            output[...] = plain(inputs, descriptor.parameters)
        elif (path := Path("v", command["targetPath"])).suffix == ".npy":
            np.save(path, buffers[command["resource"]].reshape(command["dimensions"]))
        else:
            buffers[command["resource"]].tofile(path)
    assert cli("compare v") == (0, "316 passed, 0 failed, 0 missing\n")
    assert cli("check v/dxdispatch.json --directml")[0] == 0

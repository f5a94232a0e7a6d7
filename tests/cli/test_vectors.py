"""`lrn vectors`: right implementations pass its suite, and wrong ones do not."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from service.analysis.comparison import Case, Tolerance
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


def failures(folder, implementation, prefix=""):
    """The names of the cases that it gets wrong, one by one."""
    for path, inputs, parameters in cases(folder, prefix):
        with np.errstate(all="ignore"):
            output = implementation(inputs, parameters).astype(inputs[0].dtype)
        case = Case(inputs, output, parameters, Tolerance.of(inputs))
        if case.compare().mismatches:
            yield path.name


def plain(inputs, parameters, bug=None):
    """An implementation as someone might write it, with one of the usual bugs."""
    size, alpha, beta, bias, across = parameters[:5]
    narrow = np.finfo(inputs[0].dtype)
    x, *gradient = (each.astype(float) for each in inputs)
    channel_axes = [3] if bug == "last axis" else [1]
    spatial_axes = [2] if bug == "rows only" else [2, 3]
    axes = channel_axes if across else spatial_axes
    behind, ahead = (size - 1) // 2, size // 2
    behind, ahead = {
        "even window behind": (ahead, behind),
        "even window one longer": (ahead, ahead),
        "size as a radius": (size, size),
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
    if bug == "squares overflow":
        squares[squares > narrow.max] = np.inf
    if bug == "squares underflow":
        squares[squares < narrow.tiny] = 0
    if bug == "divisor counts the elements":
        size = sums(np.ones_like(x), behind, ahead)
    scale = alpha / {"no divisor": 1, "divisor is the area": size ** len(axes)}.get(bug, size)
    beta = 0.75 if bug == "beta is always 0.75" else beta
    d = (int(bias) if bug == "bias cut to a whole number" else bias) + scale * sums(
        squares, behind, ahead
    )
    result = (gradient or [x])[0] / d**beta
    if gradient:
        reach = (behind, ahead) if bug == "window not mirrored" else (ahead, behind)
        if bug == "divides by the input":
            result = result * x / x
        factor = 1 if bug == "factor of 2 left out" else 2
        result = result - factor * scale * beta * x * sums(result * x / d, *reach)
    if bug == "first image only":
        result[1:] = 0
    if bug == "tail unwritten":
        result.flat[result.size // 4 * 4 :] = 0
    return np.nan_to_num(result) if bug == "NaN becomes zero" else result


BUGS = [
    "even window behind",
    "even window one longer",
    "size as a radius",
    "edges wrap",
    "last element left out",
    "tiles without a halo",
    "no divisor",
    "divisor counts the elements",
    "divisor is the area",
    "last axis",
    "rows only",
    "squares overflow",
    "squares underflow",
    "running sum",
    "beta is always 0.75",
    "bias cut to a whole number",
    "first image only",
    "tail unwritten",
    "NaN becomes zero",
]
# These would also fail cases that were made for something else.
MEANT_FOR = {"running sum": "-channels-outliers", "squares overflow": "-channels-overflow"}
GRADIENT_BUGS = ["window not mirrored", "factor of 2 left out", "divides by the input"]


def test_the_implementation_passes_without_a_bug(suite):
    assert list(failures(suite, plain)) == []


@pytest.mark.parametrize("bug", BUGS + GRADIENT_BUGS)
def test_each_bug_shows_in_both_types_and_both_directions(suite, bug):
    for direction in ["gradient"] + ["forward"] * (bug in BUGS):
        for data_type in ("float32", "float16"):
            prefix = f"{direction}-{data_type}{MEANT_FOR.get(bug, '')}"
            assert any(failures(suite, lambda *each: plain(*each, bug), prefix)), prefix


@pytest.mark.slow
def test_every_back_end_passes(cli, suite, backend):
    shutil.copytree(suite, "v")
    for case in Path("v").glob("*/"):
        gradient = f"--gradient {case}/input_gradient.bin" * case.name.startswith("gradient")
        files = f"{case}/input.bin {gradient} -o {case}/output.bin"
        assert cli(f"run {files} --descriptor {case}/descriptor.json --backend {backend}")[0] == 0
    assert cli("compare v") == (0, "136 passed, 0 failed, 0 missing\n")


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


def contents(folder):
    return {each.relative_to(folder): each.read_bytes() for each in folder.glob("*/*")}


def test_a_seed_gives_the_same_small_cases_and_overwrites_no_other(cli, suite):
    assert cli("vectors v --only size4 --seed 0")[0] == cli("vectors v --only size4")[0] == 0
    code, printed = cli("vectors v --only size4 --seed 1")
    assert (code, "choose another folder" in printed) == (1, True)
    whole = contents(suite)
    assert contents(Path("v")) == {path: whole[path] for path in whole if "size4" in str(path)}
    assert 1e6 < sum(map(len, whole.values())) < 5e6


@pytest.mark.parametrize(
    ("patterns", "count"),
    [
        (["forward-float32"], 34),
        (["forward-*-strided-nhwc*"], 4),
        (["size1"], 4),  # and not size15
        (["size1", "forward-float16-channels-size1?"], 5),
    ],
)
def test_only_picks_the_cases_to_write(cli, patterns, count):
    code, printed = cli(f"vectors v --only {' --only '.join(patterns)}")
    assert (code, printed.split()[1]) == (0, str(count))
    model = json.loads(Path("v/dxdispatch.json").read_text())
    assert sorted(model["dispatchables"]) == [path.name for path, *_ in cases(Path("v"))]
    assert len(model["dispatchables"]) == count


@pytest.mark.parametrize("flags", ["--only nan --only nothing", "--only=", "--seed -1"])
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
    left = [each.name for each in Path().iterdir()], len(contents(Path("v")))
    assert (code, left) == ((130, (["v"], 24)) if mishap == "Ctrl-C" else (1, ([], 0)))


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
    assert cli("compare v") == (0, "136 passed, 0 failed, 0 missing\n")
    assert cli("check v/dxdispatch.json --directml")[0] == 0

"""`lrn compare` on a conformance suite: its verdicts, its diagnosis, and what it reads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from service.cli import main
from tests.tools.conformance.test_vectors import cases, plain, written

DATA = Path(__file__).parents[2] / "data"
CASE = "forward-float32-channels-size3"

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX file names, links or limits")


def answered(*patterns, suffix="npy"):
    """Write a suite in `v`, with the expected results as its outputs."""
    written("v", *(f"--only={each}" for each in patterns))
    for path in Path("v").glob(f"*/expected.{suffix}"):
        shutil.copy(path, path.with_stem("output"))


def summary(cli, line="compare v"):
    """The exit code, and the lines from the counts on."""
    code, printed = cli(line)
    lines = printed.splitlines()
    return code, lines[next(at for at, each in enumerate(lines) if " passed, " in each) :]


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("divisor counts the elements", "All are explained by a divisor that shrinks"),
        ("even window one longer", "All are explained by an even window that is one longer."),
        ("beta is always 0.75", "The cases that have a Beta other than 0.75 fail, and no others."),
        ("running sum", "The cases that have huge, tiny or NaN inputs fail, and no others."),
    ],
)
def test_the_diagnosis_of_packed_outputs(cli, bug, words):
    only = [f"--only=gradient-float32-channels-{each}" for each in ("size4", "beta1", "nan")]
    for path, inputs, parameters in cases(written(Path("v"), *only)):
        np.save(path / "output.npy", plain(inputs, parameters, bug))
    assert words in summary(cli)[1][1]


def test_an_output_of_zeros_is_not_blamed_on_overflow(cli):
    for path, [x, _], _ in cases(written(Path("v"), "--only=gradient-float16-spatial")):
        np.save(path / "output.npy", np.zeros_like(x))
    assert summary(cli)[1][1:] == [
        "Diagnosis: No case passes. No known convention or fault explains most of them."
    ]


def test_raw_outputs_of_the_wrong_type_are_told_from_wrong_values(cli):
    for path in written(Path("v"), "--only=channels-size3").glob("*/expected.npy"):
        np.load(path).astype(np.float32).tofile(path.with_name("output.bin"))
    diagnosis = summary(cli)[1][1]
    assert "FLOAT16 fail, and no others. All are explained by a file that cannot be" in diagnosis


def test_a_suite_of_the_first_release_is_judged(cli):
    """Two cases as release 1.0.0 wrote them. Do not change these files."""
    shutil.copytree(DATA / "suite", "v")
    for bug, code, counts in ((None, 0, "2 passed, 0"), ("no divisor", 3, "0 passed, 2")):
        for path, inputs, parameters in cases(Path("v")):
            np.save(path / "output.npy", plain(inputs, parameters, bug))
        found, lines = summary(cli)
        assert (found, lines[0]) == (code, f"{counts} failed, 0 missing")
    assert lines[1].endswith("All are explained by Alpha left undivided.")


def test_a_suite_of_the_second_release_is_judged(cli):
    """Two cases with their raw files, as release 2.0.0 wrote them. Do not change these files."""
    shutil.copytree(DATA / "suite-2.0.0", "v")
    assert summary(cli) == (3, ["0 passed, 0 failed, 2 missing"])
    for source, code, counts in (("expected", 0, "2 passed, 0"), ("input", 3, "0 passed, 2")):
        for path in Path("v").glob(f"*/{source}.bin"):
            shutil.copy(path, path.with_stem("output"))
        found, lines = summary(cli)
        assert (found, lines[0]) == (code, f"{counts} failed, 0 missing")


def test_a_listed_case_that_has_gone_is_missing(cli):
    answered("float32-channels-size3", "forward-*-size1")
    for folder in Path("v").glob("*-size1"):
        shutil.rmtree(folder)
    Path("v/gradient-float32-channels-size3/descriptor.json").unlink()
    code, printed = cli("compare v")
    assert (code, printed.endswith(" and 2 more\n1 passed, 0 failed, 5 missing\n")) == (3, True)
    results = json.loads(cli("compare v --json")[1])["cases"]
    assert "has gone" in results["forward-float16-spatial-size1"]["error"]
    assert cli("compare v --skip size1 --skip gradient") == (0, "1 passed, 0 failed, 0 missing\n")
    shutil.rmtree(f"v/{CASE}")
    assert summary(cli) == (3, ["0 passed, 0 failed, 6 missing"])


def test_skip_takes_what_the_suite_was_written_without_but_no_typing_error(cli):
    answered(CASE)
    codes = [cli(f"compare v --skip {each}")[0] for each in ("gradient", "gradiant", "forward")]
    assert codes == [0, 2, 2]


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\t\t\r\n", 0, "1 passed"),
        (lambda data: data.replace(b"\t2.5", b"\t2.50E+00").rstrip(), 0, "1 passed"),
        (lambda data: b"", 1, "cases.tsv: the file is empty"),
        (lambda data: data.splitlines()[0], 1, "and then the cases"),
        (lambda data: data.splitlines()[1], 1, "expected the header"),
        (lambda data: data.replace(b"\t", b";"), 1, "with tabs"),
        (lambda data: data.decode().encode("utf-16"), 1, "cannot be read as UTF-8 text"),
        (lambda data: data[:-20], 1, "line 2: expected 25 fields"),
        (lambda data: data.replace(b"2.5", b"2,5"), 1, "line 2: expected a number"),
        (lambda data: data + data.splitlines()[1], 1, "line 3: it repeats"),
        (
            lambda data: data.replace(b"\nforward", b"\n../forward"),
            1,
            "line 2: expected a folder's",
        ),
        (lambda data: data * 4000, 1, "expected at most"),
        (lambda data: data.replace(b"2.5", b"2"), 3, "gives alpha as 2, but descriptor.json gives"),
    ],
)
def test_a_list_is_read_as_people_save_it_or_its_damage_is_named(cli, change, code, words):
    answered(CASE)
    path = Path("v/cases.tsv")
    path.write_bytes(change(path.read_bytes()))
    found, printed = cli("compare v")
    assert (found, words in printed) == (code, True), printed


def test_each_failure_is_described_and_counted(cli):
    answered("size3")
    Path("v/forward-float16-channels-size3/output.npy").unlink()
    Path("v/gradient-float16-channels-size3/output.npy").write_text("nothing")
    for path, inputs, parameters in cases(Path("v"), "*float32-spatial"):
        np.save(path / "output.npy", plain(inputs, parameters, "divisor is the area"))
    code, printed = cli("compare v")
    assert (code, "\n4 passed, 3 failed, 1 missing\nDiagnosis: " in printed) == (3, True)
    assert printed.count("explains it: NCHW, spatial, window 3, alpha / 9") == 2
    results = json.loads(cli("compare v --json")[1])["cases"]
    assert results["forward-float32-spatial-size3"]["mismatches"] > 500
    missing = {"error": "it has no output.npy or output.bin"}
    assert results["forward-float16-channels-size3"] == missing


def test_a_forward_only_port_passes_with_only(cli):
    answered("size3")
    for path in Path("v").glob("gradient*/output.npy"):
        path.unlink()
    code, lines = summary(cli)
    assert (code, lines[0]) == (3, "4 passed, 0 failed, 4 missing")
    assert "are gradients lack an output, and no others. --only" in lines[1]
    assert cli("compare v --only forward") == (0, "4 passed, 0 failed, 0 missing\n")
    assert cli("compare v --only forward --only backward")[0] == 2


@pytest.mark.parametrize(("suffix", "untested"), [("npy", True), ("bin", False)])
def test_a_packed_output_passes_a_strided_case_and_is_said_not_to_test_it(cli, suffix, untested):
    answered("strided-padded", suffix=suffix)
    code, printed = cli("compare v")
    assert (code, "Strides were not tested in 8 cases" in printed) == (0, untested)


@pytest.mark.parametrize("stale", ["npy", "bin"])
def test_of_two_outputs_both_must_match(cli, stale):
    answered(CASE)
    answered(CASE, suffix="bin")
    assert cli("compare v")[0] == 0
    shutil.copy(f"v/{CASE}/input.{stale}", f"v/{CASE}/output.{stale}")
    code, printed = cli("compare v --json")
    assert (code, json.loads(printed)["cases"][CASE]["output"]) == (3, f"output.{stale}")


def test_a_float32_case_does_not_pass_in_float16_without_a_tolerance(cli):
    answered(CASE)
    np.save(f"v/{CASE}/output.npy", np.load(f"v/{CASE}/expected.npy").astype(np.float16))
    code, printed = cli(f"compare v/{CASE}")
    assert (code, "looks rounded to float16" in printed) == (3, True), printed
    assert cli("compare v --rtol 5e-3")[0] == cli("compare v --atol 5e-3")[0] == 0


@pytest.mark.slow
def test_one_case_is_plotted(cli):
    answered("forward-float32-*-size3")
    assert cli("compare v --plot p.svg")[0] == 2
    assert cli(f"compare v/{CASE} --plot p.svg")[0] == 0
    assert "Match: all 910 elements" in Path("p.svg").read_text("utf-8")
    assert cli("compare v --only spatial --plot p.pdf")[0] == 0
    assert Path("p.pdf").read_bytes().startswith(b"%PDF")
    Path(f"v/{CASE}/output.npy").unlink()
    assert (cli(f"compare v/{CASE} --plot q.svg")[0], Path("q.svg").exists()) == (1, False)


@posix
def test_a_cases_name_cannot_move_the_cursor(capsys, tmp_path):
    folder = (written(tmp_path, f"--only={CASE}") / CASE).rename(tmp_path / "a\x1b[2K\rPASS\nb")
    for _ in ("missing", "unreadable"):
        assert main(["compare", str(tmp_path)]) == 3
        printed = capsys.readouterr().out
        assert r"a\x1b[2K\rPASS\nb" in printed
        assert all(line.isprintable() and line != "b" for line in printed.split("\n"))
        (folder / "output.npy").write_text("nothing")


@posix
def test_a_cases_name_cannot_lead_outside_the_suite(cli):
    answered(CASE)
    Path("w/out.npz:case").mkdir(parents=True)
    Path("w/link").symlink_to(f"../v/{CASE}")
    # As FILE:NAME, this case's missing input would be a tensor in the archive.
    np.savez("v/x.npz", **{"case/input.npy": np.load(f"v/{CASE}/input.npy")})
    Path("w/out.npz").symlink_to("../v/x.npz")
    for name in ("descriptor.json", "output.npy"):
        shutil.copy(f"v/{CASE}/{name}", "w/out.npz:case")
    printed = cli("compare w --json")[1]
    results = json.loads(printed[printed.index("{") :])["cases"]
    assert "outside the suite" in results["link"]["error"]
    assert "No such file" in results["out.npz:case"]["error"]


@pytest.mark.parametrize(
    "fields",
    [
        {"InputTensor": {"Sizes": [2**15] * 4, "Strides": [0] * 4}, "OutputTensor": {}},
        {"OutputTensor": {"TotalTensorSizeInBytes": 2**60, "Strides": [2**32 - 1, 35, 7, 1]}},
        {"InputTensor": {"Sizes": [2, 13, 5, 7], "Strides": [2**32 - 1] * 4}, "Bias": 9},
        {"LocalSize": 2**32 - 1},
    ],
)
def test_a_descriptors_claims_cost_nothing(cli, fields):
    answered(CASE, suffix="bin")
    path = Path("v", CASE, "descriptor.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    code, lines = summary(cli)
    assert (code, lines[0]) == (3, "0 passed, 1 failed, 0 missing")


@posix
def test_no_file_of_a_judged_case_stays_open(cli):
    import resource

    import psutil

    for path in written(Path("v"), "--only=strided").glob("*/expected.bin"):
        path.with_stem("output").write_bytes(path.read_bytes()[::-1])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        printed = cli("compare v --json")[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert printed.count('"mismatches"') == 36

import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from service.tools.descriptors import read_operator
from tests import oracle
from tests.onnx_models import LIGHT, function, save
from tests.samples import tensor
from tests.servers import ROOT, error_in_new_process

DATA = ROOT / "tests" / "data"
CAFFE_MODELS = ROOT.parent / "shared" / "models"
PLAIN = {"InputTensor": {"Sizes": [1, 3, 1, 1]}, "LocalSize": 2}
UNSIZED = {"descriptor": {"InputTensor": {}, "LocalSize": 2}}


def layers(cli, path):
    """Each layer's sizes, LocalSize, Alpha, Beta, Bias and CrossChannel."""
    code, printed = cli(f"check {path}")
    assert code == 0, printed
    Path("printed.json").write_text(printed)
    assert cli("check printed.json") == (0, printed)
    found = {name: each["descriptor"] for name, each in json.loads(printed)["layers"].items()}
    scalars = ("LocalSize", "Alpha", "Beta", "Bias", "CrossChannel")
    return {
        name: (each["InputTensor"].get("Sizes"), *map(each.get, scalars))
        for name, each in found.items()
    }


def test_descriptors_dxdispatch_models_and_its_own_output(cli):
    bare, model = (cli(f"check {DATA}/{name}.json")[1] for name in ("descriptor", "model"))
    assert json.loads(model) == {"dispatchables": {"norm": json.loads(bare)}}
    assert json.loads(bare)["descriptor"] == json.loads((DATA / "descriptor.json").read_text())
    for printed in (bare, model):
        Path("printed.json").write_text(printed)
        assert cli("check printed.json") == (0, printed)


@pytest.mark.parametrize("newline", ["\r", "\r\n"])
def test_dxdispatch_comments_end_at_any_line_end(cli, newline):
    Path("m.json").write_text((DATA / "model.json").read_text(), newline=newline)
    assert cli("check m.json") == cli(f"check {DATA}/model.json")


def test_directml_gets_only_its_own_fields(cli):
    Path("d.json").write_text(json.dumps(PLAIN | {"LocalSize": 3, "EvenWindow": "BEHIND"}))
    printed = cli("check d.json --directml")[1]
    names = "InputTensor OutputTensor LocalSize Alpha Beta Bias CrossChannel"
    assert {key: " ".join(value) for key, value in json.loads(printed).items()} == {
        "descriptor": names
    }
    Path("d.json").write_text(printed)
    assert cli("check d.json --directml") == (0, printed)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"EvenWindow": "BEHIND"}, "extra element AHEAD"),
        ({"CrossChannelRegion": "VOLUME"}, "no VOLUME"),
        (
            {"InputTensor": {"DataType": 2, "Sizes": [1, 3, 1, 1], "TotalTensorSizeInBytes": 6}},
            "InputTensor: DirectML needs a TotalTensorSizeInBytes that is a multiple of 4",
        ),
        ({"InputTensor": {"Sizes": [2, 2**16, 2**8, 2**8]}}, f"elements, found {2**33}"),
        ({"OutputTensor": {"Strides": [0, 2**31, 0, 0]}}, "OutputTensor: DirectML takes at most"),
    ],
)
def test_what_directml_cannot_take(cli, fields, words):
    Path("d.json").write_text(json.dumps(PLAIN | fields))
    assert cli("check d.json")[0] == 0
    code, printed = cli("check d.json --directml")
    assert (code, words in printed) == (1, True), printed


@pytest.mark.parametrize(
    ("model", "sizes", "parameters"),
    [
        ("bvlc_alexnet", [[1, 96, 54, 54], [1, 256, 26, 26]], (5, 1e-4, 0.75, 1, True)),
        ("inception_v1", [[1, 64, 55, 55], [1, 192, 55, 55]], (5, 1e-4, 0.75, 1, True)),
        ("zfnet512", [[1, 96, 109, 109], [1, 256, 25, 25]], (5, 5e-4, 0.75, 2, True)),
    ],
)
def test_onnxs_own_models(cli, model, sizes, parameters):
    found = layers(cli, LIGHT / f"light_{model}.onnx")
    assert list(found.values()) == [(each, *parameters) for each in sizes]


def test_onnx_layers_in_subgraphs_and_functions(cli):
    save("""
        main (float[1, 8, 4, 6] x, bool c) => (z) {
            y = local.block <n = 3> (x)
            z = If (c) <
                then_branch = yes () => (a) { a = local.block <n = 7, a = 0.5> (y) },
                else_branch = no () => (b) { b = LRN <size = 4, bias = 2.0> (y) }>
        }
        <domain: "local", opset_import: ["" : 13]>
        block <n, a: float = 0.25> (i) => (o) {
            t = Transpose <perm = [0, 1, 3, 2]> (i)
            [norm] o = LRN <size: int = @n, alpha: float = @a> (t)
        }""")
    assert list(layers(cli, "m.onnx").values()) == [
        ([1, 8, 6, 4], 3, 0.25, 0.75, 1, True),
        ([1, 8, 4, 6], 7, 0.5, 0.75, 1, True),
        ([1, 8, 6, 4], 4, 1e-4, 0.75, 2, True),
    ]


@pytest.mark.parametrize(
    ("declared", "described"),
    [
        ("float16[2, 8, 4, 6]", {"DataType": "FLOAT16", "Sizes": [2, 8, 4, 6]}),
        ("float[batch, 8, 4, 6]", {"DataType": "FLOAT32"}),
        ("float[]", {"DataType": "FLOAT32"}),
        ("float[2, 8, 6]", {"DataType": "FLOAT32", "Sizes": [2, 8, 1, 6]}),
        ("float[2, 8, 3, 4, 6]", {"DataType": "FLOAT32", "Sizes": [2, 8, 12, 6]}),
        ("double[2, 8, 4, 6]", {"DataType": "FLOAT32", "Sizes": [2, 8, 4, 6]}),
    ],
)
def test_onnx_types_and_sizes(cli, declared, described):
    save(f"main ({declared} x) => (y) {{ y = LRN <size = 3> (x) }}")
    assert list(layers(cli, "m.onnx")) == ["y"]
    entry = json.loads(cli("check m.onnx")[1])["layers"]["y"]
    assert (entry["input"], entry["descriptor"]["OutputTensor"]) == ("x", described)
    assert cli("check m.onnx --directml")[0] == declared.startswith("double")


@pytest.mark.parametrize(
    ("after", "data_type", "unknown"),
    [("Relu (y)", "FLOAT32", True), ("Add (y, x)", "FLOAT16", False)],
)
def test_the_type_behind_another_vendors_operator(cli, after, data_type, unknown):
    save(f"""main (float16[1, 3, 9, 9] x) => (z) {{
        g = com.microsoft.Gelu (x)  r = Relu (g)  y = LRN <size = 3> (r)  z = {after} }}""")
    entry = json.loads(cli("check m.onnx")[1])["layers"]["y"]
    assert entry["descriptor"]["InputTensor"] == {"DataType": data_type}
    assert entry.get("model_data_type") == ("UNKNOWN" if unknown else None)


def test_a_known_channel_count_is_checked(cli):
    save("main (float[n, 7, 4, 6] x) => (y) { y = LRN <size = 3> (x) }")
    Path("printed.json").write_text(cli("check m.onnx")[1])
    assert '"known_sizes": [null, 7, 4, 6]' in Path("printed.json").read_text()
    for channels, model in itertools.product((6, 7), ("m.onnx", "printed.json")):
        np.save("x.npy", tensor((2, channels, 4, 6)))
        assert cli(f"run x.npy -o y.npy --descriptor {model} --backend numpy")[0] == 7 - channels


def test_sizes_that_the_model_computes(cli):
    save("""main (float[2, 6, 4, 1] x, float[1, 3, 4, 4] like) => (y) {
        s = Shape (like)  r = Reshape (x, s)  y = LRN <size = 3> (r) }""")
    assert layers(cli, "m.onnx")["y"][0] == [1, 3, 4, 4]


def save_calls(calls, depth, each_calls, body="[norm] o = LRN <size = 3> (i)"):
    """A model that calls a function, which calls the next, and so on down to `body`."""

    def chain(name, count):
        values = ["i", *(f"v{at}" for at in range(1, count)), "o"]
        return " ".join(f"{b} = local.{name} ({a})" for a, b in itertools.pairwise(values))

    bodies = [chain(f"f{level + 1}", each_calls) for level in range(depth - 1)] + [body]
    functions = (function(f"f{at} (i) => (o) {{ {text} }}") for at, text in enumerate(bodies))
    return save(
        f"main (float[1, 3, 2, 2] i) => (o) {{ {chain('f0', calls)} }}" + "".join(functions)
    )


@pytest.mark.slow
def test_a_function_that_is_called_3000_times(cli):
    save_calls(3000, 1, 1)
    assert (
        json.loads(cli("check m.onnx --layer norm#3000")[1])["layers"]["norm#3000"]["output"] == "o"
    )
    assert cli("rewrite m.onnx -o out.onnx")[1].count("rewritten") == 3000
    assert len(onnx.load("out.onnx").functions) == 1


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ((1, 24, 2), "more than 250000 nodes"),
        ((1, 101, 1), "more than 100 deep"),
        ((1, 1, 1, "o = local.f0 (i)"), "more than 100 deep"),
    ],
)
def test_functions_that_expand_without_bound_are_refused(cli, calls, words):
    save_calls(*calls)
    for line in ("check m.onnx", "rewrite m.onnx -o out.onnx"):
        code, printed = cli(line)
        assert (code, words in printed) == (1, True), printed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
def test_the_time_and_memory_for_a_model_grow_with_its_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_calls(1100, 1, 1)
    model.functions[0].doc_string = " " * (1 << 20)
    onnx.save(model, "m.onnx")
    seconds = 20 + Path("m.onnx").stat().st_size // 1000
    assert f"within {seconds} s and {1024 + 8} MiB" in error_in_new_process("check m.onnx")


@pytest.mark.parametrize(
    ("start", "step"), [("Shape (x)", "Concat <axis = 0>"), ("Cast <to = 7> (x)", "Gather")]
)
def test_sizes_that_double_at_each_node_are_not_followed(cli, start, step):
    nodes = " ".join(f"a{at + 1} = {step} (a{at}, a{at})" for at in range(60))
    save(f"main (float[1, 3, 4, 4] x) => (y) {{ a0 = {start} {nodes} y = LRN <size = 3> (x) }}")
    assert layers(cli, "m.onnx")["y"][0] == [1, 3, 4, 4]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("a = Relu (y)  y = LRN <size = 3> (a)", "form a cycle"),
        ("y = Relu (x)  y = LRN <size = 3> (x)", "the same output"),
        ("y = LRN <size = 3> ()", "lacks its input"),
        ("y = LRN (x)", "missing a required argument: 'size'"),
    ],
)
def test_a_damaged_graph_gets_its_cause(cli, nodes, words):
    save(f"main (float[1, 3, 9, 9] x) => (y) {{ {nodes} }}")
    code, printed = cli("check m.onnx")
    assert (code, words in printed) == (1, True), printed


def test_a_damaged_name_gets_one_line(cli):
    save("main (float[1, 3, 9, 9] x) => (y) { [norm] y = LRN <size = 3> (x) }")
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes().replace(b"norm", b"n\xffrm"))
    code, printed = cli("check m.onnx")
    assert (code, "not UTF-8" in printed) == (1, True), printed


def test_external_weights_are_not_opened(cli):
    save("main (float[1, 3, 9, 9] x) => (y) { c = Conv (x, w)  y = LRN <size = 3> (c) }")
    model = onnx.load("m.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(tensor((4, 3, 2, 2)), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    Path("weights").unlink()
    assert layers(cli, "m.onnx")["y"][0] == [1, 4, 8, 8]


@pytest.mark.parametrize(("length", "sizes"), [(64, [2, 2, 2, 2]), (65, None)])
def test_only_small_external_constants_are_read(cli, length, sizes):
    model = save("""main (float[16] x) => (y) <int64[4] at = {0, 1, 2, 3}> {
        shape = Gather (table, at)  r = Reshape (x, shape)  y = LRN <size = 3> (r) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(length, 2), "table"))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0)
    assert layers(cli, "m.onnx")["y"][0] == sizes


def test_caffe_in_both_syntaxes(cli):
    expected = {
        "norm1": ([2, 8, 20, 18], 5, 1e-4, 0.75, 2, True),
        "norm2": ([2, 12, 6, 5], 3, 0.25, 0.75, 1, False),
    }
    assert layers(cli, DATA / "model.prototxt") == expected
    lines = (DATA / "model.prototxt").read_text().splitlines()
    old = "\r\n".join(['input: "data"', *(f"input_dim: {n}" for n in (2, 3, 41, 37)), *lines[3:]])
    for kind in ("Convolution", "ReLU", "LRN", "Pooling", "Concat"):
        old = old.replace(f'"{kind}"', kind.upper())
    Path("old.prototxt").write_text(old.replace("layer {", "layers {"), "utf-8-sig")
    assert layers(cli, "old.prototxt") == expected


@pytest.mark.parametrize(("encoding", "newline"), [("utf-16", "\r\n"), ("utf-8", "\r")])
def test_caffe_as_editors_save_it(cli, encoding, newline):
    Path("m.prototxt").write_text((DATA / "model.prototxt").read_text(), encoding, newline=newline)
    assert layers(cli, "m.prototxt") == layers(cli, DATA / "model.prototxt")


def test_caffes_oldest_syntax(cli):
    Path("m.pt").write_text("""
        input: "a" input_dim: 2 input_dim: 3 input_dim: 20 input_dim: 20
        layers { layer { name: "p" type: "padding" pad: 1 } bottom: "a" top: "b" }
        layers {
          layer { type: "conv" num_output: 8 kernelsize: 4 stride: 2 blobs_lr: 1. }
          bottom: "b" top: "c"
        }
        layers { layer { type: "pool" pool: MAX kernelsize: 3 stride: 2 } bottom: "c" top: "d" }
        layers { layer { name: "n" type: "lrn" local_size: 7 alpha: 0.5 } bottom: "d" top: "e" }
    """)
    assert layers(cli, "m.pt") == {"n": ([2, 8, 5, 5], 7, 0.5, 0.75, 1, True)}


@pytest.mark.parametrize(
    ("fields", "bias"),
    [
        ("norm_region: 1", 1),
        ("norm_region: WITHIN_CHANNEL engine: CAFFE", 1),
        ("norm_region: WITHIN_CHANNEL engine: CUDNN", 2),
        ("norm_region: 1 engine: 2", 2),
    ],
)
def test_caffes_engines_and_numbered_enums(cli, fields, bias):
    Path("m.prototxt").write_text(f'layers {{ name: "n" type: 15 lrn_param {{ k: 2 {fields} }} }}')
    assert layers(cli, "m.prototxt") == {"n": (None, 5, 0.2, 0.75, bias, False)}


def test_caffes_strings_and_comments_may_look_like_fields(cli):
    Path("m.prototxt").write_text("""# it's type: X
        layers { name: "a\\" type: B" type: A_FORKS_OWN python_param { param_str: 'engine: 2' } }
        layers { name: "type: 3 #" type: LRN }""")
    assert list(layers(cli, "m.prototxt")) == ["type: 3 #"]


def test_caffes_channels_are_followed_from_a_data_layer(cli):
    Path("m.prototxt").write_text("""
        layer { type: "Data" top: "a" }
        layer { type: "Convolution" bottom: "a" top: "b" convolution_param { num_output: 3 } }
        layer { type: "Pooling" bottom: "b" top: "c" pooling_param { kernel_size: 3 } }
        layer { type: "Concat" bottom: "c" bottom: "c" top: "d" }
        layer { type: "LRN" bottom: "d" top: "e" }
    """)
    assert layers(cli, "m.prototxt")["e"][0] is None
    assert json.loads(Path("printed.json").read_text())["layers"]["e"]["known_sizes"] == [
        None, 6, None, None
    ]  # fmt: skip
    assert read_operator(Path("printed.json")).channels == 6


@pytest.mark.parametrize(
    ("given", "listed"), [("n n#3 n", "n n#3 n#3#3"), ("n n n#2", "n n#2#2 n#2")]
)
def test_no_layer_is_lost_to_another_of_its_name(cli, given, listed):
    text = "".join(f'layer {{ name: "{name}" type: "LRN" }}' for name in given.split())
    Path("m.prototxt").write_text(text)
    assert list(layers(cli, "m.prototxt")) == listed.split()


def test_caffes_defaults_repeated_names_and_unknown_sizes(cli):
    norm = 'layer { name: "n" type: "LRN" bottom: "b" top: "c" }'
    Path("m.prototxt").write_bytes(
        b'# caf\xe9\ninput: "a" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }\n'
        b'layer { type: "Custom" bottom: "a" top: "b" custom_param { mode: ODD } }'
        + 2
        * norm.encode()
    )
    assert layers(cli, "m.prototxt") == dict.fromkeys(["n", "n#2"], (None, 5, 1, 0.75, 1, True))


@pytest.mark.skipif(not CAFFE_MODELS.is_dir(), reason="needs ../shared/models")
@pytest.mark.parametrize(
    ("model", "sizes", "parameters"),
    [
        ("old_alexnet", [[10, 96, 55, 55], [10, 256, 27, 27]], (5, 1e-4, 0.75, 1, True)),
        ("new_googlenet", [[10, 64, 56, 56], [10, 192, 56, 56]], (5, 1e-4, 0.75, 1, True)),
        ("new_cifar10_within", [[1, 32, 16, 16], [1, 32, 8, 8]], (3, 5e-5 / 3, 0.75, 1, False)),
    ],
)
def test_caffes_own_models(cli, model, sizes, parameters):
    found = list(layers(cli, CAFFE_MODELS / f"caffe_{model}.prototxt").values())
    assert [each[0] for each in found] == sizes
    assert [each[1:] for each in found] == [pytest.approx(parameters)] * 2


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("m.prototxt", 'layer { type: "LRN" lrn_param { local_sise: 3 } }', "local_sise"),
        ("m.prototxt", 'layer { type: "LRN"\n lrn_param { beta: 0,75 } }', "75"),
        ("m.prototxt", 'layer { type: "LRN"\n lrn_param { k: 1 k: 2 } }', "line 2"),
        ("m.prototxt", 'layer { type: "LRN" lrn_param { norm_region: BOTH } }', "BOTH"),
        ("m.prototxt", 'layer { name: "n" type: "LRN" lrn_param { local_size: 4 } }', "'n': local"),
        ("m.prototxt", 'layer { type: "LRN"', "cannot be read"),
        ("m.prototxt", 'ir_version: 3\ngraph { node { op_type: "LRN" } }', "ONNX model as text"),
        (
            "m.prototxt",
            "<\n ir_version: 8\n>\nmain (float x) => (float y) {}",
            "ONNX model as text",
        ),
        ("m.pt", "PK\x03\x04\0\0", "how to convert a model"),
        ("d.json", '{"a": {"b": 1, /**/ "b": 2}}', "'b': given twice"),
        ("d.json", '// \u20ac\u20ac\r{"a": 1\r  "b": 2}', "line 3 column 3"),
        ("d.json", "{\n'a': 1}", "curly quote in line 2"),
        ("d.json", "```json\n{}", "Markdown fence in line 1"),
        ("d.json", "{\n# note\n}", "comment in line 2"),
        ("d.json", "{\n/* open", "line 2"),
        ("d.json", " \n", "empty"),
        ("d.json", "[\n" + "1" * 5000 + "]", "line 2"),
        ("d.json", "[" * 17 + "]" * 17, "nesting"),
        ("d.json", '{"a":' * 100_000, "nesting"),
        ("d.json", json.dumps({"layers": {"n": UNSIZED | {"known_sizes": 7}}}), "expected four"),
        ("m.prototxt", "a {" * 5000, "cannot be read"),
        ("m.prototxt", " " * (5 << 20), "at most"),
        ("m.prototxt", "a: B " * 60_000, "more than 250000 characters"),
        ("m.prototxt", "base_lr: 0.01", "no LRN was found"),
        ("m.onnx", "version 1\noid sha256:0\n", "damaged or in another format"),
        ("m.onnx", "", "empty"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_gets_one_line(cli, name, text, words):
    Path(name).write_bytes(text.encode())
    code, printed = cli(f"check {name}")
    assert (code, name in printed, words in printed) == (1, True, True), printed


@pytest.mark.skipif(os.name == "nt", reason="the files would not be sparse")
@pytest.mark.parametrize(
    ("line", "limit"),
    [("check d.json", 256 << 20), ("check m.onnx", 2 << 30), ("rewrite -o o.onnx m.onnx", 2 << 30)],
)
def test_a_huge_file_is_refused(cli, line, limit):
    with Path(line.split()[-1]).open("wb") as file:
        file.truncate(limit + 1)
    code, printed = cli(line)
    assert (code, f"at most {limit} bytes" in printed) == (1, True), printed


def test_one_layer_goes_to_run_and_compare(cli):
    model = f"--descriptor {DATA}/model.prototxt"
    x = tensor((1, 12, 7, 7))
    np.save("x.npy", x)
    assert cli(f"run x.npy -o y.npy {model} --layer norm2 --backend numpy") == (0, "")
    oracle.check(np.load("y.npy"), x, 3, alpha=0.25, cross_channel=False)
    np.load("y.npy").tofile("y.bin")
    assert cli(f"identify x.npy y.bin {model} --layer norm2 --size 3")[0] == 0
    Path("norm2.json").write_text(cli(f"check {DATA}/model.prototxt --layer norm2")[1])
    assert cli("compare x.npy y.npy --descriptor norm2.json")[0] == 0
    for flags, words in (
        ("", "choose one of 'norm1' and 'norm2' with --layer"),
        ("--layer norm3", "'norm3' is not one of 'norm1' and 'norm2'"),
        ("--layer norm1", "8 channels like the layer"),
    ):
        code, printed = cli(f"compare x.npy y.npy {model} {flags}")
        assert (code, words in printed) == (1, True), printed


def test_the_layout_orders_a_layers_raw_bytes(cli):
    x = tensor((2, 12, 6, 5))
    x.transpose(0, 2, 3, 1).tofile("x.bin")
    flags = f"--descriptor {DATA}/model.prototxt --layer norm2 --layout NHWC"
    assert cli(f"run x.bin -o y.bin {flags} --backend numpy") == (0, "")
    y = np.fromfile("y.bin", np.float32).reshape(2, 6, 5, 12).transpose(0, 3, 1, 2)
    oracle.check(y, x, 3, alpha=0.25, cross_channel=False)
    assert cli(f"compare x.bin y.bin {flags}")[0] == 0
    assert "Match: NCHW, spatial, window 3" in cli(f"identify x.bin y.bin {flags} --size 3")[1]

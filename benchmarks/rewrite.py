"""What `lrn rewrite` gains in ONNX Runtime on one thread, and how the time to read a model grows.

python -m benchmarks.rewrite
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.common import Report, argument_parser, processor
from service.cli import main as lrn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
MODELS = {"AlexNet": "bvlc_alexnet", "Inception v1": "inception_v1", "ZFNet-512": "zfnet512"}
ROUNDS = 21


def rewrite(source: Path, target: Path) -> int:
    """Run the command, and return how many layers it rewrote."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if lrn(["rewrite", str(source), "-o", str(target)]):
            raise AssertionError(f"{source} was refused")
    return printed.getvalue().count(": rewritten")


def session(model: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def layer_outputs(model: Any, names: list[str], feed: dict[str, Any]) -> list[Any]:
    """These models have constant weights, so their own outputs would hide a wrong layer."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return list(session(exposed).run(names, feed))


def models(report: Report, folder: Path) -> None:
    for title, name in MODELS.items():
        source, target = LIGHT / f"light_{name}.onnx", folder / "portable.onnx"
        rewrite(source, target)
        given, portable, bare = onnx.load(source), onnx.load(target), onnx.load(source)
        layers = [node for node in bare.graph.node if node.op_type == "LRN"]
        for node in layers:
            node.op_type = "Identity"
            del node.attribute[:]
        sessions = [session(each) for each in (given, portable, bare)]
        (image,) = sessions[0].get_inputs()
        feed = {image.name: np.random.default_rng(0).standard_normal(image.shape, np.float32)}
        names = [node.output[0] for node in layers]
        for pair in zip(*(layer_outputs(m, names, feed) for m in (given, portable)), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4)
        times: list[list[float]] = [[] for _ in sessions]
        for _ in range(ROUNDS):
            for each, taken in zip(sessions, times, strict=True):
                start = time.perf_counter()
                each.run(None, feed)
                taken.append(1e3 * (time.perf_counter() - start))
        node_ms, portable_ms, bare_ms = map(statistics.median, times)
        row = {"Model": title, "LRN node": node_ms, "Portable": portable_ms, "No LRN": bare_ms}
        report.add("ONNX Runtime, one thread, ms", row | {"Gain": node_ms / portable_ms})


def long_model(nodes: int) -> Any:
    """One LRN node in each 200, and one chain as PyTorch exports it. No two layers are alike."""
    lines = []
    for block in range(nodes // 200):
        v, a, alpha = f"v{block}_", f"a{block}_", 0.001 * (1 + block)
        lines.append(f"""
            {a}0 = LRN <size = 5, alpha = {alpha:.3f}> ({v}0)
            {a}1 = Mul({a}0, {a}0)      {a}2 = Reshape({a}1, shape)   {a}3 = Pad({a}2, pads)
            {a}4 = AveragePool <kernel_shape = [5, 1, 1]> ({a}3)      {a}5 = Squeeze({a}4, axes)
            {a}6 = Constant <value = float {{{alpha:.3f}}}> ()        {a}7 = Mul({a}5, {a}6)
            {a}8 = Add({a}7, k)         {a}9 = Pow({a}8, beta)        {v}1 = Div({a}0, {a}9)""")
        lines += [f"{v}{i + 1} = {'Mul' if i % 2 else 'Add'}({v}{i}, k)" for i in range(1, 189)]
        lines.append(f"v{block + 1}_0 = Relu({v}189)")
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        main (float[1, 96, 55, 55] v0_0) => (float[1, 96, 55, 55] v{nodes // 200}_0)
        <int64[5] shape = {{1, 1, 96, 55, -1}}, int64[10] pads = {{0, 0, 2, 0, 0, 0, 0, 2, 0, 0}},
         int64[1] axes = {{1}}, float k = {{2}}, float beta = {{0.75}}>
        {{ {" ".join(lines)} }}""")


def sizes(report: Report, folder: Path) -> None:
    rewrite(LIGHT / "light_zfnet512.onnx", folder / "out.onnx")  # loads the libraries
    for nodes in (10_000, 100_000):
        onnx.save(long_model(nodes), folder / "long.onnx")
        start = time.perf_counter()
        layers = rewrite(folder / "long.onnx", folder / "out.onnx")
        seconds = time.perf_counter() - start
        row = {"Nodes": nodes, "Layers rewritten": layers, "Seconds": seconds}
        report.add("lrn rewrite", row | {"µs a node": 1e6 * seconds / nodes})


def pooled_model(chains: int) -> Any:
    """Chains that pool 11x11 within a channel of a large tensor. No two are alike."""
    lines = [
        f"""
        s{i} = Mul(v{i}, v{i})
        m{i} = AveragePool <kernel_shape = [11, 11], pads = [5, 5, 5, 5], count_include_pad = 1>
            (s{i})
        a{i} = Constant <value = float {{{0.001 * (1 + i):.3f}}}> ()
        t{i} = Mul(m{i}, a{i})  d{i} = Add(t{i}, k)  p{i} = Pow(d{i}, beta)
        v{i + 1} = Div(v{i}, p{i})"""
        for i in range(chains)
    ]
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        main (float[8, 96, 100, 100] v0) => (float[8, 96, 100, 100] v{chains})
        <float k = {{2}}, float beta = {{0.75}}>
        {{ {" ".join(lines)} }}""")


def pools(report: Report, folder: Path) -> None:
    for chains in (100, 1000):
        onnx.save(pooled_model(chains), folder / "pools.onnx")
        command = [sys.executable, "-m", "service", "check", str(folder / "pools.onnx")]
        start = time.perf_counter()
        printed = subprocess.run(command, capture_output=True, check=True).stdout
        seconds = time.perf_counter() - start
        row = {"Chains": chains, "Found": len(json.loads(printed)["layers"]), "Seconds": seconds}
        report.add("lrn check, with its start", row)


if __name__ == "__main__":
    sections = {"models": models, "sizes": sizes, "pools": pools}
    arguments = argument_parser(__doc__, sections).parse_args()
    results = Report(f"{processor()}, ONNX Runtime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as temporary:
        for section in arguments.only:
            sections[section](results, Path(temporary))
    results.save(arguments.json)

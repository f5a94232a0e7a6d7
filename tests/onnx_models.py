"""Small ONNX models for tests, and ways to run them."""

import json
from pathlib import Path

import onnx
import pytest
from onnx.reference import ReferenceEvaluator

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def save(text, opset=17, path="m.onnx", ir_version=10):
    imports = f'["" : {opset}, "local" : 1, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}> {text}")
    onnx.save(model, path)
    return model


def function(text, opset=17):
    return f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> {text}'


def in_reference(path, **inputs):
    return ReferenceEvaluator(onnx.load(path)).run(None, inputs)[0]


def session(path, optimised=None):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = optimised
    return onnxruntime.InferenceSession(path, options)


def in_onnxruntime(path, **inputs):
    return session(path).run(None, inputs)[0]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Constant"]


def rewritten(cli, flags="", source="m.onnx", target="out.onnx"):
    """Each layer's reason for being left, or None. A second rewrite must change nothing."""
    code, printed = cli(f"rewrite {source} -o {target} --json {flags}")
    assert code == 0, printed
    before = Path(target).read_bytes()
    assert cli(f"rewrite {target} -o {target} {flags}")[0] == 0
    assert Path(target).read_bytes() == before
    return {name: each["reason"] for name, each in json.loads(printed)["layers"].items()}

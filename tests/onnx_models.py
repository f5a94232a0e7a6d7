"""Small ONNX models for tests, and ways to run them."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.reference.ops  # or every child that reads a model would import these again
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"

patches_the_reader = pytest.mark.skipif(
    sys.platform != "linux", reason="a model is read in a child, which has a patch only if forked"
)


def save(text, opset=17, path="m.onnx", ir_version=10):
    imports = f'["" : {opset}, "local" : 1, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}> {text}")
    onnx.save(model, path)
    return model


def function(text, opset=17):
    return f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> {text}'


def in_reference(path, **inputs):
    return ReferenceEvaluator(onnx.load(path)).run(None, inputs)[0]


def in_float16(path, x):
    """Convert a model of one graph to float16, as the usual tools do, and compute in that type."""
    model = onnx.load(path)
    graph = model.graph
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    for each in (*graph.initializer, *constants):
        if each.data_type == onnx.TensorProto.FLOAT:
            narrow = numpy_helper.to_array(each).astype(np.float16)
            each.CopyFrom(numpy_helper.from_array(narrow, each.name))
    with np.errstate(all="ignore"):
        (y,) = ReferenceEvaluator(model).run(None, {"x": x.astype(np.float16)})
    assert y.dtype == np.float16
    return y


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
    assert code in (0, 3), printed
    assert (code == 3) == bool(json.loads(printed)["unfinished"])
    before = Path(target).read_bytes()
    assert cli(f"rewrite {target} -o {target} {flags}")[0] == code
    assert Path(target).read_bytes() == before
    return {name: each["reason"] for name, each in json.loads(printed)["layers"].items()}

"""The LRN nodes of an ONNX model, with those in its subgraphs and functions."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from service.analysis.models import Layer

# Where shape inference fails, the sizes are left out. The library would also log a traceback.
logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)


def layers(path: Path) -> Iterator[Layer]:
    model = onnx_ir.load(path, format="protobuf")  # this opens no file of external weights
    for function in model.functions.values():
        # Inlining wants equal versions, and LRN means the same in all of them.
        function.opset_imports.update(model.opset_imports)
    InlinePass()(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in model.graph.all_nodes():
        if node.op_type != "LRN" or node.domain != "":
            continue
        x: Any = node.inputs[0]
        output = node.outputs[0].name or ""
        # Protocol buffers give bytes for a string that is damaged.
        if any(isinstance(name, bytes) for name in (node.name, x.name, output)):
            raise ValueError("an LRN node has a name that is not UTF-8")
        arguments = {name: _as_written(each.value) for name, each in node.attributes.items()}
        type_name = x.dtype.name if x.dtype else "UNKNOWN"
        data_type = "FLOAT32" if type_name == "FLOAT" else type_name
        yield Layer(node.name or output, arguments, x.name, output, _sizes(x.shape), data_type)


def _as_written(value: Any) -> Any:
    """ONNX stores float32, in which 0.0001 would print as 9.999999747378752e-05."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _sizes(shape: Any) -> list[int | None]:
    if shape is None or len(shape) < 2:
        return [None] * 4
    batch, channels, *rest = (size if type(size) is int and size > 0 else 0 for size in shape)
    # ONNX takes any number of axes after C. None of them is summed over, so they can be merged.
    return [size or None for size in (batch, channels, math.prod(rest[:-1]), math.prod(rest[-1:]))]

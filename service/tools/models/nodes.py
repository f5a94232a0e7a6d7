"""Inspects a single ONNX node, infers the types of its outputs, and runs it."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from service.spec.arrays import Array

Body: TypeAlias = GraphProto | FunctionProto
Shape: TypeAlias = tuple[int | str | None, ...]

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_TYPES = (*HALF_TYPES, TensorProto.FLOAT, TensorProto.DOUBLE)
# Operators that rearrange or pick the elements of their first input, and compute nothing.
MOVE_OP_TYPES = {
    "Cast",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
}
MOVE_OP_TYPES |= {"Unsqueeze"}
# Operators with which exporters work out sizes and coefficients.
SIZE_OP_TYPES = MOVE_OP_TYPES | {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "Neg",
    "Reciprocal",
    "Equal",
    "Where",
}
SIZE_OP_TYPES |= {"CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "Shape", "Size"}
DOMAINS = ("", "ai.onnx")  # two names for ONNX's own operators
SMALL = 64  # the most elements of a constant that is kept, and the most axes of a shape

schema = cache(onnx.defs.get_schema)


class Type(NamedTuple):
    dtype: int = 0  # a TensorProto.DataType, with 0 for one that is not known
    shape: Shape | None = None

    @classmethod
    def of(cls, proto: onnx.TypeProto) -> "Type":
        tensor = proto.tensor_type
        if not tensor.HasField("shape") or len(tensor.shape.dim) > SMALL:
            return cls(tensor.elem_type)
        sizes = (
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in tensor.shape.dim
        )
        return cls(tensor.elem_type, tuple(None if size == "" else size for size in sizes))

    @property
    def elements(self) -> float:
        """How many elements there are, or infinity if that is not fixed."""
        sizes = [size if isinstance(size, int) else math.inf for size in self.shape or ()]
        return math.inf if self.shape is None or math.inf in sizes else math.prod(sizes)

    def filled_from(self, other: "Type") -> "Type":
        """This type, with what it lacks taken from the other."""
        shape = other.shape if self.shape is None else self.shape
        if shape and other.shape and len(shape) == len(other.shape):
            pairs = zip(shape, other.shape, strict=True)
            shape = tuple(a if isinstance(a, int) or b is None else b for a, b in pairs)
        return Type(self.dtype or other.dtype, shape)


def op_type(node: NodeProto) -> str:
    """The node's type if it is one of ONNX's own, and otherwise an empty string."""
    return node.op_type if node.domain in DOMAINS else ""


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def all_nodes(body: Body) -> Iterator[NodeProto]:
    for node in body.node:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph)


def reads(node: NodeProto) -> list[str]:
    """The names that a node's subgraphs take from outside, and then the node's own inputs."""
    outer = [name for graph in subgraphs(node) for name in outer_reads(graph)]
    return [name for name in (*outer, *node.input) if name]


def outer_reads(graph: GraphProto) -> list[str]:
    """The names that a subgraph takes from the graph around it."""
    own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in reads(node)] + output_names(graph)
    return [name for name in used if name not in own]


def output_names(body: Body) -> list[str]:
    return [each if isinstance(each, str) else each.name for each in body.output]


def evaluate(node: NodeProto, values: Mapping[str, Array], opset: int, limit: int) -> Array:
    """Run one node with `onnx.reference`, unless its result would exceed `limit` elements."""
    inputs = {name: values[name] for name in reads(node)}
    types = {k: Type(helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in inputs.items()}
    if not subgraphs(node) and infer(node, types, inputs, opset)[node.output[0]].elements > limit:
        raise ValueError(f"a result has more than {limit} elements")
    graph = GraphProto(
        node=[node],
        input=[onnx.ValueInfoProto(name=name) for name in inputs],
        output=[onnx.ValueInfoProto(name=name) for name in node.output],
    )
    with np.errstate(all="ignore"):
        result, *_ = ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)
    return np.asarray(result)


def infer(
    node: NodeProto, types: Mapping[str, Type], values: Mapping[str, Array], opset: int
) -> dict[str, Type]:
    """Infer the types of a node's outputs from those of its inputs, and from any known values."""
    names = [name for name in node.input if name]
    inferred = onnx.shape_inference.infer_node_outputs(
        schema(node.op_type, opset),
        node,
        {name: helper.make_tensor_type_proto(*types[name]) for name in names},
        {
            name: numpy_helper.from_array(values[name])
            for name in names
            if name in values and values[name].size <= SMALL
        },
        opset_imports=[helper.make_opsetid("", opset)],
    )
    return {name: Type.of(each) for name, each in inferred.items()}

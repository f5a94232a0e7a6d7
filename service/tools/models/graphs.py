"""Reads an ONNX model into scopes, each with the types and small constants of its values.

Types are inferred one node at a time, with sizes worked out on the way. ONNX's own inference over
a whole model has no limits, so a few dozen nodes that each double a shape would fill the memory.
With the passes of `onnx_ir`, we would miss layers in models from PyTorch's older exporter.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from service.spec.arrays import Array
from service.tools.models.nodes import (
    DOMAINS,
    SIZE_OP_TYPES,
    SMALL,
    Body,
    Type,
    all_nodes,
    evaluate,
    infer,
    op_type,
    outer_reads,
    output_names,
    reads,
    schema,
    subgraphs,
)

FunctionKey: TypeAlias = tuple[str, str, str]

# Limits on the nodes that a model's function calls expand to, and on how deeply the calls nest.
MAX_CALLED_NODES, MAX_CALL_DEPTH = 250_000, 100


def function_key(proto: FunctionProto | NodeProto) -> FunctionKey:
    """What identifies a function, from its definition or from a node that calls it."""
    name = proto.op_type if isinstance(proto, NodeProto) else proto.name
    return proto.domain, name, proto.overload


def opset_of(proto: ModelProto | FunctionProto) -> int:
    return max((each.version for each in proto.opset_import if each.domain in DOMAINS), default=0)


def check_calls(model: ModelProto) -> None:
    """Raise ValueError if the calls of the model's functions expand beyond the limits."""
    functions = {function_key(each): each for each in model.functions}
    known: dict[FunctionKey, int] = {}

    def called_nodes(body: Body, depth: int) -> int:
        if depth > MAX_CALL_DEPTH:
            raise ValueError(f"its functions are nested more than {MAX_CALL_DEPTH} deep")
        total = 0
        for node in all_nodes(body):
            if (key := function_key(node)) in functions and key not in known:
                known[key] = called_nodes(functions[key], depth + 1)
            total += known.get(key, 0) + (depth > 0)
        return total

    if functions and called_nodes(model.graph, 0) > MAX_CALLED_NODES:
        raise ValueError(f"its functions expand to more than {MAX_CALLED_NODES} nodes")


class Scope:
    """A graph, or the body of a function as one call sees it."""

    def __init__(self, body: Body, opset: int, folder: Path) -> None:
        self.body, self.opset = body, opset
        self.folder = folder  # the model's folder, which holds any external weights
        self.types: dict[str, Type] = {}
        self.constants: dict[str, Array] = {}  # the small ones
        self.large_constants: dict[str, TensorProto] = {}
        self.overridable: set[str] = set()  # inputs that have a default
        # The caller's names for a function's inputs and outputs.
        self.outer_names: dict[str, str] = {}
        self.inner: dict[int, list[Scope]] = {}  # subgraphs and calls, by their node's position
        self.nodes = list(body.node)
        self.reads = [reads(node) for node in self.nodes]
        self.producers = self._producers()
        if any(self.producers.get(n, -1) >= at for at, ns in enumerate(self.reads) for n in ns):
            self._sort()
        self.uses = Counter(name for names in (*self.reads, output_names(body)) for name in names)

    def type(self, name: str) -> Type:
        return self.types.get(name, Type())

    def producer(self, name: str) -> NodeProto | None:
        return self.nodes[self.producers[name]] if name in self.producers else None

    def update_type(self, name: str, found: Type) -> None:
        self.types[name] = found.filled_from(self.type(name))

    def bind(self, name: str, outer: "Scope", outer_name: str) -> None:
        """Make the name stand for a value of the scope around this one."""
        self.update_type(name, outer.type(outer_name))
        if outer_name in outer.constants:
            self.constants[name] = outer.constants[outer_name]

    def add_constant(self, name: str, tensor: TensorProto) -> None:
        self.update_type(name, Type(tensor.data_type, tuple(tensor.dims[: SMALL + 1])))
        if self.type(name).elements > SMALL or tensor.ByteSize() >= 1 << 16:
            self.large_constants[name] = tensor
        elif (values := self._values(tensor)) is not None:
            self.constants[name] = values

    def is_zeros(self, name: str) -> bool:
        """Whether the value is known to hold nothing but zeros."""
        node, values = self.producer(name), self.constants.get(name)
        if name in self.large_constants:
            values = self._values(self.large_constants[name])
        elif node and op_type(node) == "Expand":
            values = self.constants.get(node.input[0])
        elif node and op_type(node) == "ConstantOfShape":
            values = self._values(node.attribute[0].t) if node.attribute else np.zeros(1)
        return values is not None and not values.any()

    def _values(self, tensor: TensorProto) -> Array | None:
        copy = TensorProto()  # reading an external tensor changes it
        copy.CopyFrom(tensor)
        with suppress(Exception):  # its file may be missing
            return numpy_helper.to_array(copy, str(self.folder))
        return None

    def _producers(self) -> dict[str, int]:
        outputs = [(name, at) for at, node in enumerate(self.nodes) for name in node.output if name]
        if len(producers := dict(outputs)) < len(outputs):
            raise ValueError("two nodes have the same output")
        return producers

    def _sort(self) -> None:
        """Sort the nodes topologically. Runtimes accept unsorted models, so we must too."""
        sources = ([self.producers[n] for n in ns if n in self.producers] for ns in self.reads)
        try:
            order = list(TopologicalSorter(dict(enumerate(sources))).static_order())
        except CycleError:
            raise ValueError("its nodes form a cycle") from None
        self.nodes, self.reads = [self.nodes[i] for i in order], [self.reads[i] for i in order]
        self.producers = self._producers()


class Reader:
    """Works out the scopes of a model. `main` is the outermost."""

    def __init__(self, model: ModelProto, folder: Path) -> None:
        check_calls(model)
        self.model = model
        self.functions = {function_key(each): each for each in model.functions}
        self.calls: dict[Scope, NodeProto] = {}  # the node that calls each function's scope
        self.main = Scope(model.graph, opset_of(model), folder)
        self._read_graph(self.main, model.graph)

    def _read_graph(self, scope: Scope, graph: GraphProto) -> None:
        for each in (*graph.value_info, *graph.output, *graph.input):
            scope.update_type(each.name, Type.of(each.type))
        # From IR version 4, an initializer that is an input too is only that input's default.
        inputs = {each.name for each in graph.input} if self.model.ir_version >= 4 else set()
        for tensor in graph.initializer:
            if tensor.name in inputs:
                scope.overridable.add(tensor.name)
            else:
                scope.add_constant(tensor.name, tensor)
        self._read_nodes(scope)

    def _read_nodes(self, scope: Scope) -> None:
        for at, node in enumerate(scope.nodes):
            inferred: Sequence[Type] = ()
            if op_type(node) in (*SIZE_OP_TYPES, "LRN") and not (
                node.output and (node.input or node.op_type == "Constant")
            ):
                raise ValueError(f"a {node.op_type} node lacks its input or its output")
            if function := self.functions.get(function_key(node)):
                scope.inner[at] = [callee := self._read_call(scope, node, function)]
                inferred = [callee.type(name) for name in function.output]
            elif graphs := subgraphs(node):
                scope.inner[at] = [self._read_subgraph(scope, node, each) for each in graphs]
                inferred = _control_flow_types(node, scope.inner[at])
            else:
                with suppress(Exception):  # what the library cannot infer stays unknown
                    inferred = _read_plain_node(scope, node)
            for name, each in zip(node.output, inferred, strict=False):
                scope.update_type(name, each)
            _propagate_data_type(scope, node)
        for node in reversed(scope.nodes):
            _propagate_data_type(scope, node)

    def _read_subgraph(self, parent: Scope, node: NodeProto, graph: GraphProto) -> Scope:
        scope = Scope(graph, parent.opset, parent.folder)
        for name in outer_reads(graph):
            scope.bind(name, parent, name)
        if op_type(node) in ("Loop", "Scan"):  # the sizes may change between iterations
            for inner, outer in zip(reversed(graph.input), reversed(node.input), strict=False):
                scope.types[inner.name] = Type(parent.type(outer).dtype)
        self._read_graph(scope, graph)
        return scope

    def _read_call(self, caller: Scope, node: NodeProto, function: FunctionProto) -> Scope:
        body = _with_attributes(function, node)
        # A function's operators must mean the same in its own opset and in the model's. Give it the
        # model's opset if that changes nothing, so that the nodes we add follow this rule too.
        with suppress(onnx.defs.SchemaError):
            opsets, used = (opset_of(body), opset_of(self.model)), {*map(op_type, all_nodes(body))}
            if all(len({schema(op, n).since_version for n in opsets}) == 1 for op in used if op):
                for each in body.opset_import:
                    each.version = opsets[1] if each.domain in DOMAINS else each.version
        scope = Scope(body, opset_of(body), caller.folder)
        scope.types.update({each.name: Type.of(each.type) for each in body.value_info})
        for name, outer in zip(body.input, node.input, strict=False):
            scope.bind(name, caller, outer)
        for pair in ((body.input, node.input), (body.output, node.output)):
            for name, outer in zip(*pair, strict=False):
                scope.outer_names[name] = caller.outer_names.get(outer, outer)
        self._read_nodes(scope)
        self.calls[scope] = node
        return scope


def _with_attributes(function: FunctionProto, call: NodeProto) -> FunctionProto:
    """Copy the function, with the attributes of this call filled in."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    if any(each.HasField("g") or each.graphs for each in given.values()):
        raise ValueError("a function takes a graph as an attribute")
    body = FunctionProto()
    body.CopyFrom(function)
    for node in all_nodes(body):
        for at, each in reversed(list(enumerate(node.attribute))):
            if each.ref_attr_name in given:
                name = each.name
                each.CopyFrom(given[each.ref_attr_name])
                each.name = name
            elif each.ref_attr_name:
                del node.attribute[at]
    return body


def _read_plain_node(scope: Scope, node: NodeProto) -> list[Type]:
    """Infer the types of a node's outputs, and compute its result if that is a small constant."""
    op, output = op_type(node), node.output[0]
    if op == "Constant" and (first := node.attribute[0]).name == "value":
        scope.add_constant(output, first.t)
        return []
    if (node.domain, node.op_type) == ("com.microsoft", "FusedConv"):  # added by ONNX Runtime
        kept = [each for each in node.attribute if not each.name.startswith("activation")]
        node = NodeProto(op_type="Conv", input=node.input[:2], output=[output], attribute=kept)
    elif not op:
        return []
    # With dynamic sizes, the library loses the shape in most chains. These two rules recover it.
    target = scope.producer(node.input[-1]) if op == "Reshape" else None
    if target and op_type(target) == "Shape" and not target.attribute:
        return [Type(shape=scope.type(target.input[0]).shape)]
    if node.op_type == "Conv" and (weights := scope.type(node.input[1]).shape):
        scope.update_type(node.input[0], Type(shape=(None,) * len(weights)))
    inferred = infer(node, scope.types, scope.constants, scope.opset)
    values: Mapping[str, Array] = scope.constants
    if op == "Shape" and (source := scope.type(node.input[0])).elements < math.inf:
        values = {node.input[0]: np.broadcast_to(np.float32(0), cast(Any, source.shape))}
    if op in SIZE_OP_TYPES and all(name in values for name in reads(node)):
        with suppress(Exception):
            scope.constants[output] = evaluate(node, values, scope.opset, SMALL)
    return [inferred.get(name, Type()) for name in node.output]


def _control_flow_types(node: NodeProto, scopes: Sequence[Scope]) -> list[Type]:
    """The types of the outputs of an If, a Loop or a Scan, from those of its subgraphs."""
    each = [[scope.type(name) for name in output_names(scope.body)] for scope in scopes]
    if op_type(node) == "If" and len(scopes) == 2:
        return [a if a == b else Type(a.dtype) for a, b in zip(*each, strict=True)]
    if op_type(node) in ("Loop", "Scan"):  # a Loop's body puts its condition first
        return [Type(result.dtype) for result in each[0][-len(node.output) :]]
    return []


def _propagate_data_type(scope: Scope, node: NodeProto) -> None:
    """Copy a known data type to the node's other inputs and outputs that must have the same one.

    This recovers the type after another vendor's operator, where ONNX's inference stops.
    """
    if all(scope.type(name).dtype for name in (*node.input, *node.output) if name):
        return
    with suppress(onnx.defs.SchemaError, TypeError):
        rules = schema(op_type(node), scope.opset)
        formal = [*zip(node.input, rules.inputs), *zip(node.output, rules.outputs)]  # noqa: B905
        pairs = [(name, each.type_str) for name, each in formal if name and each.is_homogeneous]
        known = {kind: dtype for name, kind in pairs if (dtype := scope.type(name).dtype)}
        for name, kind in pairs:
            scope.update_type(name, Type(scope.type(name).dtype or known.get(kind, 0)))

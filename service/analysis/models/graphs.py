"""Reads an ONNX model into scopes, each with the types and small constants of its values.

Types are inferred a node at a time, because the library's pass over a whole model has no limits:
forty nodes that each double a shape would fill the memory.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from service.errors import LimitExceededError
from service.spec.arrays import Array

Node: TypeAlias = Any  # onnx.NodeProto
Body: TypeAlias = Any  # onnx.GraphProto or onnx.FunctionProto
Shape: TypeAlias = tuple[int | str | None, ...]

# Limits on what calls of functions expand to.
MAX_CALLED_NODES, MAX_CALLED_BYTES, MAX_CALL_DEPTH = 250_000, 1 << 30, 100
# Operators that rearrange or pick the elements of their first input, and compute nothing.
MOVES = {"Cast", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose"}
MOVES |= {"Unsqueeze"}
# Operators with which exporters work out sizes and coefficients.
SIZE_OPERATORS = MOVES | {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Reciprocal", "Equal", "Where"}
SIZE_OPERATORS |= {"CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "Shape", "Size"}
_DOMAINS = ("", "ai.onnx")  # two names for ONNX's own operators
_SMALL = 64  # the most elements of a constant that is kept, and the most axes of a shape
_schema = cache(onnx.defs.get_schema)


class Type(NamedTuple):
    dtype: int = 0  # a TensorProto.DataType, with 0 for one that is not known
    shape: Shape | None = None

    @classmethod
    def of(cls, proto: Any) -> "Type":
        tensor = proto.tensor_type
        if not tensor.HasField("shape") or len(tensor.shape.dim) > _SMALL:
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

    def completed(self, other: "Type") -> "Type":
        """This type, with what it lacks taken from the other."""
        shape = other.shape if self.shape is None else self.shape
        if shape and other.shape and len(shape) == len(other.shape):
            pairs = zip(shape, other.shape, strict=True)
            shape = tuple(a if isinstance(a, int) or b is None else b for a, b in pairs)
        return Type(self.dtype or other.dtype, shape)


def load(path: Path) -> Any:
    """Load a ModelProto, without its external weights."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    return model


def serialized(model: Any) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise LimitExceededError(
            "the new model would pass ONNX's limit of 2 GiB; keep its weights in external files"
        ) from None


def operator(node: Node) -> str:
    """The node's type if it is one of ONNX's own, and otherwise an empty string."""
    return node.op_type if node.domain in _DOMAINS else ""


def attributes(node: Node) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def subgraphs(node: Node) -> list[Body]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def all_nodes(body: Body) -> Iterator[Node]:
    for node in body.node:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph)


def reads(node: Node) -> list[str]:
    """The names that a node's subgraphs take from outside, and then the node's own inputs."""
    outer = [name for graph in subgraphs(node) for name in _outer_reads(graph)]
    return [name for name in (*outer, *node.input) if name]


def _outer_reads(graph: Body) -> list[str]:
    own = {each.name for each in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in reads(node)] + output_names(graph)
    return [name for name in used if name not in own]


def output_names(body: Body) -> list[str]:
    return [getattr(each, "name", each) for each in body.output]


def function_key(proto: Any) -> tuple[str, str, str]:
    """What identifies a function, from its FunctionProto or from a node that calls it."""
    return proto.domain, getattr(proto, "op_type", proto.name), proto.overload


def evaluate(node: Node, values: Mapping[str, Array], opset: int, limit: int) -> Array:
    """Run one node with `onnx.reference`, unless its result would pass `limit` elements."""
    inputs = {name: values[name] for name in reads(node)}
    types = {k: Type(helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in inputs.items()}
    if not subgraphs(node) and _infer(node, types, inputs, opset)[node.output[0]].elements > limit:
        raise ValueError(f"a result has more than {limit} elements")
    declared = [[{"name": name} for name in names] for names in (inputs, node.output)]
    graph = onnx.GraphProto(node=[node], input=declared[0], output=declared[1])
    with np.errstate(all="ignore"):
        return np.asarray(ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)[0])


def _infer(
    node: Node, types: Mapping[str, Type], values: Mapping[str, Array], opset: int
) -> dict[str, Type]:
    names = [name for name in node.input if name]
    inferred = onnx.shape_inference.infer_node_outputs(
        _schema(node.op_type, opset),
        node,
        {name: helper.make_tensor_type_proto(*types[name]) for name in names},
        {
            name: numpy_helper.from_array(values[name])
            for name in names
            if name in values and values[name].size <= _SMALL
        },
        opset_imports=[helper.make_opsetid("", opset)],
    )
    return {name: Type.of(each) for name, each in inferred.items()}


class Scope:
    """A graph, or the body of a function as one call sees it."""

    def __init__(self, body: Body, opset: int) -> None:
        self.body, self.opset = body, opset
        self.types: dict[str, Type] = {}
        self.constants: dict[str, Array] = {}  # the small ones
        self.outer_names: dict[str, str] = {}  # the caller's, for a function's inputs and outputs
        self.inner: dict[int, list[Scope]] = {}  # subgraphs and calls, by their node's position
        self.nodes: list[Node] = list(body.node)
        self.reads = [reads(node) for node in self.nodes]
        self.producers = self._producers()
        if any(self.producers.get(n, -1) >= at for at, ns in enumerate(self.reads) for n in ns):
            self._sort()
        self.uses = Counter(name for names in (*self.reads, output_names(body)) for name in names)

    def type(self, name: str) -> Type:
        return self.types.get(name, Type())

    def learn(self, name: str, found: Type) -> None:
        self.types[name] = found.completed(self.type(name))

    def bind(self, name: str, outer: "Scope", outer_name: str) -> None:
        """Make the name stand for a value of the scope around this one."""
        self.learn(name, outer.type(outer_name))
        if outer_name in outer.constants:
            self.constants[name] = outer.constants[outer_name]

    def _producers(self) -> dict[str, int]:
        outputs = [(name, at) for at, node in enumerate(self.nodes) for name in node.output if name]
        if len(producers := dict(outputs)) < len(outputs):
            raise ValueError("two nodes have the same output")
        return producers

    def _sort(self) -> None:
        """Put the nodes in the order of their data flow, which runtimes do not insist on."""
        sources = ([self.producers[n] for n in ns if n in self.producers] for ns in self.reads)
        try:
            order = list(TopologicalSorter(dict(enumerate(sources))).static_order())
        except CycleError:
            raise ValueError("its nodes form a cycle") from None
        self.nodes, self.reads = [self.nodes[i] for i in order], [self.reads[i] for i in order]
        self.producers = self._producers()


class Reader:
    """Works out the scopes of a model. `main` is the outermost."""

    def __init__(self, model: Any, folder: Path) -> None:
        self.model, self.folder = model, folder
        self.functions = {function_key(each): each for each in model.functions}
        self.calls: dict[Scope, Node] = {}  # the node that calls each function's scope
        self._called_bytes = 0
        if self._called_nodes(model.graph, {}, 0) > MAX_CALLED_NODES:
            raise ValueError(f"its functions expand to more than {MAX_CALLED_NODES} nodes")
        self.main = self._graph(Scope(model.graph, _opset(model)))

    def _called_nodes(self, body: Body, known: dict[Any, int], depth: int) -> int:
        if depth > MAX_CALL_DEPTH:
            raise ValueError(f"its functions are nested more than {MAX_CALL_DEPTH} deep")
        total = 0
        for node in all_nodes(body) if self.functions else ():
            if (key := function_key(node)) in self.functions and key not in known:
                known[key] = self._called_nodes(self.functions[key], known, depth + 1)
            total += known.get(key, 0) + (depth > 0)
        return total

    def _graph(self, scope: Scope) -> Scope:
        graph = scope.body
        for each in (*graph.value_info, *graph.output, *graph.input):
            scope.learn(each.name, Type.of(each.type))
        # From IR version 4, an initializer that is an input too is only that input's default.
        defaults = {each.name for each in graph.input} if self.model.ir_version >= 4 else set()
        for tensor in graph.initializer:
            if tensor.name not in defaults:
                self._constant(scope, tensor.name, tensor)
        return self._nodes(scope)

    def _constant(self, scope: Scope, name: str, tensor: Any) -> None:
        scope.learn(name, Type(tensor.data_type, tuple(tensor.dims[: _SMALL + 1])))
        if scope.type(name).elements <= _SMALL and tensor.ByteSize() < 1 << 16:
            copy = onnx.TensorProto()  # reading an external tensor changes it
            copy.CopyFrom(tensor)
            with suppress(Exception):  # its file may be missing
                scope.constants[name] = numpy_helper.to_array(copy, str(self.folder))

    def _nodes(self, scope: Scope) -> Scope:
        for at, node in enumerate(scope.nodes):
            inferred: Sequence[Type] = ()
            if operator(node) in (*SIZE_OPERATORS, "LRN") and not (
                node.output and (node.input or node.op_type == "Constant")
            ):
                raise ValueError(f"a {node.op_type} node lacks its input or its output")
            if function := self.functions.get(function_key(node)):
                scope.inner[at] = [callee := self._call(scope, node, function)]
                inferred = [callee.type(name) for name in function.output]
            elif graphs := subgraphs(node):
                scope.inner[at] = [self._subgraph(scope, node, each) for each in graphs]
                inferred = _results(node, scope.inner[at])
            else:
                with suppress(Exception):  # what the library cannot infer stays unknown
                    inferred = self._plain_node(scope, node)
            for name, each in zip(node.output, inferred, strict=False):
                scope.learn(name, each)
            _share_data_type(scope, node)
        for node in reversed(scope.nodes):
            _share_data_type(scope, node)
        return scope

    def _plain_node(self, scope: Scope, node: Node) -> list[Type]:
        op, output = operator(node), node.output[0]
        if op == "Constant" and (first := node.attribute[0]).name == "value":
            self._constant(scope, output, first.t)
            return []
        if (node.domain, node.op_type) == ("com.microsoft", "FusedConv"):  # ONNX Runtime's
            kept = [each for each in node.attribute if not each.name.startswith("activation")]
            node = onnx.NodeProto(
                op_type="Conv", input=node.input[:2], output=[output], attribute=kept
            )
        elif not op:
            return []
        inferred = _infer(node, scope.types, scope.constants, scope.opset)
        values: Mapping[str, Array] = scope.constants
        if op == "Shape" and (source := scope.type(node.input[0])).elements < math.inf:
            values = {node.input[0]: np.broadcast_to(np.float32(0), cast(Any, source.shape))}
        if op in SIZE_OPERATORS and all(name in values for name in reads(node)):
            with suppress(Exception):
                scope.constants[output] = evaluate(node, values, scope.opset, _SMALL)
        return [inferred.get(name, Type()) for name in node.output]

    def _subgraph(self, parent: Scope, node: Node, graph: Body) -> Scope:
        scope = Scope(graph, parent.opset)
        for name in _outer_reads(graph):
            scope.bind(name, parent, name)
        if operator(node) in ("Loop", "Scan"):  # the sizes may change from one turn to the next
            for inner, outer in zip(reversed(graph.input), reversed(node.input), strict=False):
                scope.types[inner.name] = Type(parent.type(outer).dtype)
        return self._graph(scope)

    def _call(self, caller: Scope, node: Node, function: Any) -> Scope:
        """The scope of a copy of the function, which has this call's attributes filled in."""
        given = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
        if any(each.HasField("g") or each.graphs for each in given.values()):
            raise ValueError("a function takes a graph as an attribute")
        body = onnx.FunctionProto()
        self._copy(function, body)
        for inner in all_nodes(body):
            for at, each in reversed(list(enumerate(inner.attribute))):
                if each.ref_attr_name in given:
                    name = each.name
                    self._copy(given[each.ref_attr_name], each)
                    each.name = name
                elif each.ref_attr_name:
                    del inner.attribute[at]
        # A valid function's operators mean the same in the model's opset, and so must new ones.
        with suppress(onnx.defs.SchemaError):
            opsets, used = (_opset(body), _opset(self.model)), {*map(operator, all_nodes(body))}
            if all(len({_schema(op, n).since_version for n in opsets}) == 1 for op in used if op):
                for each in body.opset_import:
                    each.version = opsets[1] if each.domain in _DOMAINS else each.version
        scope = Scope(body, _opset(body))
        scope.types.update({each.name: Type.of(each.type) for each in body.value_info})
        for name, outer in zip(body.input, node.input, strict=False):
            scope.bind(name, caller, outer)
        for pair in ((body.input, node.input), (body.output, node.output)):
            for name, outer in zip(*pair, strict=False):
                scope.outer_names[name] = caller.outer_names.get(outer, outer)
        self._nodes(scope)
        self.calls[scope] = node
        return scope

    def _copy(self, source: Any, target: Any) -> None:
        self._called_bytes += source.ByteSize()
        if self._called_bytes > MAX_CALLED_BYTES:
            raise ValueError(f"its functions expand to more than {MAX_CALLED_BYTES} bytes")
        target.CopyFrom(source)


def _opset(proto: Any) -> int:
    return max((e.version for e in proto.opset_import if e.domain in _DOMAINS), default=0)


def _results(node: Node, scopes: Sequence[Scope]) -> list[Type]:
    """The types of the outputs of an If, a Loop or a Scan, from those of its subgraphs."""
    each = [[scope.type(name) for name in output_names(scope.body)] for scope in scopes]
    if operator(node) == "If" and len(scopes) == 2:
        return [a if a == b else Type(a.dtype) for a, b in zip(*each, strict=True)]
    if operator(node) in ("Loop", "Scan"):  # a Loop's body puts its condition first
        return [Type(result.dtype) for result in each[0][-len(node.output) :]]
    return []


def _share_data_type(scope: Scope, node: Node) -> None:
    """Give a value the data type of those that the operator needs it to agree with.

    That finds a type behind another vendor's operator, where inference stops.
    """
    if all(scope.type(name).dtype for name in (*node.input, *node.output) if name):
        return
    with suppress(onnx.defs.SchemaError, TypeError):
        schema = _schema(operator(node), scope.opset)
        pairs = [*zip(node.input, schema.inputs), *zip(node.output, schema.outputs)]  # noqa: B905
        pairs = [(name, each.type_str) for name, each in pairs if name and each.is_homogeneous]
        known = {kind: dtype for name, kind in pairs if (dtype := scope.type(name).dtype)}
        for name, kind in pairs:
            scope.learn(name, Type(scope.type(name).dtype or known.get(kind, 0)))

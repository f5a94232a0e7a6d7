"""Puts new nodes in the place of layers, and leaves the rest of an ONNX model as it is.

It edits the protocol buffers themselves. A round trip through `onnx_ir` would drop sparse
initializers, and give names to nodes that have none.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cache
from itertools import count

from onnx import FunctionProto, GraphProto, NodeProto

from service.tools.models.forms import INPUT
from service.tools.models.graphs import FunctionKey, Reader, Scope, function_key
from service.tools.models.nodes import Body, subgraphs
from service.tools.models.onnx import LrnMatch


class Editor:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._new: defaultdict[Scope, dict[int, list[NodeProto]]] = defaultdict(dict)
        bodies: tuple[Body, ...] = (reader.model.graph, *reader.model.functions)
        self._taken = {name for body in bodies for name in _names(body)}
        self._suffixes: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(2))
        # Reuse value names across calls of a function, so that equal rewrites give equal bodies.
        self._value_name = cache(self._unique_name)
        # For each function, the names of its changed versions, by their contents.
        self._versions: defaultdict[FunctionKey, dict[bytes, str]] = defaultdict(dict)

    def replace(self, found: LrnMatch, form: Sequence[NodeProto]) -> None:
        """Record that a copy of `form` will replace the layer. Nothing changes until `apply`."""
        old, nodes, renamed = found.node, deepcopy(form), {INPUT: found.input}
        for node in nodes:
            node.name = renamed[node.output[0]] = self._value_name(
                f"{old.output[0]}/{node.output[0]}"
            )
            node.input[:], node.output[:] = [renamed[name] for name in node.input], [node.name]
        nodes[-1].output[:] = old.output[:1]
        # The layer keeps its name, for --layer and for the user's own tools.
        named_node = next((node for node in nodes if node.op_type == "LRN"), nodes[-1])
        named_node.name, named_node.doc_string = old.name, old.doc_string
        named_node.metadata_props.extend(old.metadata_props)
        self._new[found.scope][found.position] = list(nodes)
        found.scope.uses[found.input] += 1

    def apply(self) -> None:
        changed = set(self._new)
        for scope in (scopes := list(_inner_first(self._reader.main))):
            if any(each in changed for inner in scope.inner.values() for each in inner):
                changed.add(scope)
        calls = self._reader.calls
        needed = {function_key(node) for scope, node in calls.items() if scope not in changed}
        for scope in scopes:
            if scope in self._new:
                self._rebuild(scope)
            if scope in changed and isinstance(scope.body, FunctionProto):
                self._redirect(calls[scope], scope.body, function_key(scope.body) in needed)

    def _rebuild(self, scope: Scope) -> None:
        """Swap the layers, and drop the nodes and constants that only they used."""
        new, body = self._new[scope], scope.body
        nodes: list[NodeProto] = []
        unused = set[str]()
        for at, node in reversed(list(enumerate(scope.nodes))):
            is_dead = not unused.isdisjoint(node.output) and not any(
                scope.uses[name] for name in node.output
            )
            if at in new or is_dead:
                scope.uses.subtract(scope.reads[at])
                unused.update(name for name in scope.reads[at] if not scope.uses[name])
            nodes += reversed(new.get(at, [] if is_dead else [node]))
        del body.node[:]
        body.node.extend(reversed(nodes))
        unused -= {name for node in nodes for name in node.output}
        unused -= {each if isinstance(each, str) else each.name for each in body.input}
        for entries in (body.value_info, getattr(body, "initializer", [])):
            for at in reversed([at for at, each in enumerate(entries) if each.name in unused]):
                del entries[at]

    def _redirect(self, call: NodeProto, body: FunctionProto, keep_original: bool) -> None:
        """Make a call use its changed body. Calls whose bodies came out the same share one."""
        key, text = function_key(call), body.SerializeToString(deterministic=True)
        versions = self._versions[key]
        if text not in versions:
            if versions or keep_original:
                body.name = self._unique_name(body.name)
                # A function must come before its callers, as its original does.
                functions = self._reader.model.functions
                functions.insert([*map(function_key, functions)].index(key) + 1, body)
            else:
                self._reader.functions[key].CopyFrom(body)
            versions[text] = body.name
        call.op_type = versions[text]

    def _unique_name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._suffixes[wanted])}"
        self._taken.add(name)
        return name


def _inner_first(scope: Scope) -> Iterator[Scope]:
    for inner in scope.inner.values():
        for each in inner:
            yield from _inner_first(each)
    yield scope


def _names(body: Body) -> Iterator[str]:
    """Yield every name in the body and its subgraphs: those of graphs, nodes and values."""
    yield body.name
    yield from (each.name for each in body.value_info)
    if isinstance(body, GraphProto):
        yield from (each.name for each in body.input)
        yield from (each.name for each in body.initializer)
        yield from (each.values.name for each in body.sparse_initializer)
    else:
        yield from body.input
    for node in body.node:
        yield from (node.name, *node.input, *node.output)
        for graph in subgraphs(node):
            yield from _names(graph)

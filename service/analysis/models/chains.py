"""Finds chains of plain ONNX operators that have the form of an LRN.

It follows the data flow from each square, and keeps a formula for each value on the way. Only
operators whose effect the formula holds exactly are let through, so a clamp or an epsilon cannot
hide. The formula does not say which elements a window sums: `probes` finds that by running it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from onnx import TensorProto

from service.analysis.models.graphs import (
    MOVES,
    SIZE_OPERATORS,
    Node,
    Scope,
    attributes,
    operator,
    subgraphs,
)

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_TYPES = (*HALF_TYPES, TensorProto.FLOAT, TensorProto.DOUBLE)

_MAX_NODES = 400  # in one chain, beside its constants
_ARITHMETIC = ("Add", "Sum", "Mul", "Div", "Pow")
_ROOTS = {"Sqrt": 0.5, "Reciprocal": -1.0}
# A chain with one of these, from any domain, is not an LRN. It is followed to tell the user why.
_CONVERSIONS = dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], "it is quantized inside")
_CONVERSIONS["ReorderOutput"] = "it is in ONNX Runtime's blocked layout; rewrite before optimising"
_SPOILERS = _CONVERSIONS | dict.fromkeys(["Clip", "Max", "Min"], "it clamps a value")
_OTHER_FORMULA = "its formula is not quite an LRN's"


class Formula(NamedTuple):
    """(bias + alpha * the mean of `size` squares from the value `source`) ** power."""

    source: str
    size: int = 1
    alpha: float = 1.0
    bias: float = 0.0
    power: float = 1.0
    windowed: bool = False  # whether it has been through a Pad or a pool
    flaw: str = ""  # why it is not an LRN. The numbers then mean nothing

    def spoilt(self, flaw: str = _OTHER_FORMULA) -> "Formula":
        return self._replace(flaw=self.flaw or flaw)

    def times(self, factor: float) -> "Formula":
        inside = math.pow(factor, 1 / self.power)
        return self._replace(alpha=self.alpha * inside, bias=self.bias * inside)

    def raised(self, power: float) -> "Formula":
        # A root of an even power is an absolute value.
        return self._replace(power=self.power * power) if self.power % 2 else self.spoilt()

    def product(self, other: "Formula") -> "Formula":
        if self._replace(power=0) != other._replace(power=0):
            return self.spoilt(other.flaw or _OTHER_FORMULA)
        return self._replace(power=self.power + other.power)

    def plus(self, other: "Formula") -> "Formula":
        alike = math.isclose(self.alpha / self.size, other.alpha / other.size, rel_tol=1e-12)
        if not (alike and self.source == other.source and self.power == other.power == 1):
            return self.spoilt(other.flaw or _OTHER_FORMULA)
        sums = (self.size + other.size, self.alpha + other.alpha, self.bias + other.bias)
        windowed, flaw = self.windowed or other.windowed, self.flaw or other.flaw
        return Formula(self.source, *sums, 1, windowed, flaw)


class Chain(NamedTuple):
    """Nodes that compute `input` times `formula`."""

    input: str
    formula: Formula
    nodes: list[int]  # positions in the scope; the last node gives the result
    shared: bool = False  # whether other nodes use its inner values


class Finder:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.formulas: dict[str, Formula] = {}
        self.results: dict[str, tuple[str, Formula]] = {}  # values equal to input * formula
        self.casts = {node.input[0]: node for node in scope.nodes if operator(node) == "Cast"}
        # A Shape whose result is known does not need its input's values.
        self.uses = scope.uses - Counter(
            node.input[0]
            for node in scope.nodes
            if operator(node) == "Shape" and any(name in scope.constants for name in node.output)
        )

    def chains(self) -> Iterator[Chain]:
        for node, names in zip(self.scope.nodes, self.scope.reads, strict=True):
            if not (names and node.output):
                continue
            if result := self._result(node):
                self.results[node.output[0]] = result
            elif formula := self._formula(node, names):
                self.formulas[node.output[0]] = formula
        for output, (x, formula) in self.results.items():
            yield self._chain(*self._with_casts(x, output), formula)

    def _result(self, node: Node) -> tuple[str, Formula] | None:
        """Return (input, formula) if the node multiplies or divides an input by a formula."""
        op = operator(node)
        if op not in ("Mul", "Div") or len(node.input) != 2:
            return None
        for left, right in (node.input, node.input[::-1])[: 2 if op == "Mul" else 1]:
            if not (formula := self.formulas.get(right)) or not formula.windowed:
                continue
            formula = formula._replace(power=formula.power * (1 if op == "Mul" else -1))
            sources = self._sources(formula.source)
            if x := next((name for name in self._sources(left) if name in sources), None):
                return x, formula
            if left in self.results and self.results[left][1].source == formula.source:
                x, earlier = self.results.pop(left)  # it was only the first of two divisions
                return x, earlier.product(formula)
        return None

    def _sources(self, name: str) -> list[str]:
        """Trace a value back through copies, casts and views. The list starts with `name`."""
        names = [name]
        while len(names) < 8 and (at := self.scope.producers.get(names[-1])) is not None:
            node = self.scope.nodes[at]
            if operator(node) not in MOVES and node.op_type not in _CONVERSIONS:
                break
            names += self.scope.reads[at][:1]
        return names

    def _scalar(self, name: str) -> float | None:
        value = self.scope.constants.get(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def _formula(self, node: Node, names: list[str]) -> Formula | None:
        op, first = operator(node), self.formulas.get(names[0])
        is_sum = first and first.windowed and first.power == 1 and not first.flaw
        if (op == "Mul" and names[0] == names[-1]) or (
            op == "Pow" and not is_sum and self._scalar(names[-1]) == 2
        ):
            return Formula(names[0])
        if op in _ARITHMETIC:
            return self._arithmetic(op, names)
        if not first or op in MOVES or (op == "If" and _only_squeezes(node)):
            return first
        if op in _ROOTS:
            return first.raised(_ROOTS[op])
        if node.op_type in _SPOILERS:
            return first.spoilt(_SPOILERS[node.op_type])
        if op not in ("Pad", "AveragePool"):
            return None
        given, padding = attributes(node), [*node.input, "", ""][2]
        size = first.size * math.prod(given.get("kernel_shape", []))
        first = first._replace(size=max(size, 1), windowed=True)
        if given.get("value") or (padding and self._scalar(padding) != 0):
            return first.spoilt("it pads with something other than zero")
        return first if first.power == 1 and first.bias == 0 else first.spoilt()

    def _arithmetic(self, op: str, names: list[str]) -> Formula | None:
        if not (formulas := [self.formulas[name] for name in names if name in self.formulas]):
            return None
        formula, *others = formulas
        if len(formulas) == len(names) and op in ("Add", "Sum"):
            for other in others:
                formula = formula.plus(other)
            return formula
        if len(formulas) == len(names) == 2 and op == "Mul":
            return formula.product(others[0])
        comes_first = names[0] in self.formulas
        number = self._scalar(names[-1 if comes_first else 0]) if len(names) == 2 else None
        if number is None:
            return formula.spoilt("a coefficient is not a single constant")
        try:
            if op in ("Add", "Sum") and formula.power == 1:
                return formula._replace(bias=formula.bias + number)
            if op == "Mul":
                return formula.times(number)
            if op == "Div" and comes_first:
                return formula.times(1 / number)
            if op == "Div":
                return formula.raised(-1).times(number)
        except (ArithmeticError, ValueError):
            return formula.spoilt()
        return formula.raised(number) if op == "Pow" and comes_first else formula.spoilt()

    def _with_casts(self, x: str, output: str) -> tuple[str, str]:
        """Extend a chain's input and output over any casts from a 16-bit type and back."""
        scope = self.scope
        if scope.uses[output] == 1 and (cast := self.casts.get(output)):
            dtype = attributes(cast).get("to")
            for source in self._sources(x)[:2] if dtype in HALF_TYPES else ():
                if scope.type(source).dtype == dtype:
                    return source, cast.output[0]
        return x, output

    def _chain(self, x: str, output: str, formula: Formula) -> Chain:
        """Collect the nodes between the input and the output, with those that give them sizes."""
        scope, last = self.scope, self.scope.producers[output]
        found, names = set[int](), [output]
        while names and not formula.flaw:
            if (name := names.pop()) == x or name in scope.constants:
                continue
            if (at := scope.producers.get(name)) is None or len(found) > _MAX_NODES:
                formula = formula.spoilt("it depends on more than its input and constants")
            elif at not in found:
                found.add(at)
                names += [] if operator(scope.nodes[at]) == "Shape" else scope.reads[at]
        nodes, data, dtype = sorted(found | {last}), {x}, scope.type(x).dtype
        for at in nodes:
            node, names = scope.nodes[at], scope.reads[at]
            op = operator(node)
            if op == "Shape" or data.isdisjoint(names):
                formula = formula if op in SIZE_OPERATORS else formula.spoilt()
                continue
            data.add(node.output[0])
            if op not in _ARITHMETIC and not data.isdisjoint(set(names) - {names[0]}):
                formula = formula.spoilt()
            wider = FLOAT_TYPES[2 if dtype in HALF_TYPES else 3 :]
            if op == "Cast" and attributes(node).get("to") not in (dtype, *wider):
                formula = formula.spoilt("it rounds to a narrower type inside")
        if scope.type(output).dtype != dtype:
            formula = formula.spoilt("its output has another type than its input")
        inside = Counter(name for at in nodes for name in scope.reads[at])
        inner = data - {output, *self._sources(formula.source), x}
        return Chain(x, formula, nodes, any(self.uses[name] > inside[name] for name in inner))


def _only_squeezes(node: Node) -> bool:
    """Whether the node is the If that PyTorch's older exporter writes for `squeeze`."""
    inner = {operator(each) for graph in subgraphs(node) for each in graph.node}
    return inner <= {"Constant", "Identity", "Squeeze"}

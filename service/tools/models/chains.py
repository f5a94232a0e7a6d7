"""Finds chains of plain ONNX operators that have the form of an LRN:

    y = x / (bias + alpha * the mean of a window of x * x) ** beta

It follows the data flow from each square, and keeps a formula for each value on the way. It accepts
only operators whose effect the formula describes exactly, so it cannot overlook a clamp or an
epsilon. The formula does not say which elements a window sums: `probes` runs the chain to find out.
"""

import math
from collections import Counter
from collections.abc import Iterator, Set
from typing import NamedTuple

from onnx import NodeProto

from service.tools.models.graphs import Scope
from service.tools.models.nodes import (
    FLOAT_TYPES,
    HALF_TYPES,
    MOVE_OP_TYPES,
    SIZE_OP_TYPES,
    attributes,
    op_type,
    subgraphs,
)

_MAX_NODES = 400  # in one chain, not counting its constants
_MAX_SOURCES = 8  # how far a value is traced back
_ARITHMETIC = ("Add", "Sum", "Mul", "Div", "Pow")
_EXPONENTS = {"Sqrt": 0.5, "Reciprocal": -1.0}
# A chain with one of these, from any domain, is not an LRN. We follow it anyway, to say why not.
_CONVERSIONS = dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], "it is quantized inside")
_CONVERSIONS["ReorderOutput"] = "it is in ONNX Runtime's blocked layout; rewrite before optimising"
_FLAW_BY_OP_TYPE = _CONVERSIONS | dict.fromkeys(["Clip", "Max", "Min"], "it clamps a value")
_OTHER_FORMULA = "its formula is not quite an LRN's"
_OTHER_PADDING = "it pads with something other than zero"
_OVERRIDABLE = "its constants are also inputs of the model, so a caller could override them"


class Formula(NamedTuple):
    """(bias + alpha * the mean of `size` squares from the value `source`) ** power."""

    source: str
    size: int = 1
    alpha: float = 1.0
    bias: float = 0.0
    power: float = 1.0
    windowed: bool = False  # whether it has been padded or pooled
    spatial: bool = False  # whether its pool spans more than one axis
    flaw: str = ""  # why it is not an LRN. The numbers then mean nothing

    def with_flaw(self, flaw: str = _OTHER_FORMULA) -> "Formula":
        return self._replace(flaw=self.flaw or flaw)

    def times(self, factor: float) -> "Formula":
        inside = math.pow(factor, 1 / self.power)
        return self._replace(alpha=self.alpha * inside, bias=self.bias * inside)

    def raised(self, power: float) -> "Formula":
        # Refuse to raise an even power again, since its root would be an absolute value.
        return self._replace(power=self.power * power) if self.power % 2 else self.with_flaw()

    def product(self, other: "Formula") -> "Formula":
        if self._replace(power=0) != other._replace(power=0):
            return self.with_flaw(other.flaw or _OTHER_FORMULA)
        return self._replace(power=self.power + other.power)

    def plus(self, other: "Formula") -> "Formula":
        alike = math.isclose(self.alpha / self.size, other.alpha / other.size, rel_tol=1e-12)
        if not (alike and self.source == other.source and self.power == other.power == 1):
            return self.with_flaw(other.flaw or _OTHER_FORMULA)
        return self._replace(
            size=self.size + other.size,
            alpha=self.alpha + other.alpha,
            bias=self.bias + other.bias,
            windowed=self.windowed or other.windowed,
            flaw=self.flaw or other.flaw,
        )

    def windowed_by(self, kernel_shape: list[int]) -> "Formula":
        """Pool the value, or only pad it if the shape is empty. It must be a sum of squares."""
        size = max(self.size * math.prod(kernel_shape), 1)
        spatial = self.spatial or sum(length > 1 for length in kernel_shape) > 1
        result = self._replace(size=size, windowed=True, spatial=spatial)
        return result if self.power == 1 and self.bias == 0 else result.with_flaw()


class Chain(NamedTuple):
    """Nodes that compute `input` times `formula`."""

    input: str
    formula: Formula
    nodes: list[int]  # positions in the scope; the last node gives the result
    shared: bool  # whether other nodes use its inner values
    zeros: Set[str]  # the values in the scope that a Concat pads with


class Finder:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.formulas: dict[str, Formula] = {}
        self.results: dict[str, tuple[str, Formula]] = {}  # values equal to input * formula
        self.zeros: set[str] = set()  # the values that a Concat pads with
        self.casts = {node.input[0]: node for node in scope.nodes if op_type(node) == "Cast"}
        # A Shape node whose result is already known does not count as a use of its input.
        self.uses = scope.uses - Counter(
            node.input[0]
            for node in scope.nodes
            if op_type(node) == "Shape" and any(name in scope.constants for name in node.output)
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
            factor = self._sources(formula.source)[x]
            formula = formula._replace(alpha=formula.alpha * factor * factor)
            yield self._chain(*self._with_casts(x, output), formula)

    def _result(self, node: NodeProto) -> tuple[str, Formula] | None:
        """Return (input, formula) if the node multiplies or divides an input by a formula."""
        op = op_type(node)
        if op not in ("Mul", "Div") or len(node.input) != 2:
            return None
        for left, right in (node.input, node.input[::-1])[: 2 if op == "Mul" else 1]:
            if not (formula := self.formulas.get(right)) or not formula.windowed:
                continue
            formula = formula._replace(power=formula.power * (1 if op == "Mul" else -1))
            squared = self._sources(formula.source)
            for name, factor in self._sources(left).items():
                if name in squared and factor == 1:
                    return name, formula
            if left in self.results and self.results[left][1].source == formula.source:
                x, earlier = self.results.pop(left)  # it was only the first of two divisions
                return x, earlier.product(formula)
        return None

    def _sources(self, name: str) -> dict[str, float]:
        """Trace a value back through copies, casts, views and constant factors.

        Each source maps to the factor that turns it into the value. The first is the value itself.
        """
        sources, factor = {name: 1.0}, 1.0
        while len(sources) < _MAX_SOURCES and (node := self.scope.producer(name)):
            op, left, right = op_type(node), *[*node.input, "", ""][:2]
            if op in MOVE_OP_TYPES or node.op_type in _CONVERSIONS:
                name = left
            elif op == "Mul" and (number := self._scalar(left)) is not None:
                name, factor = right, factor * number
            elif op == "Mul" and (number := self._scalar(right)) is not None:
                name, factor = left, factor * number
            else:
                break
            sources[name] = factor
        return sources

    def _scalar(self, name: str) -> float | None:
        value = self.scope.constants.get(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def _formula(self, node: NodeProto, names: list[str]) -> Formula | None:
        op, first = op_type(node), self.formulas.get(names[0])
        is_sum = first and first.windowed and first.power == 1 and not first.flaw
        if (op == "Mul" and names[0] == names[-1]) or (
            op == "Pow" and not is_sum and self._scalar(names[-1]) == 2
        ):
            return Formula(names[0])
        if op in _ARITHMETIC:
            return self._arithmetic(op, names)
        if op == "Concat":
            return self._concatenated(names)
        if not first or op in MOVE_OP_TYPES or (op == "If" and _only_squeezes(node)):
            return first
        if op in _EXPONENTS:
            return first.raised(_EXPONENTS[op])
        if node.op_type in _FLAW_BY_OP_TYPE:
            return first.with_flaw(_FLAW_BY_OP_TYPE[node.op_type])
        if op not in ("Pad", "AveragePool"):
            return None
        given, padding = attributes(node), [*node.input, "", ""][2]
        if padding in self.scope.overridable:
            first = first.with_flaw(_OVERRIDABLE)
        if given.get("value") or (padding and self._scalar(padding) != 0):
            first = first.with_flaw(_OTHER_PADDING)
        return first.windowed_by(given.get("kernel_shape", []))

    def _concatenated(self, names: list[str]) -> Formula | None:
        """A Concat of one formula with zeros is a way to pad it."""
        formulas = [self.formulas[name] for name in names if name in self.formulas]
        if len(formulas) != 1:
            return None
        formula = formulas[0].windowed_by([])
        padding = {name for name in names if name not in self.formulas}
        if not all(name in self.zeros or self.scope.is_zeros(name) for name in padding):
            return formula.with_flaw(_OTHER_PADDING)
        self.zeros |= padding
        return formula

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
        if not self.scope.overridable.isdisjoint(names):
            return formula.with_flaw(_OVERRIDABLE)
        comes_first = names[0] in self.formulas
        number = self._scalar(names[-1 if comes_first else 0]) if len(names) == 2 else None
        if number is None:
            return formula.with_flaw("a coefficient is not a single constant")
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
            return formula.with_flaw()
        return formula.raised(number) if op == "Pow" and comes_first else formula.with_flaw()

    def _with_casts(self, x: str, output: str) -> tuple[str, str]:
        """Extend a chain to include a cast from a 16-bit type before it and a cast back after."""
        scope = self.scope
        if scope.uses[output] == 1 and (cast := self.casts.get(output)):
            dtype, before = attributes(cast).get("to"), scope.producer(x)
            sources = [x, before.input[0]] if before and op_type(before) == "Cast" else [x]
            for source in sources if dtype in HALF_TYPES else ():
                if scope.type(source).dtype == dtype:
                    return source, cast.output[0]
        return x, output

    def _chain(self, x: str, output: str, formula: Formula) -> Chain:
        scope = self.scope
        if formula.flaw:
            return Chain(x, formula, [scope.producers[output]], False, self.zeros)
        nodes, flaw = self._nodes_between(x, output)
        data = {x}  # the values that depend on the input's elements, and not only on its sizes
        for at in nodes:
            node = scope.nodes[at]
            if op_type(node) != "Shape" and not data.isdisjoint(scope.reads[at]):
                flaw = flaw or self._flaw_of_step(node, scope.reads[at], data, scope.type(x).dtype)
                data.add(node.output[0])
            elif op_type(node) not in SIZE_OP_TYPES:
                flaw = flaw or _OTHER_FORMULA
        if scope.type(output).dtype != scope.type(x).dtype:
            flaw = flaw or "its output has another type than its input"
        inside = Counter(name for at in nodes for name in scope.reads[at])
        inner = data - {output, x, *self._sources(formula.source)}
        shared = any(self.uses[name] > inside[name] for name in inner)
        return Chain(x, formula._replace(flaw=flaw), nodes, shared, self.zeros)

    def _nodes_between(self, x: str, output: str) -> tuple[list[int], str]:
        """Return a chain's nodes, including those that compute sizes for it, and any flaw."""
        scope = self.scope
        found, names = set[int](), [output]
        while names:
            name = names.pop()
            is_fixed_padding = name in self.zeros and scope.type(name).elements < math.inf
            if name == x or name in scope.constants or is_fixed_padding:
                continue
            if name in scope.overridable:
                return sorted(found), _OVERRIDABLE
            if (at := scope.producers.get(name)) is None or len(found) > _MAX_NODES:
                return sorted(found), "it depends on more than its input and constants"
            if at not in found:
                found.add(at)
                names += [] if op_type(scope.nodes[at]) == "Shape" else scope.reads[at]
        return sorted(found), ""

    def _flaw_of_step(self, node: NodeProto, names: list[str], data: set[str], dtype: int) -> str:
        """Name what is wrong with one node, if the trial run in `probes` could miss it.

        The trial runs in float64, which hides rounding. It also runs on a small tensor, from which
        a crop may remove nothing.
        """
        op = op_type(node)
        if op not in (*_ARITHMETIC, "Concat") and not data.isdisjoint(set(names) - {names[0]}):
            return _OTHER_FORMULA
        wider = FLOAT_TYPES[2 if dtype in HALF_TYPES else 3 :]
        if op == "Cast" and attributes(node).get("to") not in (dtype, *wider):
            return "it rounds to a narrower type inside"
        # A constant crop of the divisor needs no check: its shape would no longer match x's.
        if op in ("Slice", "Gather") and names[0] not in self.formulas:
            return "it crops its input"
        if op == "Slice" and not all(name in self.scope.constants for name in names[1:]):
            axes = [*node.input, ""][3]
            if self._scalar(axes) != 1:
                return "it crops an axis other than the channels"
        return ""


def _only_squeezes(node: NodeProto) -> bool:
    """Whether the node is the If that PyTorch's older exporter writes for `squeeze`."""
    inner = {op_type(each) for graph in subgraphs(node) for each in graph.node}
    return inner <= {"Constant", "Identity", "Squeeze"}

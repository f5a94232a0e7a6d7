"""Runs chains and new layers with `onnx.reference`, on seeded data, against the reference."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from onnx import helper

from service.analysis.comparison import Case, Tolerance
from service.analysis.models.chains import FLOAT_TYPES, Chain
from service.analysis.models.graphs import Node, Scope, Shape, attributes, evaluate, reads
from service.spec.arrays import Array
from service.spec.parameters import Parameters

Step = Callable[[Node, Mapping[str, Array]], Array]

_MAX_ELEMENTS = 1 << 23  # of any tensor in a run
_MAX_POOLED = 1 << 30  # elements times the size of a pool's window
_CHAIN_RTOL = 1e-9  # a chain is run in float64
# A size that PyTorch's exporter gives in terms of others, such as "(s16 - 11)//4 + 1".
_EXPRESSION = re.compile(r"(?=.*[-+*/])(?!.*\*\*)[\w ()+*/,-]{1,200}")


class UnconfirmedError(Exception):
    """A layer must be left as it is. The message says why."""


def confirm(scope: Scope, chain: Chain) -> Parameters:
    """Run the chain, and return the parameters of the LRN across channels that it computes."""
    formula = chain.formula
    if formula.flaw:
        raise UnconfirmedError(formula.flaw)
    ahead = Parameters(formula.size, formula.alpha, -formula.power, formula.bias)
    fitting = [ahead, ahead._replace(even_window="BEHIND")][: 2 - formula.size % 2]
    shape = scope.type(chain.input).shape
    runs, failure = 0, None
    # Where the rank is not known, the chain must be right for each that it can run with.
    for dims in [shape] if shape else [(None,) * rank for rank in (3, 4, 5)]:
        try:
            for trial in range(1 if all(isinstance(size, int) for size in dims) else 2):
                fitting = _fitting(scope, chain, dims, trial, fitting)
            runs += 1
        except UnconfirmedError:
            raise
        except Exception as error:  # the reference implementation raises all sorts of things
            failure = str(error).strip().partition("\n")[0][:100]
    if not runs:
        raise UnconfirmedError(f"it could not be run: {failure}")
    return fitting[0]


def _fitting(
    scope: Scope, chain: Chain, dims: Shape, trial: int, candidates: list[Parameters]
) -> list[Parameters]:
    """Keep the candidates that give the chain's result. `trial` picks its dynamic sizes."""
    nodes = [scope.nodes[at] for at in chain.nodes]
    names = {name for at in chain.nodes for name in scope.reads[at]}
    values = {name: _widened(scope.constants[name]) for name in names if name in scope.constants}
    # An exporter may take the sizes from the Shape of an earlier tensor.
    others = sorted(names - {chain.input, *values, *(node.output[0] for node in nodes)})
    shapes = [dims, *(scope.type(name).shape or () for name in others)]
    full, *sizes = _sizes(shapes, chain.formula.size, trial)
    for name, shape in zip(others, sizes, strict=True):
        values[name] = np.broadcast_to(np.float64(0), shape)

    def fitting(shape: list[int]) -> list[Parameters]:
        x = _seeded(shape, candidates[0], np.float64)
        step = partial(_in_float64, opset=scope.opset, full=full, small=shape)
        y = _run(nodes, values | {chain.input: x}, step)
        return [each for each in candidates if _error(x, y, each) <= _CHAIN_RTOL]

    # A small tensor will do for most chains. For the others, the model's own sizes are tried.
    small = [size if axis == 1 else min(size, 2 + axis + trial) for axis, size in enumerate(full)]
    with suppress(Exception):
        if found := fitting(small):
            return found
    if found := fitting(full):
        return found
    raise UnconfirmedError("it does not compute an LRN across channels")


def _sizes(shapes: Sequence[Shape], window: int, trial: int) -> list[list[int]]:
    """The shapes, with a number for each dynamic size. The first is that of the chain's input."""
    texts = [size for shape in shapes for size in shape if isinstance(size, str)]
    formulas = [text for text in texts if _EXPRESSION.fullmatch(text)] if len(shapes) > 1 else []
    # The sizes in those formulas must be large enough to outlast a network's strides.
    symbols = dict.fromkeys(re.findall(r"[A-Za-z_]\w*", " ".join(formulas)))
    chosen = {name: 160 + 32 * trial + 17 * at for at, name in enumerate(symbols)}
    for text in formulas:
        from onnx_ir import SymbolicDim  # it loads SymPy, which takes a second

        with suppress(ValueError):
            if isinstance(size := SymbolicDim(text).evaluate(chosen), int):
                chosen[text] = size

    def number(axis: int, size: int | str | None) -> int:
        fresh = window + 2 + trial if axis == 1 else 2 + axis + trial
        return chosen.setdefault(size, fresh) if isinstance(size, str) else size or fresh

    return [[number(axis, size) for axis, size in enumerate(shape)] for shape in shapes]


def layer_error(
    nodes: Sequence[Node], x: str, dtype: int, shape: Sequence[int], opset: int, wanted: Parameters
) -> float:
    """The largest relative error of the nodes, which take `x` and compute in their own types."""
    values = {x: _seeded(shape, wanted, helper.tensor_dtype_to_np_dtype(dtype))}
    step = partial(evaluate, opset=opset, limit=_MAX_ELEMENTS)
    return _error(values[x], _run(nodes, values, step), wanted)


def _run(nodes: Sequence[Node], given: Mapping[str, Array], step: Step) -> Array:
    """Run the nodes and return the last result. Each value is dropped after its last use."""
    values, waiting = dict(given), Counter(name for node in nodes for name in reads(node))
    for node in nodes:
        values[node.output[0]] = result = step(node, values)
        waiting.subtract(reads(node))
        values = {name: value for name, value in values.items() if waiting[name]}
    return result


def _in_float64(
    node: Node, values: Mapping[str, Array], opset: int, full: Sequence[int], small: Sequence[int]
) -> Array:
    """Run a node of a chain without rounding, for an input that is `small` in place of `full`."""
    given, inputs = attributes(node), [values[name] for name in reads(node)]
    if inputs and inputs[0].dtype == np.float64:
        if node.op_type == "Cast" and given["to"] in FLOAT_TYPES:
            return inputs[0]
        if node.op_type == "Reshape":
            values = {**values, node.input[1]: _resized(inputs[1], full, small)}
        if inputs[0].size * math.prod(given.get("kernel_shape", [])) > _MAX_POOLED:
            raise ValueError("its pool is too large")
    return _widened(evaluate(node, values, opset, _MAX_ELEMENTS))


def _resized(target: Array, full: Sequence[int], small: Sequence[int]) -> Array:
    """Adapt a Reshape's target to the small tensor, if it only groups the full one's axes."""
    ends = dict(zip(*(accumulate([1, *each], operator.mul) for each in (full, small)), strict=True))
    rest = math.prod(full) // (abs(math.prod(target.tolist())) or 1)
    sizes = [rest if size == -1 else size for size in target.tolist()]
    products = [ends.get(each, 0) for each in accumulate([1, *sizes], operator.mul)]
    if not all(products) or products[-1] != math.prod(small):
        return target
    return np.array(products[1:]) // np.array(products[:-1])


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if "float" in array.dtype.name else array


def _seeded(shape: Sequence[int], parameters: Parameters, dtype: Any) -> Array:
    """Make inputs large enough for the window to matter, with a moderate, positive divisor."""
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"its input has more than {_MAX_ELEMENTS} elements")
    size, alpha, _, bias = parameters[:4]
    if alpha < 0:
        scale = math.sqrt(abs(bias / alpha)) / 2
    else:
        scale = math.sqrt(size * max(bias, -16 * bias, 1) / (alpha or 1))
    reach = 1e4 if dtype == np.float16 else 1e18
    rng = np.random.default_rng(0)
    values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return (values * min(max(scale, 1 / reach), reach)).astype(dtype)


def _error(x: Array, y: Array, parameters: Parameters) -> float:
    """The largest relative error. It is infinite if no result is finite and nonzero."""
    if y.shape != x.shape or y.dtype != x.dtype or not np.any(np.isfinite(y) & (y != 0)):
        return math.inf
    x, y = (each.reshape(*x.shape[:2], 1, -1) for each in (x, y))
    case = Case([x.astype(np.float64)], y, parameters, Tolerance.of([y], atol=0))
    return case.compare().worst.error

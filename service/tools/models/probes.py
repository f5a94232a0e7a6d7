"""Runs chains and new layers on seeded data, and compares them with the operator in float64."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, helper

from service.spec.arrays import Array
from service.spec.parameters import Parameters
from service.tools.compare.comparison import Case, Tolerance
from service.tools.models.chains import Chain, Formula
from service.tools.models.graphs import Scope
from service.tools.models.nodes import FLOAT_TYPES, Shape, attributes, evaluate, reads

Step = Callable[[NodeProto, Mapping[str, Array]], Array]

_MAX_ELEMENTS = 1 << 23  # of any tensor in a run
_CHAIN_RTOL = 1e-9  # a chain is run in float64
# A size that PyTorch's exporter gives in terms of others, such as "(s16 - 11)//4 + 1".
_EXPRESSION = re.compile(r"(?=.*[-+*/])(?!.*\*\*)[\w ()+*/,-]{1,200}")


class UnconfirmedError(Exception):
    """A layer must be left as it is. The message says why."""


def confirm(scope: Scope, chain: Chain) -> Parameters:
    """Run the chain, and return the parameters of the LRN that it computes."""
    if chain.formula.flaw:
        raise UnconfirmedError(chain.formula.flaw)
    fitting = _candidates(chain.formula)
    shape = scope.type(chain.input).shape
    runs, failure = 0, None
    # If the rank is unknown, the chain must be right for every rank that it can run with.
    for dims in [shape] if shape else [(None,) * rank for rank in (3, 4, 5)]:
        try:
            # Two trials have different sizes, so that no step can suit one by chance.
            for trial in range(2):
                fitting = _matching_candidates(scope, chain, dims, trial, fitting)
            runs += 1
        except UnconfirmedError:
            raise
        except Exception as error:  # the reference implementation raises all sorts of things
            failure = str(error).strip().partition("\n")[0][:100]
    if not runs:
        raise UnconfirmedError(f"it could not be run: {failure}")
    return fitting[0]


def layer_error(
    nodes: Sequence[NodeProto],
    x: str,
    dtype: int,
    shape: Sequence[int],
    opset: int,
    wanted: Parameters,
) -> float:
    """The largest relative error of the nodes, which take `x` and compute in their own types."""
    values = {x: _seeded_input(shape, wanted, helper.tensor_dtype_to_np_dtype(dtype))}
    step = partial(evaluate, opset=opset, limit=_MAX_ELEMENTS)
    return _error(values[x], _run(nodes, values, step), wanted)


def _candidates(formula: Formula) -> list[Parameters]:
    """The LRNs that have this formula. An even window's extra element may be on either side."""
    size, alpha = formula.size, formula.alpha
    if formula.spatial:  # the formula divides Alpha by the window's area, and an LRN by its side
        size = math.isqrt(size)
        alpha /= size
    ahead = Parameters(size, alpha, -formula.power, formula.bias, not formula.spatial)
    return [ahead] if size % 2 else [ahead, ahead._replace(even_window="BEHIND")]


def _matching_candidates(
    scope: Scope, chain: Chain, dims: Shape, trial: int, candidates: list[Parameters]
) -> list[Parameters]:
    """Keep the candidates that give the chain's result."""
    nodes, first = [scope.nodes[at] for at in chain.nodes], candidates[0]
    names = {name for at in chain.nodes for name in scope.reads[at]}
    values = {name: _widened(scope.constants[name]) for name in names if name in scope.constants}
    # The chain's other inputs are zeros for padding, and tensors of which it reads only the shape.
    others = sorted(names - {chain.input, *values, *(node.output[0] for node in nodes)})

    def trial_size(axis: int) -> int:
        """A size that differs from the other axes', and is longer than a window along it."""
        return (first.local_size if axis in first.windowed_axes else 1) + 1 + axis + trial

    full, *shapes = _concrete_shapes(
        [dims, *(scope.type(name).shape or () for name in others)], trial_size
    )
    for name, shape in zip(others, shapes, strict=True):
        values[name] = np.broadcast_to(np.float64(0), shape)

    def fitting(shape: list[int]) -> list[Parameters]:
        x = _seeded_input(shape, first, np.float64)
        step = _ChainRunner(chain, scope.opset, full, shape)
        y = _run(nodes, values | {chain.input: x}, step.run)
        return [each for each in candidates if _error(x, y, each) <= _CHAIN_RTOL]

    small = [size if axis == 1 else min(size, trial_size(axis)) for axis, size in enumerate(full)]
    try:
        found = fitting(small)
    except Exception:  # some chains run only at the model's own sizes
        found = fitting(full)
    if not found:
        raise UnconfirmedError("it does not compute an LRN across channels or within one")
    return found


def _concrete_shapes(shapes: Sequence[Shape], trial_size: Callable[[int], int]) -> list[list[int]]:
    """The shapes, with a number for each dynamic size. The first is that of the chain's input."""
    texts = [size for shape in shapes for size in shape if isinstance(size, str)]
    formulas = [text for text in texts if _EXPRESSION.fullmatch(text)] if len(shapes) > 1 else []
    # Give the symbols large values, so that the sizes stay positive after a network's strides.
    symbols = dict.fromkeys(re.findall(r"[A-Za-z_]\w*", " ".join(formulas)))
    chosen = {name: 96 + 32 * trial_size(0) + 17 * at for at, name in enumerate(symbols)}
    for text in formulas:
        from onnx_ir import SymbolicDim  # it loads SymPy, which is slow

        with suppress(ValueError):
            if isinstance(size := SymbolicDim(text).evaluate(chosen), int):
                chosen[text] = size

    def number(axis: int, size: int | str | None) -> int:
        fresh = trial_size(axis)
        return chosen.setdefault(size, fresh) if isinstance(size, str) else size or fresh

    return [[number(axis, size) for axis, size in enumerate(shape)] for shape in shapes]


def _run(nodes: Sequence[NodeProto], given: Mapping[str, Array], step: Step) -> Array:
    """Run the nodes and return the last result. Each value is dropped after its last use."""
    values, waiting = dict(given), Counter(name for node in nodes for name in reads(node))
    for node in nodes:
        values[node.output[0]] = result = step(node, values)
        waiting.subtract(reads(node))
        values = {name: value for name, value in values.items() if waiting[name]}
    return result


class _ChainRunner(NamedTuple):
    """Runs a chain's nodes in float64, on an input of shape `small` and not the model's `full`."""

    chain: Chain
    opset: int
    full: list[int]
    small: list[int]

    def run(self, node: NodeProto, values: Mapping[str, Array]) -> Array:
        given, inputs = attributes(node), {name: values[name] for name in reads(node)}
        data = [value for name, value in inputs.items() if name not in self.chain.zeros]
        if data and data[0].dtype == np.float64:
            x = data[0]
            if node.op_type == "Cast" and given["to"] in FLOAT_TYPES:
                return x
            if node.op_type == "AveragePool":
                return _average_pool(x, given)
            if node.op_type == "Reshape" and self.small != self.full:
                inputs[node.input[1]] = self._resized(inputs[node.input[1]].tolist(), x)
            if node.op_type == "Concat":
                for name in inputs.keys() & self.chain.zeros:
                    shape = list(x.shape)
                    shape[given["axis"]] = inputs[name].shape[given["axis"]]
                    inputs[name] = np.broadcast_to(np.float64(0), shape)
        return _widened(evaluate(node, inputs, self.opset, _MAX_ELEMENTS))

    def _resized(self, target: list[int], x: Array) -> Array:
        """Adapt a Reshape's target to the small tensor. It may only merge and split whole axes."""
        if set(target) <= {-1, 0, 1}:
            return np.array(target)
        channels = x.size * self.small[1] // math.prod(self.small)  # they may have been padded
        full, small = ([each[0], channels, *each[2:]] for each in (self.full, self.small))
        # A constant target has the full sizes, and one that was computed has the small ones.
        for sizes in (full, small):
            rest = math.prod(sizes) // (abs(math.prod(target)) or 1)
            boundaries = dict(zip(_running_products(sizes), _running_products(small), strict=True))
            wanted = _running_products([rest if size == -1 else size for size in target])
            found = np.array([boundaries.get(each, 0) for each in wanted])
            if found.all() and found[-1] == x.size:
                return found[1:] // found[:-1]
        raise ValueError("a Reshape mixes the axes")


def _running_products(sizes: Sequence[int]) -> list[int]:
    return list(accumulate(sizes, operator.mul, initial=1))


def _average_pool(x: Array, given: Mapping[str, Any]) -> Array:
    """ONNX's AveragePool. The one in `onnx.reference` loops over elements, and is too slow."""
    if {*given.get("strides", []), *given.get("dilations", [])} - {1}:
        raise UnconfirmedError("its pool skips elements")
    kernel = given["kernel_shape"]
    short, long = [(size - 1) // 2 for size in kernel], [size // 2 for size in kernel]
    automatic = {b"SAME_UPPER": short + long, b"SAME_LOWER": long + short}
    pads = automatic.get(given.get("auto_pad", b"")) or given.get("pads", [0] * 2 * len(kernel))
    if len(kernel) != x.ndim - 2 or max(pads) >= max(kernel):
        raise ValueError("its pool does not fit its input")

    def window_sums(values: Array) -> Array:
        for at, size in enumerate(kernel):
            widths = [(0, 0)] * (x.ndim - 1) + [(pads[at] + 1, pads[at + len(kernel)])]
            totals = np.pad(values.swapaxes(2 + at, -1), widths).cumsum(-1)
            values = (totals[..., size:] - totals[..., :-size]).swapaxes(2 + at, -1)
        return values

    counts = math.prod(kernel) if given.get("count_include_pad") else window_sums(np.ones_like(x))
    return window_sums(x) / counts


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if "float" in array.dtype.name else array


def _seeded_input(shape: Sequence[int], parameters: Parameters, dtype: DTypeLike) -> Array:
    """Make inputs large enough for the window to matter, with a moderate, positive divisor."""
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"its input has more than {_MAX_ELEMENTS} elements")
    size, alpha, _, bias = parameters[:4]
    if alpha < 0:
        scale = math.sqrt(abs(bias / alpha) / (1 if parameters.cross_channel else size)) / 2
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
    if parameters.cross_channel:
        x, y = (each.reshape(*x.shape[:2], 1, -1) for each in (x, y))
    elif x.ndim != 4:
        return math.inf
    case = Case([x.astype(np.float64)], y, parameters, Tolerance.of([y], atol=0))
    return case.compare().worst.error

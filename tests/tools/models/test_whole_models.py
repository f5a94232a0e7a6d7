"""No rewrite changes a model's answers or stops it loading, whatever its layers look like."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.cases import quick_and_slow
from tests.onnx_models import rewritten, session

CHANNELS, HEIGHT, WIDTH = 7, 9, 20


class Graph:
    """A model under construction. Its methods take and return the names of values."""

    def __init__(self, opset):
        self.opset, self.nodes, self.weights, self.outputs = opset, [], [], []

    def node(self, op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.array(value, np.int64 if isinstance(value, list) else np.float32)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def crop(self, x, start, end, axis):
        return self.node("Slice", x, [start], [end], [axis])

    def save(self, path, sizes):
        def declared(name, shape):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        outputs = [declared(name, None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "g", [declared("x", sizes)], outputs, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


# The ways in which a chain can just miss being an LRN that may be replaced.
NEAR_MISSES = (
    "crop columns",
    "crop rows",
    "first column's divisor",
    "edge padding",
    "padding of ones",
    "lopsided padding",
    "skipped neighbour",
    "clamped sums",
    "clamped squares",
    "epsilon",
    "shared squares",
    "shared divisor",
    "other numerator",
)


def add_chain(graph, x, pick, size, alpha, beta, bias, miss):
    front = size - 1 if miss == "lopsided padding" else pick(size // 2, (size - 1) // 2)
    back = size - 1 - front
    scaled_first = pick(False, True)
    source = graph.node("Mul", x, (alpha / size) ** 0.5) if scaled_first else x
    squares = graph.node(*pick(("Mul", source, source), ("Pow", source, 2.0)))
    if miss == "clamped squares":
        squares = graph.node("Min", squares, 50.0)
    mode = "edge" if miss == "edge padding" else "constant"
    pads = [0, front, 0, 0, 0, back, 0, 0]
    padded = graph.node("Pad", squares, pads, float(miss == "padding of ones"), mode=mode)
    if pick(False, True) and miss != "skipped neighbour":
        view = graph.node("Reshape", padded, [0, 1, CHANNELS + size - 1, HEIGHT, -1])
        means = graph.node("AveragePool", view, kernel_shape=[size, 1, 1])
        means = graph.node("Reshape", means, graph.node("Shape", x))
        sums = graph.node("Mul", means, float(size))
    else:
        starts = [at - (at == 1 and miss == "skipped neighbour") for at in range(size)]
        sums = graph.node("Sum", *(graph.crop(padded, at, at + CHANNELS, 1) for at in starts))
    d = graph.node("Add", sums if scaled_first else graph.node("Mul", sums, alpha / size), bias)
    if miss == "clamped sums":
        d = graph.node("Max", d, 1.5 * bias)
    divisor = graph.node("Pow", d, beta)
    graph.outputs += {"shared squares": [squares], "shared divisor": [divisor]}.get(miss, [])
    if miss == "epsilon":
        divisor = graph.node("Add", divisor, 0.01)
    elif miss == "first column's divisor":
        divisor = graph.crop(divisor, 0, 1, 3)
    elif miss == "other numerator":
        x = graph.node("Add", x, 1.0)
    elif miss in ("crop columns", "crop rows"):
        # The result has another shape, so it leaves the model and the next layer gets x.
        cropped = (graph.crop(it, -8, 99, 3 if "columns" in miss else 2) for it in (x, divisor))
        graph.outputs.append(graph.node("Div", *cropped))
        return x
    return graph.node("Div", x, divisor)


def add_layer(graph, x, pick, kind):
    """Add an LRN as a node or as a chain, or one of the near misses."""
    alpha, beta, bias = pick(1e-2, 0.3, 2.0), pick(0.75, 0.5, 1.0, 0.6), pick(1.0, 1.5, 2.0)
    if kind == "epsilon":
        beta = 0.75  # with a Beta of 1 it would only add to the Bias
    if kind == "node":
        return graph.node("LRN", x, size=pick(3, 5, 9), alpha=alpha, beta=beta, bias=bias)
    return add_chain(graph, x, pick, pick(3, 5, 4, 7), alpha, beta, bias, kind)


@pytest.mark.parametrize("seed", quick_and_slow(range(13), range(13, 39)))
def test_a_random_model_keeps_its_answers(cli, seed):
    rng, chooser = np.random.default_rng(seed), random.Random(seed)

    def pick(*choices):
        return chooser.choice(choices)

    kinds = [NEAR_MISSES[seed % len(NEAR_MISSES)], pick(*NEAR_MISSES), "node", "chain"]
    chooser.shuffle(kinds)
    graph, value = Graph(pick(11, 13, 18, 21)), "x"
    for kind in kinds:
        value = graph.node("Conv", value, rng.normal(0, 1, (CHANNELS, CHANNELS, 1, 1)))
        value = add_layer(graph, graph.node("Relu", value), pick, kind)
    graph.outputs.append(value)
    graph.save("m.onnx", [pick(2, "n"), CHANNELS, HEIGHT, pick(WIDTH, "w")])

    inputs = {"x": rng.normal(0, 5, (2, CHANNELS, HEIGHT, WIDTH)).astype(np.float32)}
    expected = session("m.onnx").run(None, inputs)
    source = "m.onnx"
    for form in pick(("portable", "lrn"), ("lrn", "portable")):
        reasons = rewritten(cli, f"--to {form}", source, f"{form}.onnx")
        source = f"{form}.onnx"
        for old, new in zip(expected, session(source).run(None, inputs), strict=True):
            np.testing.assert_allclose(new, old, atol=1e-4 * np.abs(old).max(), rtol=0, strict=True)
        if form == "portable":
            assert list(reasons.values()).count(None) == 2, reasons

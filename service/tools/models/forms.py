"""Writes one LRN layer as ONNX nodes: in the portable form, or as an LRN node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from service.kernels.portable import OnnxBuilder
from service.spec.arrays import Array
from service.spec.parameters import Parameters, to_float32
from service.tools.models.nodes import HALF_TYPES
from service.tools.models.probes import UnconfirmedError

INPUT = "x"  # the name of a form's input. The form's last node gives its result
_MAX_PADDING = 4096  # in channels. More could make a model that ran before run out of memory


class NodeContext(NamedTuple):
    """What a layer's new nodes depend on, other than its parameters."""

    opset: int
    dtype: int
    rank: int | None
    channels: int | None


def portable(parameters: Parameters, context: NodeContext) -> list[NodeProto]:
    if parameters.local_size > _MAX_PADDING and not context.channels:
        raise UnconfirmedError(f"a size above {_MAX_PADDING} needs a fixed number of channels")
    builder = _NodeBuilder(context)
    return builder.finish(builder.lrn(builder.widen(INPUT), parameters))


def lrn(parameters: Parameters, context: NodeContext) -> list[NodeProto]:
    """Write an LRN node, if both ONNX Runtime and OpenVINO will compute it correctly."""
    size, alpha, beta, bias = parameters[:4]
    if size % 2 == 0:
        raise UnconfirmedError("ONNX Runtime refuses an LRN node of an even size")
    if context.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise UnconfirmedError("ONNX Runtime takes an LRN node only in float32 and float16")
    if context.rank != 4:
        raise UnconfirmedError("it is not known to have the four axes that an LRN node needs")
    if min(to_float32(alpha), beta) <= 0:
        raise UnconfirmedError("ONNX Runtime takes an LRN node only with a positive alpha and beta")
    if to_float32(bias) < to_float32(alpha / size):
        raise UnconfirmedError("ONNX Runtime's LRN node is inexact with a bias below alpha / size")
    builder = _NodeBuilder(context)
    if is_int32(bias):
        builder.apply("LRN", INPUT, size=size, alpha=alpha, beta=beta, bias=bias)
        return builder.nodes
    x = builder.widen(INPUT)
    y = builder.apply("LRN", x, size=size, alpha=alpha / bias, beta=beta, bias=1.0)
    return builder.finish(builder.apply("Mul", y, builder.number(bias**-beta)))


def scaled(nodes: list[NodeProto], context: NodeContext, factor: float) -> list[NodeProto]:
    """Add a step that multiplies the result of the nodes by a factor."""
    value = helper.make_tensor("", context.dtype, [], [factor])
    constant = helper.make_node("Constant", [], ["factor"], value=value)
    return [*nodes, constant, helper.make_node("Mul", [nodes[-1].output[0], "factor"], ["scaled"])]


def is_int32(bias: float) -> bool:
    """Whether the bias survives OpenVINO, which converts it to a 32-bit integer."""
    return bias % 1 == 0 and abs(bias) < 2**31


FORMS: dict[str, Callable[[Parameters, NodeContext], list[NodeProto]]] = {
    "portable": portable,
    "lrn": lrn,
}


class _NodeBuilder(OnnxBuilder):
    """Appends nodes to a list. Its methods take and return the names of values."""

    def __init__(self, context: NodeContext) -> None:
        # `region_sums` reshapes an input of unknown rank to three axes.
        rest = [None] * ((context.rank or 3) - 2)
        super().__init__([None, context.channels, *rest], context.opset)
        self.nodes: list[NodeProto] = []
        self._context = context
        self._constants: dict[tuple[str, bytes], str] = {}

    def apply(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def number(self, value: float) -> str:
        dtype = np.float64 if self._context.dtype == TensorProto.DOUBLE else np.float32
        with np.errstate(over="ignore"):
            return self._constant(np.array(value, dtype))

    def integers(self, *values: int) -> str:
        if self.opset < 9:  # before opset 9, a Constant can hold only floats
            floats = self._constant(np.array(values, np.float32))
            return self.apply("Cast", floats, to=TensorProto.INT64)
        return self._constant(np.array(values, np.int64))

    def region_sums(self, x: str, parameters: Parameters, behind: int, ahead: int) -> str:
        if self._context.rank:
            sums: str = super().region_sums(x, parameters, behind, ahead)
            return sums
        three_axes = self.apply("Reshape", x, self.integers(0, 0, -1))
        sums = super().region_sums(three_axes, parameters, behind, ahead)
        return self.apply("Reshape", sums, self.apply("Shape", x))

    def widen(self, x: str) -> str:
        """Cast a value of a 16-bit type to float32."""
        is_half = self._context.dtype in HALF_TYPES
        return self.apply("Cast", x, to=TensorProto.FLOAT) if is_half else x

    def finish(self, y: str) -> list[NodeProto]:
        """Cast the result back to the model's type, and return all the nodes."""
        if self._context.dtype in HALF_TYPES:
            self.apply("Cast", y, to=self._context.dtype)
        return self.nodes

    def _constant(self, array: Array) -> str:
        key = array.dtype.name, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.apply("Constant", value=numpy_helper.from_array(array))
        return self._constants[key]

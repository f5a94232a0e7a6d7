"""Writes one LRN layer as ONNX nodes: as plain operators, or as an LRN node."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from service.analysis.models.chains import HALF_TYPES
from service.analysis.models.graphs import Node
from service.analysis.models.probes import UnconfirmedError
from service.spec.parameters import Parameters

INPUT = "x"  # the name that the nodes read. The last of them gives the result
_MAX_PADDING = 4096  # channels. With more, a model that ran before could run out of memory
_MAX_DIRECT = 5  # a longer window is summed from two of half its length
_END = 2**63 - 1


class Place(NamedTuple):
    """What a form depends on, beside the parameters."""

    opset: int
    dtype: int
    rank: int | None
    channels: int | None


def portable(parameters: Parameters, place: Place) -> list[Node]:
    """Square, pad the channels and add shifted slices.

    Nothing is subtracted or weighted with zero, so a NaN or an outlier stays in its own windows.
    """
    size, alpha, beta, bias = parameters[:4]
    behind, ahead = parameters.reach
    if place.channels and size > max(2 * place.channels, 16):  # the rest would add only zeros
        behind = ahead = place.channels - 1
    if behind + ahead >= max(_MAX_PADDING, 2 * (place.channels or 0)):
        raise UnconfirmedError(f"a size above {_MAX_PADDING} needs a fixed number of channels")
    # D, the base of the power, can leave float32's range while the squares do not. Then it is
    # computed as factor * (D / factor).
    positive = alpha > 0 and bias >= 0
    factor = alpha if positive and (alpha > 1 or bias < 1e-30) else 1.0
    # Likewise, x is divided twice by the root of a power that could leave it.
    steps = 2 if positive and abs(beta) * (128 + abs(math.log2(factor))) > 128 else 1

    nodes = _Nodes(place)
    x = nodes.widened(INPUT)
    squares = nodes.add("Mul", nodes.add("Mul", x, x), nodes.number(alpha / size / factor))
    if place.rank is None:  # Pad needs to know the rank
        squares = nodes.add("Reshape", squares, nodes.integers(0, 0, -1))
    sums = nodes.window_sums(nodes.padded(squares, behind, ahead), behind + ahead + 1)
    if place.rank is None:
        sums = nodes.add("Reshape", sums, nodes.add("Shape", x))
    divisor = nodes.power(nodes.add("Add", sums, nodes.number(bias / factor)), beta / steps)
    if factor != 1 and beta:
        divisor = nodes.add("Mul", divisor, nodes.number(factor ** (beta / steps)))
    for _ in range(steps):
        x = nodes.add("Div", x, divisor)
    return nodes.narrowed(x)


def lrn(parameters: Parameters, place: Place) -> list[Node]:
    """Write an LRN node with a whole-number bias, since OpenVINO drops a bias's fraction."""
    size, alpha, beta, bias = parameters[:4]
    if parameters.even_window == "BEHIND":
        raise UnconfirmedError("an LRN node cannot put an even window's extra element behind")
    if bias < 0 and bias % 1:
        raise UnconfirmedError("OpenVINO would cut its negative bias to a whole number")
    nodes = _Nodes(place)
    if bias % 1 == 0:
        nodes.add("LRN", INPUT, size=size, alpha=alpha, beta=beta, bias=bias)
        return nodes.written
    y = nodes.add("LRN", nodes.widened(INPUT), size=size, alpha=alpha / bias, beta=beta, bias=1.0)
    return nodes.narrowed(nodes.add("Mul", y, nodes.number(bias**-beta)))


FORMS: dict[str, Callable[[Parameters, Place], list[Node]]] = {"portable": portable, "lrn": lrn}


class _Nodes:
    """Appends nodes as the opset wants them. Its methods take and return the names of values."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.written: list[Node] = []
        self._constants: dict[tuple[str, bytes], str] = {}

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.written)}"
        self.written.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _constant(self, array: Any) -> str:
        if (key := (array.dtype.name, array.tobytes())) not in self._constants:
            self._constants[key] = self.add("Constant", value=numpy_helper.from_array(array))
        return self._constants[key]

    def number(self, value: float) -> str:
        with np.errstate(over="ignore"):
            return self._constant(
                np.array(value, "f8" if self.place.dtype == TensorProto.DOUBLE else "f4")
            )

    def integers(self, *values: int) -> str:
        if self.place.opset < 9:  # its Constant holds only floats
            return self.add("Cast", self._constant(np.array(values, "f4")), to=TensorProto.INT64)
        return self._constant(np.array(values, np.int64))

    def widened(self, x: str) -> str:
        return self.add("Cast", x, to=TensorProto.FLOAT) if self.place.dtype in HALF_TYPES else x

    def narrowed(self, y: str) -> list[Node]:
        """Cast the result to the model's type, and return all the nodes."""
        if self.place.dtype in HALF_TYPES:
            self.add("Cast", y, to=self.place.dtype)
        return self.written

    def padded(self, x: str, behind: int, ahead: int) -> str:
        rest = [0] * ((self.place.rank or 3) - 2)
        pads = [0, behind, *rest, 0, ahead, *rest]
        if self.place.opset < 11:
            return self.add("Pad", x, pads=pads)
        return self.add("Pad", x, self.integers(*pads))

    def trimmed(self, x: str, front: int, back: int) -> str:
        """Drop `front` and `back` channels. Counting from the end suits a dynamic size."""
        bounds = {"starts": front, "ends": -back or _END, "axes": 1}
        if self.place.opset < 10:
            return self.add("Slice", x, **{name: [each] for name, each in bounds.items()})
        return self.add("Slice", x, *map(self.integers, bounds.values()))

    def window_sums(self, x: str, size: int) -> str:
        """The sums of `size` neighbouring channels, wherever that many fit."""
        if size == 1:
            return x
        half = size // 2 if size > _MAX_DIRECT else 1
        runs = self.window_sums(x, half)
        parts = [self.trimmed(runs, at, size - half - at) for at in range(0, size - half + 1, half)]
        if size % half:
            parts.append(self.trimmed(x, size - 1, 0))
        total, *others = parts
        for part in others:
            total = self.add("Add", total, part)
        return total

    def power(self, x: str, exponent: float) -> str:
        """Raise x to a power. The usual ones need only Sqrt, which takes half the time of Pow."""
        if exponent == 1:
            return x
        if exponent not in (0.5, 0.75):
            return self.add("Pow", x, self.number(exponent))
        root = self.add("Sqrt", x)
        return root if exponent == 0.5 else self.add("Mul", root, self.add("Sqrt", root))

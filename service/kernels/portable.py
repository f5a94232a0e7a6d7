"""The portable form: an LRN written as plain operators, which every ONNX runtime has.

    scaled = x * sqrt(alpha / size)
    padded = Pad(scaled * scaled)
    d = padded[0:] + padded[1:] + ... + bias
    y = x / d ** beta

Scaling x before it is squared keeps the squares within float16's range. Nothing is subtracted or
weighted with zero, so a NaN or an outlier stays in its own windows.

`lrn rewrite` and both of PyTorch's exporters write these steps. Each supplies a `Builder`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

from service.spec.parameters import Parameters

Value: TypeAlias = Any  # whatever stands for a tensor in a builder's graph

_MAX_DIRECT_WINDOW = 5  # a longer window is summed from two of half its length
_SLICE_TO_END = 2**63 - 1
# With an Alpha up to this, D fits float16 for activations up to 10,000.
_MAX_FLOAT16_ALPHA = 6e-4
# If Bias is smaller than this, the squares that underflow in float16 affect the result.
_MIN_FLOAT16_BIAS = 1 / 16


class Builder(ABC):
    """Writes the steps into some kind of graph."""

    def __init__(self, sizes: Sequence[int | None]) -> None:
        self.sizes = sizes  # of the input, with None for each one that is not fixed

    @abstractmethod
    def apply(self, op_type: str, *inputs: Value) -> Value:
        """Apply ONNX's operator Add, Mul, Div, Sqrt or Pow."""

    @abstractmethod
    def number(self, value: float) -> Value:
        """Make a constant of the type that the steps compute in."""

    @abstractmethod
    def pad(self, x: Value, axis: int, front: int, back: int) -> Value:
        """Add zeros at the ends of an axis."""

    @abstractmethod
    def trim(self, x: Value, axis: int, front: int, back: int) -> Value:
        """Drop elements at the ends of an axis."""

    def lrn(self, x: Value, parameters: Parameters) -> Value:
        return self.divide_by_power(x, self.reduced_d(x, parameters), parameters)

    def reduced_d(self, x: Value, parameters: Parameters) -> Value:
        """Compute D, the base of the power, divided by `reduction(parameters)`."""
        size, alpha, _, bias = parameters[:4]
        factor = reduction(parameters)
        scaled = self._multiply(x, math.sqrt(abs(alpha) / size / factor))
        squares = self.apply("Mul", scaled, scaled)
        sums = self.region_sums(squares, parameters, *parameters.reach)
        if alpha < 0:
            sums = self._multiply(sums, -1.0)
        return self.apply("Add", sums, self.number(bias / factor)) if bias else sums

    def divide_by_power(self, x: Value, reduced_d: Value, parameters: Parameters) -> Value:
        """Divide x by D^beta. If that could overflow, divide twice by D^(beta/2)."""
        _, alpha, beta, bias = parameters[:4]
        factor = reduction(parameters)
        could_overflow = abs(beta) * (128 + abs(math.log2(factor))) > 128
        divisions = 2 if could_overflow and alpha > 0 and bias >= 0 else 1
        exponent = beta / divisions
        divisor = self._multiply(self._power(reduced_d, exponent), factor**exponent)
        for _ in range(divisions):
            x = self.apply("Div", x, divisor)
        return x

    def region_sums(self, x: Value, parameters: Parameters, behind: int, ahead: int) -> Value:
        for axis in parameters.windowed_axes:
            front, back, length = behind, ahead, self.sizes[axis]
            # A window that is much longer than its axis would mostly add zeros.
            if length and parameters.local_size > max(2 * length, 16):
                front = back = length - 1
            x = self._window_sums(self.pad(x, axis, front, back), axis, front + back + 1)
        return x

    def _window_sums(self, x: Value, axis: int, size: int) -> Value:
        """Sum `size` neighbours along the axis, wherever that many fit."""
        if size == 1:
            return x
        run = size // 2 if size > _MAX_DIRECT_WINDOW else 1
        runs = self._window_sums(x, axis, run)
        parts = [self.trim(runs, axis, at, size - run - at) for at in range(0, size - run + 1, run)]
        if size % run:
            parts.append(self.trim(x, axis, size - 1, 0))
        total = parts[0]
        for part in parts[1:]:
            total = self.apply("Add", total, part)
        return total

    def _multiply(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.apply("Mul", x, self.number(factor))

    def _power(self, x: Value, exponent: float) -> Value:
        """Raise x to a power. The usual exponents need only Sqrt, which is faster than Pow."""
        if exponent == 1:
            return x
        if exponent not in (0.5, 0.75):
            return self.apply("Pow", x, self.number(exponent))
        root = self.apply("Sqrt", x)
        return root if exponent == 0.5 else self.apply("Mul", root, self.apply("Sqrt", root))


def reduction(parameters: Parameters) -> float:
    """Choose the factor by which D is divided, so that it stays within the range of its type.

    Any factor but 1 costs one more step, and the usual parameters need none.
    """
    alpha, bias = parameters.alpha, parameters.bias
    if alpha <= 0 or bias < 0:
        return 1.0
    # Underflow matters when Bias is near 0, so keep a small Alpha from scaling the squares down.
    if bias < 1e-30:
        return alpha
    for_float16 = min(alpha / _MAX_FLOAT16_ALPHA, bias / _MIN_FLOAT16_BIAS)
    # Dividing by at least Alpha makes D fit float32 whenever the squares do.
    return max(1.0, alpha, for_float16)


class OnnxBuilder(Builder):
    """A builder of ONNX nodes. It spells Pad and Slice as the opset wants them."""

    def __init__(self, sizes: Sequence[int | None], opset: int) -> None:
        super().__init__(sizes)
        self.opset = opset

    @abstractmethod
    def apply(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """Add a node of any of ONNX's operators."""

    @abstractmethod
    def integers(self, *values: int) -> Value:
        """Make a constant list of 64-bit integers."""

    def pad(self, x: Value, axis: int, front: int, back: int) -> Value:
        rank = len(self.sizes)
        pads = [0] * (2 * rank)
        pads[axis], pads[rank + axis] = front, back
        # "constant" is the default mode, but ncnn's converter needs it to be stated.
        if self.opset < 11:
            return self.apply("Pad", x, mode="constant", pads=pads)
        return self.apply("Pad", x, self.integers(*pads), mode="constant")

    def trim(self, x: Value, axis: int, front: int, back: int) -> Value:
        end = -back or _SLICE_TO_END  # counted from the end, because the size may not be fixed
        if self.opset < 10:
            return self.apply("Slice", x, starts=[front], ends=[end], axes=[axis])
        return self.apply("Slice", x, *map(self.integers, (front, end, axis)))

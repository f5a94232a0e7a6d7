"""What a back end is asked to compute: dense axes in memory order, each with its window."""

import math
from functools import lru_cache
from typing import NamedTuple

from service.spec.data_types import DataType
from service.spec.parameters import Parameters, to_float32

# D^-Beta and the gradient's terms can overflow even float64, so they are clamped to these values.
# A clamped value still overflows float32, but multiplying it by 0 gives 0 and not NaN.
LARGEST_POWER, LARGEST_TERM = 2.0**1000, 2.0**900

_SMALLEST_NORMAL = 2.0**-126
# How many rounding errors of 2^-24 the sum may have. The rest of the error budget is for the power.
_ALLOWED_ROUNDINGS = {DataType.FLOAT32: 120, DataType.FLOAT16: 2400, DataType.BFLOAT16: 19200}


class Axis(NamedTuple):
    """An axis whose window at i covers i - behind to i + ahead."""

    length: int
    behind: int = 0
    ahead: int = 0

    @property
    def window(self) -> int:
        return self.behind + self.ahead + 1


class Sweep(NamedTuple):
    """A window sum along the middle axis of a dense (outer, length, inner) array."""

    outer: int
    length: int
    inner: int
    behind: int
    ahead: int

    @property
    def window(self) -> int:
        return self.behind + self.ahead + 1

    def mirrored(self) -> "Sweep":
        """The sweep that sums every element whose window contains i. The gradient needs it."""
        return self._replace(behind=self.ahead, ahead=self.behind)


class Plan(NamedTuple):
    axes: tuple[Axis, ...]  # always four; neighbours without a window are merged
    data_type: DataType
    gradient: bool
    scale: float  # Alpha / LocalSize
    beta: float
    bias: float
    needs_float64: bool  # float32 would miss the accuracy bound, or D may be negative

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def region_size(self) -> int:
        """The most elements in one sum."""
        return math.prod(axis.window for axis in self.axes)

    @property
    def sweeps(self) -> list[Sweep]:
        """There is one sweep for each axis that has a window, and always at least one."""
        shape = self.shape
        return [
            Sweep(math.prod(shape[:at]), length, math.prod(shape[at + 1 :]), behind, ahead)
            for at, (length, behind, ahead) in enumerate(self.axes)
            if behind or ahead
        ] or [Sweep(1, 1, self.size, 0, 0)]

    @property
    def slope(self) -> float:
        """The factor that multiplies the window sum in the gradient."""
        return 2 * self.scale * self.beta

    @property
    def float32_range(self) -> tuple[float, float]:
        """The lowest and highest D for which float32 arithmetic keeps the accuracy bound.

        In this range, squares that underflowed are too small to matter, and D^-Beta is a normal
        float32. For the gradient, D^-(Beta + 1) and its product with the slope are normal too.
        """
        room, exponent = 125.0, max(abs(self.beta), 1)
        if self.gradient:
            room -= abs(math.log2(abs(self.slope) or 1))
            exponent = max(exponent, self.beta + 1)
        lost = max(self.scale * self.region_size, 1) * _SMALLEST_NORMAL
        return max(2 ** (-room / exponent), lost * 2**24), 2 ** (room / exponent)


@lru_cache(maxsize=512)
def make_plan(
    parameters: Parameters,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    data_type: DataType,
    gradient: bool,
) -> Plan:
    """Make a plan. `shape` is in memory order, and `order` gives each axis's index in NCHW."""
    axes: list[Axis] = []
    for name, length in zip(order, shape, strict=True):
        axis = Axis(length, *axis_reach(parameters, name, length))
        if axis.window > 1:
            axes.append(axis)
        elif axes and axes[-1].window == 1:
            axes[-1] = Axis(axes[-1].length * length)
        elif length > 1:
            axes.append(axis)
    scale = to_float32(parameters.alpha) / parameters.local_size
    beta, bias = to_float32(parameters.beta), to_float32(parameters.bias)
    ordinary = all(value == 0 or _SMALLEST_NORMAL <= value < 2.0**120 for value in (scale, bias))
    needs_float64 = (
        not ordinary or _worst_case_roundings(axes, beta, gradient) > _ALLOWED_ROUNDINGS[data_type]
    )
    four_axes = (*[Axis(1)] * (4 - len(axes)), *axes)
    return Plan(four_axes, data_type, gradient, scale, beta, bias, needs_float64)


def axis_reach(parameters: Parameters, axis: int, length: int) -> tuple[int, int]:
    """How far the window reaches behind and ahead on an NCHW axis, clipped to the axis's length."""
    behind, ahead = parameters.reach if axis in parameters.windowed_axes else (0, 0)
    return min(behind, length - 1), min(ahead, length - 1)


def _worst_case_roundings(axes: list[Axis], beta: float, gradient: bool) -> float:
    """Count float32's rounding errors at worst. The power multiplies those of D by Beta."""
    additions = sum(min(axis.window - 1, max(16, 2 * axis.window.bit_length())) for axis in axes)
    return (additions + 6) * (abs(beta) + (2 if gradient else 0))

"""Judges an output against float64 arithmetic, and records where it is wrong."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from service.analysis import blocks, reference
from service.spec.arrays import Array
from service.spec.parameters import Parameters

Progress = Callable[[int, int], object]

# Other implementations round after every step, so these are looser than this one's own bounds.
DEFAULT_RTOL = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 2e-5, "float64": 2e-5}
# GPUs flush smaller results to zero.
DEFAULT_ATOL = float(np.finfo(np.float32).tiny)

AXIS_NAMES = ("image", "channel", "row", "column")

_MAP_AXES = ((0, 1), (1, 2), (2, 3))
_MAP_CELLS = 256  # along one axis, at most
_BLOCK_ELEMENTS = 1 << 17


class Tolerance(NamedTuple):
    """An element is right if it is within atol + rtol * max(its magnitude, tiny)."""

    rtol: float
    atol: float
    tiny: float  # the smallest normal number, below which a type has no relative precision
    eps: float

    @classmethod
    def of(
        cls, arrays: Sequence[Array], rtol: float | None = None, atol: float | None = None
    ) -> "Tolerance":
        """The defaults are those of the least precise of the arrays' types."""
        coarsest = max((each.dtype.name for each in arrays), key=lambda name: _info(name).eps)
        return cls(
            DEFAULT_RTOL[coarsest] if rtol is None else rtol,
            DEFAULT_ATOL if atol is None else atol,
            max(float(_info(each.dtype.name).tiny) for each in arrays),
            float(_info(coarsest).eps),
        )


def _info(name: str) -> Any:
    return ml_dtypes.finfo(np.dtype(name))  # type: ignore[no-untyped-call]


class Element(NamedTuple):
    position: tuple[int, ...]
    expected: float
    actual: float
    error: float


class Comparison:
    """What is known of the mismatches. Errors are relative, after atol is taken off."""

    def __init__(self, shape: tuple[int, ...], rtol: float, with_maps: bool) -> None:
        self.shape, self.rtol = shape, rtol
        self.mismatches = self.zeros = self.not_finite = 0
        self.worst = Element((0,) * 4, 0, 0, -1)
        self.axes = [np.zeros(length, bool) for length in shape]  # which indices have a mismatch
        # The largest error over the other two axes. A long axis has several indices in one cell.
        self.maps = {
            pair: np.zeros([min(shape[axis], _MAP_CELLS) for axis in pair])
            for pair in (_MAP_AXES if with_maps else ())
        }

    def add(self, core: blocks.Box, expected: Array, actual: Array, errors: Array) -> None:
        if (largest := float(errors.max())) > self.worst.error:
            at = np.unravel_index(errors.argmax(), errors.shape)
            position = tuple(int(each.start + i) for each, i in zip(core, at, strict=True))
            self.worst = Element(position, float(expected[at]), float(actual[at]), largest)
        if largest > self.rtol:
            wrong = errors > self.rtol
            values = actual[wrong]
            self.mismatches += len(values)
            self.zeros += int((values == 0).sum())
            self.not_finite += int((~np.isfinite(values)).sum())
            for axis, flags in enumerate(self.axes):
                flags[core[axis]] |= wrong.any(_other_axes(axis))
        for pair, cells in self.maps.items():
            places = (
                (core[axis].start + np.arange(errors.shape[axis])) * count // self.shape[axis]
                for axis, count in zip(pair, cells.shape, strict=True)
            )
            np.maximum.at(cells, np.ix_(*places), errors.max(_other_axes(*pair)))


def _other_axes(*kept: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(4) if axis not in kept)


class Case(NamedTuple):
    """An output to judge. The arrays are N, C, H, W views, and may lie in mapped files."""

    inputs: Sequence[Array]  # the input, and for a gradient the one that arrived from above
    output: Array
    parameters: Parameters
    tolerance: Tolerance

    def compare(self, progress: Progress, with_maps: bool = False) -> Comparison:
        comparison = Comparison(self.output.shape, self.tolerance.rtol, with_maps)
        parts = self._blocks()
        for done, block in enumerate(parts, 1):
            comparison.add(block.core, *self._judge(block))
            progress(done, len(parts))
        return comparison

    def is_right(self, suspect: Sequence[int], progress: Progress) -> bool:
        """Stops at the first mismatch, and looks at the `suspect` element first."""
        gradient = len(self.inputs) > 1
        first = blocks.around(suspect, self.output.shape, self.parameters, gradient)
        parts = self._blocks()
        for done, block in enumerate([first, *parts]):
            *_, errors = self._judge(block)
            if errors.max() > self.tolerance.rtol:
                return False
            progress(done, len(parts))
        return True

    def _blocks(self) -> list[blocks.Block]:
        return blocks.cut(self.inputs[0], self.parameters, len(self.inputs) > 1, _BLOCK_ELEMENTS)

    def _judge(self, block: blocks.Block) -> tuple[Array, Array, Array]:
        """The expected values, the actual ones and their errors."""
        with np.errstate(all="ignore"):
            inputs = [blocks.read(each[block.box], each.dtype) for each in self.inputs]
            expected, magnitude = (
                each[block.core_in_box] for each in reference.evaluate(inputs, self.parameters)
            )
            actual = blocks.read(self.output[block.core], np.float64)
            errors = np.maximum(np.abs(actual - expected) - self.tolerance.atol, 0)
            errors /= np.maximum(magnitude, self.tolerance.tiny)
            if (special := ~np.isfinite(errors)).any():
                # NaN matches only NaN, and an infinity only what overflows the output's type.
                found, wanted = actual[special], expected[special].astype(self.output.dtype)
                same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
                errors[special] = np.where(same, 0, np.inf)
        return expected, actual, errors

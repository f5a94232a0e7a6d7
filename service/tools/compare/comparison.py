"""Judges an output against float64 arithmetic, and records where it is wrong."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from service.errors import InvalidTensorError
from service.kernels.tiles import Block, Box
from service.spec.arrays import Array
from service.spec.parameters import Parameters
from service.tools.compare import reference
from service.tools.files import blocks, file_arrays
from service.tools.progress import with_bar

# These are looser than our own error bounds, because other implementations round after every step.
DEFAULT_RTOL = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 2e-5, "float64": 2e-5}
# GPUs flush a result to zero if it is below float32's smallest normal number.
DEFAULT_ATOL = float(np.finfo(np.float32).tiny)

AXIS_NAMES = ("image", "channel", "row", "column")

_MAP_AXES = ((0, 1), (1, 2), (2, 3))
_MAP_CELLS = 256  # the most cells that an error map has along one axis
_BLOCK_ELEMENTS = 1 << 17
# A gradient cubes its inputs. That could overflow float64 above this, or underflow below 1 / this.
_MAX_MAGNITUDE = 1e100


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
        """Make a tolerance. It defaults to that of the least precise of the arrays' types."""
        coarsest = max((each.dtype.name for each in arrays), key=lambda name: type_info(name).eps)
        return cls(
            DEFAULT_RTOL[coarsest] if rtol is None else rtol,
            DEFAULT_ATOL if atol is None else atol,
            max(float(type_info(each.dtype.name).tiny) for each in arrays),
            float(type_info(coarsest).eps),
        )


def type_info(name: str) -> Any:
    return ml_dtypes.finfo(np.dtype(name))  # type: ignore[no-untyped-call]


class Element(NamedTuple):
    position: tuple[int, ...]
    expected: float
    actual: float
    error: float


class Comparison:
    """How many elements mismatch, and where. Errors are relative, after subtracting atol."""

    def __init__(self, shape: tuple[int, ...], rtol: float, with_maps: bool) -> None:
        self.shape, self.rtol = shape, rtol
        self.mismatches = self.zeros = self.not_finite = 0
        self.worst = Element((0,) * 4, 0, 0, -1)
        self.axes = [np.zeros(length, bool) for length in shape]  # which indices have a mismatch
        # For each pair of axes, a map of the largest error over the other two. On a long axis,
        # several indices share one cell.
        self.maps = {
            pair: np.zeros([min(shape[axis], _MAP_CELLS) for axis in pair])
            for pair in (_MAP_AXES if with_maps else ())
        }

    def add(self, core: Box, expected: Array, actual: Array, errors: Array) -> None:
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
    """An output to judge. The arrays are N, C, H, W views, and may be backed by files."""

    inputs: Sequence[Array]  # the input and, for a gradient, the incoming gradient
    output: Array
    parameters: Parameters
    tolerance: Tolerance
    flaws: reference.Flaws = reference.NO_FLAWS

    def compare(self, with_maps: bool = False) -> Comparison:
        comparison = Comparison(self.output.shape, self.tolerance.rtol, with_maps)
        for block in self._blocks():
            comparison.add(block.core, *self.judge(block))
        return comparison

    def with_parameters(self, **changes: Any) -> "Case":
        return self._replace(parameters=self.parameters._replace(**changes))

    def is_right(self, suspect: Sequence[int] = (0, 0, 0, 0)) -> bool:
        """Whether every element matches. Those near `suspect` go first, so as to fail early."""
        return self.is_right_near(suspect) and all(map(self._matches, self._blocks()))

    def is_right_near(self, index: Sequence[int]) -> bool:
        return self._matches(self.around(index))

    def around(self, index: Sequence[int]) -> Block:
        # The block depends only on the window. Zeroing the rest lets more calls hit the cache.
        window = self.parameters._replace(alpha=0, beta=0, bias=0)
        return blocks.around(tuple(index), self.output.shape, window, len(self.inputs) > 1)

    def check_range(self) -> None:
        """Refuse float64 inputs for which the reference would itself overflow or underflow."""
        if self.inputs[0].dtype.type is not np.float64:
            return
        # Underflow matters only when Bias is near 0.
        smallest = 0 if abs(self.parameters.bias) > _MAX_MAGNITUDE**-2 else 1 / _MAX_MAGNITUDE
        for piece in file_arrays.pieces(self.inputs[0]):
            magnitudes = np.abs(piece)
            magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
            if len(beyond := magnitudes[(magnitudes < smallest) | (magnitudes > _MAX_MAGNITUDE)]):
                raise InvalidTensorError(
                    f"an input of size {beyond[0]:.3g} is too "
                    f"{'large' if beyond[0] > 1 else 'small'} to be judged in float64"
                )

    def _blocks(self) -> Iterable[Block]:
        x, *others = *self.inputs, self.output
        parts = blocks.cut(x, self.parameters, len(self.inputs) > 1, _BLOCK_ELEMENTS, others)
        return with_bar(parts, "block")

    def _matches(self, block: Block) -> bool:
        *_, errors = self.judge(block)
        return bool(errors.max() <= self.tolerance.rtol)

    def judge(self, block: Block) -> tuple[Array, Array, Array]:
        """Return a block's expected values, its actual ones and their errors."""
        with np.errstate(all="ignore"):
            inputs = [file_arrays.read(each[block.box]) for each in self.inputs]
            expected, magnitude = (
                each[block.core_in_box]
                for each in reference.evaluate(inputs, self.parameters, self.flaws)
            )
            actual = file_arrays.read(self.output[block.core], np.float64)
            errors = np.maximum(np.abs(actual - expected) - self.tolerance.atol, 0)
            errors /= np.maximum(magnitude, self.tolerance.tiny)
            if (special := ~np.isfinite(errors)).any():
                # NaN matches only NaN. Infinity matches a value that overflows the output's type.
                found, wanted = actual[special], expected[special].astype(self.output.dtype)
                same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
                errors[special] = np.where(same, 0, np.inf)
        return expected, actual, errors

"""The CUDA programs and their block shapes.

The set of programs is finite: tensor sizes and coefficients are never compiled in, and a window is
compiled in only if it is short.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from service.spec.data_types import DataType

MAX_FUSED_WINDOW = 16
GENERAL_ROWS = 8
# Older versions of NVRTC need -default-device for generic lambdas.
COMPILE_OPTIONS = ("--std=c++17", "-default-device")


class Variant(NamedTuple):
    """A .cu file and its compile-time constants."""

    # What the plan asks for.
    data_type: DataType
    gradient: bool
    behind: int = 0
    ahead: int = 0
    needs_float64: bool = False
    # How it is computed. The functions below fill these in.
    file: str = "general"
    threads: int = 128
    rows: int = 1  # outputs of one thread along a strided axis
    width: int = 1  # outputs of one thread along the contiguous axis
    ragged: bool = False
    gathered: bool = False
    squares: bool = False
    # For planes.cu and sliding.cu: which axes of (outer, depth, height, width) the window covers.
    over_depth: bool = False
    over_height: bool = False
    over_width: bool = False

    @property
    def window(self) -> int:
        return self.behind + self.ahead + 1

    @property
    def halo(self) -> int:
        """The neighbours that a result needs along one axis. A gradient reaches twice as far."""
        return (self.behind + self.ahead) * (2 if self.gradient else 1)

    @property
    def is_memory_bound(self) -> bool:
        """Whether it is a short FLOAT32 forward window over the height and width of NHWC.

        In that case idle threads are cheap, but short rows in a tile are expensive.
        """
        spatial_nhwc = self.over_height and not self.over_width
        light = self.data_type is DataType.FLOAT32 and not self.gradient and self.halo <= 4
        return spatial_nhwc and light

    def source(self) -> str:
        constants = {each.name: each is self.data_type for each in DataType} | self._asdict()
        del constants["data_type"], constants["file"]
        defines = "".join(f"#define {name.upper()} {it:d}\n" for name, it in constants.items())
        shared = ("common", "power") if self.file == "general" else ("common", "power", "window")
        return defines + "".join(map(_read, (*shared, self.file)))


@cache
def _read(name: str) -> str:
    return (files("service.kernels.cuda") / f"{name}.cu").read_text(encoding="utf-8")


def vector(data_type: DataType) -> int:
    """Elements in 16 bytes."""
    return 16 // data_type.itemsize


# The shapes below were the fastest on an H200 over planes from 13x13 to 109x109.


def strided_axis(base: Variant, packed: bool, length: int) -> Variant:
    # The gradient has too few registers for a second pixel, and float64 has too few for more rows.
    width = 2 if packed and not base.gradient else 1
    rows = 16 if base.gradient or (base.window > 5 and not base.needs_float64) else 8
    if length <= 8:  # such as the three channels of an image
        rows = 4 if length <= 4 else 8
    return base._replace(file="strided_axis", rows=rows, width=width)


def staged(base: Variant) -> list[Variant]:
    """The variants to choose from. Idle lanes cost 16-bit types more, so they have two widths."""
    is_half = base.data_type.itemsize == 2
    base = base._replace(file="staged", rows=16 if is_half and base.window > 5 else 12)
    return [base._replace(width=width) for width in ((2, 3) if is_half else (2,))]


def contiguous_axis(base: Variant, ragged: bool) -> Variant:
    return base._replace(file="contiguous_axis", width=vector(base.data_type), ragged=ragged)


def planes(base: Variant, ragged: bool, narrow: bool) -> Variant:
    base = base._replace(file="planes", width=2, ragged=ragged, over_height=True, over_width=True)
    if base.data_type.itemsize == 2:
        return base._replace(rows=8, gathered=narrow)
    return base._replace(threads=64, rows=16)


def sliding(base: Variant, windowed: Sequence[bool]) -> list[Variant]:
    """The variants to choose from. `windowed` marks the window's axes: depth, height, width."""
    depth, height, width = windowed
    base = base._replace(file="sliding", over_depth=depth, over_height=height, over_width=width)
    if height and width:  # which block wastes least on its halo depends on the plane
        shapes = [(256, 4), (512, 4), (1024, 4)]
    elif base.is_memory_bound:
        shapes = [(256, 8), (512, 8)]
    elif height:
        shapes = [(512, 4) if base.gradient and base.window <= 3 else (256, 8)]
    else:
        shapes = [(128, 4 if depth and base.window > 6 else 8)]
    return [base._replace(threads=threads, rows=rows) for threads, rows in shapes]


def general(data_type: DataType, gradient: bool, float64: bool, squares: bool) -> Variant:
    return Variant(data_type, gradient, needs_float64=float64, rows=GENERAL_ROWS, squares=squares)

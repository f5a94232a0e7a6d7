"""Every CUDA program that can be compiled. The set is finite, and no caller's value enters one."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import product
from typing import NamedTuple

from service.spec.data_types import DataType

MAX_FUSED_WINDOW = 16
GENERAL_ROWS = 8
COMPILE_OPTIONS = ("--std=c++17", "-default-device")  # older NVRTCs need it for generic lambdas


class Variant(NamedTuple):
    """A .cu file and its compile-time constants."""

    file: str
    data_type: DataType
    gradient: bool
    behind: int = 0
    ahead: int = 0
    threads: int = 128
    rows: int = 1  # outputs of one thread along a strided axis
    width: int = 1  # outputs of one thread along the contiguous axis
    ragged: bool = False
    gathered: bool = False
    needs_float64: bool = False
    squares: bool = False
    # Which axes of an (outer, depth, height, width) tensor the window covers, if it may be several.
    over_depth: bool = False
    over_height: bool = False
    over_width: bool = False

    @property
    def halo(self) -> int:
        """The neighbours that a result needs along one axis. A gradient reaches twice as far."""
        return (self.behind + self.ahead) * (2 if self.gradient else 1)

    @property
    def is_memory_bound(self) -> bool:
        """Whether it is a short FLOAT32 forward window over the height and width of NHWC.

        There idle threads cost little, and a tile's short rows cost much.
        """
        spatial_nhwc = self.over_height and not self.over_width
        light = self.data_type is DataType.FLOAT32 and not self.gradient and self.halo <= 4
        return spatial_nhwc and light

    def source(self) -> str:
        constants: list[tuple[str, int]] = [
            (each.name, each is self.data_type) for each in DataType
        ]
        constants += zip(self._fields[2:], self[2:], strict=True)
        defines = "".join(f"#define {name.upper()} {value:d}\n" for name, value in constants)
        shared = ("common", "power") if self.file == "general" else ("common", "power", "window")
        return defines + "".join(map(_read, (*shared, self.file)))


@cache
def _read(name: str) -> str:
    return (files("service.kernels.cuda") / f"{name}.cu").read_text(encoding="utf-8")


def vector(data_type: DataType) -> int:
    """Elements in 16 bytes."""
    return 16 // data_type.itemsize


# The shapes below were the fastest on an H200 over planes from 13x13 to 109x109.


def strided_axis(
    data_type: DataType,
    gradient: bool,
    behind: int,
    ahead: int,
    packed: bool,
    length: int,
    needs_float64: bool = False,
) -> Variant:
    # The gradient has no registers to spare for a second pixel, nor float64 for more rows.
    width = 2 if packed and not gradient else 1
    rows = 16 if gradient or (behind + ahead > 4 and not needs_float64) else 8
    if length <= 8:  # such as the three channels of an image
        rows = 4 if length <= 4 else 8
    return Variant(
        "strided_axis",
        data_type,
        gradient,
        behind,
        ahead,
        rows=rows,
        width=width,
        needs_float64=needs_float64,
    )


def staged(data_type: DataType, behind: int, ahead: int) -> list[Variant]:
    """The variants to choose from. Idle lanes cost 16-bit types more, so they have two widths."""
    rows = 16 if data_type.itemsize == 2 and behind + ahead > 4 else 12
    widths = (2, 3) if data_type.itemsize == 2 else (2,)
    return [
        Variant("staged", data_type, False, behind, ahead, rows=rows, width=each) for each in widths
    ]


def contiguous_axis(
    data_type: DataType,
    gradient: bool,
    behind: int,
    ahead: int,
    ragged: bool,
    needs_float64: bool = False,
) -> Variant:
    width = vector(data_type)
    return Variant(
        "contiguous_axis",
        data_type,
        gradient,
        behind,
        ahead,
        width=width,
        ragged=ragged,
        needs_float64=needs_float64,
    )


def planes(data_type: DataType, behind: int, ahead: int, ragged: bool, narrow: bool) -> Variant:
    variant = Variant("planes", data_type, False, behind, ahead, width=2, ragged=ragged)
    variant = variant._replace(over_height=True, over_width=True)
    if data_type.itemsize == 2:
        return variant._replace(rows=8, gathered=narrow)
    return variant._replace(threads=64, rows=16)


def sliding(
    data_type: DataType, gradient: bool, behind: int, ahead: int, windowed: Sequence[bool]
) -> list[Variant]:
    """The variants to choose from. `windowed` marks the window's axes: depth, height, width."""
    depth, height, width = windowed
    variant = Variant("sliding", data_type, gradient, behind, ahead)
    variant = variant._replace(over_depth=depth, over_height=height, over_width=width)
    if height and width:  # which block wastes least on its halo depends on the plane
        shapes = [(256, 4), (512, 4), (1024, 4)]
    elif variant.is_memory_bound:
        shapes = [(256, 8), (512, 8)]
    elif height:
        shapes = [(512, 4) if gradient and behind + ahead <= 2 else (256, 8)]
    else:
        shapes = [(128, 4 if depth and behind + ahead > 5 else 8)]
    return [variant._replace(threads=threads, rows=rows) for threads, rows in shapes]


def general(data_type: DataType, gradient: bool, needs_float64: bool, squares: bool) -> Variant:
    variant = Variant("general", data_type, gradient, rows=GENERAL_ROWS)
    return variant._replace(needs_float64=needs_float64, squares=squares)


def all_variants() -> Iterator[Variant]:
    """Every kernel variant that a plan can ask for. Some are yielded twice."""
    both = (False, True)
    windows = [
        (behind, ahead)
        for behind, ahead in product(range(MAX_FUSED_WINDOW), repeat=2)
        if abs(behind - ahead) <= 1 and 0 < behind + ahead < MAX_FUSED_WINDOW
    ]
    # Float64 is fused only for the forward operator along one axis.
    directions = [(False, False), (False, True), (True, False)]
    axes = [(False, False, True), (True, False, True), (True, True, False), (True, True, True)]
    for data_type, window in product(DataType, windows):
        yield from staged(data_type, *window)
        yield from (planes(data_type, *window, *flags) for flags in product(both, both))
        for (gradient, float64), flag in product(directions, both):
            yield contiguous_axis(data_type, gradient, *window, flag, float64)
            for length in (4, 8, 16):
                if length > max(window):
                    yield strided_axis(data_type, gradient, *window, flag, length, float64)
        for gradient, windowed in product(both, axes):
            yield from sliding(data_type, gradient, *window, windowed)
    for data_type, (gradient, float64) in product(DataType, directions):  # a window of one element
        yield contiguous_axis(data_type, gradient, 0, 0, True, float64)
        yield from sliding(data_type, gradient, 0, 0, (False, False, False))
    yield from (general(*flags) for flags in product(DataType, both, both, both))

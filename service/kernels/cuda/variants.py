"""Every CUDA program that can be compiled. The set is finite, and no caller's value enters one."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import product
from typing import NamedTuple

MAX_FUSED_WINDOW = 11
COMPILE_OPTIONS = ("--std=c++17",)


class Variant(NamedTuple):
    """A .cu file and its compile-time constants."""

    file: str
    half: bool
    gradient: bool
    behind: int = 0
    ahead: int = 0
    threads: int = 128
    rows: int = 1  # outputs of one thread along a strided axis
    width: int = 1  # outputs of one thread along the contiguous axis
    ragged: bool = False
    gathered: bool = False
    wide: bool = False
    squares: bool = False

    def source(self) -> str:
        constants = zip(self._fields[1:], self[1:], strict=True)
        defines = "".join(f"#define {name.upper()} {value:d}\n" for name, value in constants)
        shared = ("common", "power") if self.file == "sweeps" else ("common", "power", "line")
        return defines + "".join(map(_read, (*shared, self.file)))


@cache
def _read(name: str) -> str:
    return (files("service.kernels.cuda") / f"{name}.cu").read_text(encoding="utf-8")


def vector(half: bool) -> int:
    """Elements in 16 bytes."""
    return 8 if half else 4


# The shapes below were the fastest on an H200 over planes from 13x13 to 109x109.


def columns(
    half: bool, gradient: bool, behind: int, ahead: int, packed: bool, wide: bool = False
) -> Variant:
    # The gradient has no registers to spare for a second pixel, nor float64 for more rows.
    width = 2 if packed and not gradient else 1
    rows = 16 if gradient or (behind + ahead > 4 and not wide) else 8
    return Variant("columns", half, gradient, behind, ahead, rows=rows, width=width, wide=wide)


def staged(half: bool, behind: int, ahead: int) -> list[Variant]:
    """FLOAT16 has no instructions to spare for idle lanes, so it has two widths to choose from."""
    rows = 16 if half and behind + ahead > 4 else 12
    widths = (2, 3) if half else (2,)
    return [Variant("staged", half, False, behind, ahead, rows=rows, width=each) for each in widths]


def rows(
    half: bool, gradient: bool, behind: int, ahead: int, ragged: bool, wide: bool = False
) -> Variant:
    width = vector(half)
    return Variant("rows", half, gradient, behind, ahead, width=width, ragged=ragged, wide=wide)


def planes(half: bool, behind: int, ahead: int, ragged: bool, narrow: bool) -> Variant:
    variant = Variant("planes", half, False, behind, ahead, width=2, ragged=ragged)
    if half:
        return variant._replace(rows=8, gathered=narrow)
    return variant._replace(threads=64, rows=16)


def sweeps(half: bool, gradient: bool, wide: bool, squares: bool) -> Variant:
    return Variant("sweeps", half, gradient, rows=8, wide=wide, squares=squares)


def all_variants() -> Iterator[Variant]:
    both = (False, True)
    windows = [
        (behind, ahead)
        for behind, ahead in product(range(MAX_FUSED_WINDOW), repeat=2)
        if abs(behind - ahead) <= 1 and 0 < behind + ahead < MAX_FUSED_WINDOW
    ]
    for half, (behind, ahead) in product(both, windows):
        yield from staged(half, behind, ahead)
        yield from (rows(half, False, behind, ahead, *flags) for flags in product(both, both))
        yield from (columns(half, False, behind, ahead, *flags) for flags in product(both, both))
        yield from (planes(half, behind, ahead, *flags) for flags in product(both, both))
        yield rows(half, True, behind, ahead, ragged=False)
        yield columns(half, True, behind, ahead, packed=False)
    yield from (sweeps(*flags) for flags in product(both, repeat=4))

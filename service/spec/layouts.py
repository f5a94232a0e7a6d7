"""A layout names an array's axes: any order of N, C, H and W, of which only C is required."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

from ..errors import InvalidTensorError, safe_repr

Layout: TypeAlias = str

NCHW = "NCHW"

_ADVICE = {
    2: "NC for a batch of vectors, or CW for one sequence",
    3: "CHW for one image, or NCW for a batch of sequences",
}


def parse_layout(value: Any) -> Layout:
    layout = value.upper() if isinstance(value, str) else ""
    if "C" not in layout or not set(layout) <= set(NCHW) or len(set(layout)) < len(layout):
        raise ValueError(
            "expected C and any of N, H and W, once each, such as NHWC or CHW; "
            f"found {safe_repr(value)}"
        )
    return layout


def check_rank(name: str, rank: int, layout: Layout) -> None:
    if rank != len(layout):
        advice = "reshape it"
        if 1 <= rank <= 4:
            advice = f"name its axes with a layout: {_ADVICE.get(rank, NCHW if rank == 4 else 'C')}"
        raise InvalidTensorError(
            f"{name}: expected {len(layout)} dimensions ({', '.join(layout)}), found {rank}; "
            + advice
        )


def check_shape(name: str, shape: Sequence[int], layout: Layout) -> None:
    check_rank(name, len(shape), layout)
    if min(shape) < 1:
        raise InvalidTensorError(f"{name}: expected sizes of at least 1, found {tuple(shape)}")


def in_nchw_order(values: Sequence[int], layout: Layout, missing: int) -> tuple[int, ...]:
    """Sizes or strides for N, C, H and W, from those of a layout's axes."""
    return tuple(values[layout.index(axis)] if axis in layout else missing for axis in NCHW)


def as_nchw(array: Any, layout: Layout) -> Any:
    """A 4-D view, in which an axis that the layout lacks has size 1."""
    if layout == NCHW:
        return array
    return array[(..., *[None] * (4 - len(layout)))].transpose(*map(_padded(layout).index, NCHW))


def from_nchw(array: Any, layout: Layout) -> Any:
    """The inverse of `as_nchw`."""
    if layout == NCHW:
        return array
    return array.transpose(*map(NCHW.index, _padded(layout)))[(..., *[0] * (4 - len(layout)))]


@cache
def _padded(layout: Layout) -> Layout:
    return layout + "".join(axis for axis in NCHW if axis not in layout)

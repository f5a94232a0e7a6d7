"""A layout names an array's axes: any order of N, C, H and W, of which only C is required.

If the window runs across channels, a layout may also have a depth, D, directly before H. D and H
are then treated as one axis.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

from ..errors import InvalidTensorError, safe_repr

Layout: TypeAlias = str

NCHW = "NCHW"

# The layouts to suggest for each rank, as a pair: for channels last, and for any other layout.
_ADVICE = {
    1: ("C", "C"),
    2: ("NC for a batch of vectors", "NC for a batch of vectors, or CW for one sequence"),
    3: (
        "HWC for one image, or NWC for a batch of sequences",
        "CHW for one image, or NCW for a batch of sequences",
    ),
    4: ("NHWC", NCHW),
    5: ("NDHWC", "NCDHW"),
}


def parse_layout(value: Any) -> Layout:
    """Check a layout in which D is not allowed, and return it in upper case."""
    layout = value.upper() if isinstance(value, str) else ""
    if "C" not in layout or not set(layout) <= set(NCHW) or len(set(layout)) < len(layout):
        raise ValueError(
            "expected C and any of N, H and W, once each, such as NHWC or CHW; "
            f"found {safe_repr(value)}"
        )
    return layout


def parse_layout_with_depth(value: Any) -> Layout:
    layout = value.upper() if isinstance(value, str) else ""
    if "D" not in layout:
        return parse_layout(value)
    if layout.count("D") > 1 or "DH" not in layout:
        raise ValueError(
            f"expected D once, directly before H, as in NCDHW or NDHWC; found {safe_repr(value)}"
        )
    parse_layout(without_depth(layout))
    return layout


def without_depth(layout: Layout) -> Layout:
    """The layout of the same array once D and H are one axis."""
    return layout.replace("D", "")


def check_rank(name: str, rank: int, layout: Layout) -> None:
    if rank == len(layout):
        return
    advice = "reshape it"
    if rank in _ADVICE:
        advice = f"name its axes with a layout: {_ADVICE[rank][not layout.endswith('C')]}"
        if layout == "NHWC":
            advice += " (in Python, presets.tensorflow takes the layout among its own arguments)"
    raise InvalidTensorError(
        f"{name}: expected {len(layout)} dimensions ({', '.join(layout)}), found {rank}; {advice}"
    )


def check_shape(name: str, shape: Sequence[int], layout: Layout) -> None:
    check_rank(name, len(shape), layout)
    if min(shape) < 1:
        raise InvalidTensorError(f"{name}: expected sizes of at least 1, found {tuple(shape)}")


def in_nchw_order(values: Sequence[int], layout: Layout, missing: int) -> tuple[int, ...]:
    """Put a layout's sizes or strides in N, C, H, W order. The value for D is left out."""
    return tuple(values[layout.index(axis)] if axis in layout else missing for axis in NCHW)


def as_nchw(array: Any, layout: Layout) -> Any:
    """View an array as N, C, H, W. A missing axis gets size 1, and D is merged into H.

    The result is a copy if `depth_merges` is false.
    """
    if layout == NCHW:
        return array
    if (at := layout.find("D")) >= 0:
        array = array.reshape(*array.shape[:at], -1, *array.shape[at + 2 :])
        layout = without_depth(layout)
    return array[(..., *[None] * (4 - len(layout)))].transpose(*map(_padded(layout).index, NCHW))


def from_nchw(array: Any, layout: Layout, depth: int = 1) -> Any:
    """The inverse of `as_nchw`. `depth` is the size of D, if the layout has one."""
    if layout == NCHW:
        return array
    if (at := layout.find("D")) >= 0:
        merged = from_nchw(array, without_depth(layout))
        return merged.reshape(*merged.shape[:at], depth, -1, *merged.shape[at + 1 :])
    return array.transpose(*map(NCHW.index, _padded(layout)))[(..., *[0] * (4 - len(layout)))]


def depth_of(shape: Sequence[int], layout: Layout) -> int:
    return shape[layout.index("D")] if "D" in layout else 1


def depth_merges(shape: Sequence[int], strides: Sequence[int], layout: Layout) -> bool:
    """Whether one stride can step through D and H together. True if there is no D."""
    at = layout.find("D")
    return at < 0 or 1 in shape[at : at + 2] or strides[at] == shape[at + 1] * strides[at + 1]


@cache
def _padded(layout: Layout) -> Layout:
    return layout + "".join(axis for axis in NCHW if axis not in layout)

"""Cuts a plan into tiles that fit a CPU cache, and that can be computed independently.

A tile writes its core. It reads its box, which is the core plus a halo of neighbouring elements.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from service.kernels.plan import Axis, Plan

Box = tuple[slice, ...]

_MIN_RUN = 256  # shorter contiguous runs waste cache lines and vector loops
_MIN_CORE_PER_HALO = 6  # halos are computed twice, so keep them much smaller than the core


class Block(NamedTuple):
    core: Box  # the results that this block gives
    box: Box  # the inputs that they depend on: the core and a halo round it
    core_in_box: Box


class Cut(NamedTuple):
    """How one axis is cut: cores of `step` elements, widened by `before` and `after`."""

    length: int
    step: int
    before: int
    after: int

    @classmethod
    def whole(cls, axis: Axis, gradient: bool) -> "Cut":
        """The axis uncut. A gradient has a wider halo, since it needs its neighbours' sums too."""
        length, behind, ahead = axis
        return cls(length, length, *((behind + ahead,) * 2 if gradient else (behind, ahead)))

    @property
    def parts(self) -> int:
        return -(-self.length // self.step)

    @property
    def widest(self) -> int:
        return min(self.length, self.step + self.before + self.after)

    def span(self, start: int) -> tuple[slice, slice, slice]:
        """This axis's part of the `Block` whose core starts here."""
        low, stop = max(start - self.before, 0), min(start + self.step, self.length)
        return slice(start, stop), slice(low, stop + self.after), slice(start - low, stop - low)


@lru_cache(maxsize=512)
def cut_into_tiles(plan: Plan, target_elements: int) -> tuple[Cut, ...]:
    cuts = [Cut.whole(axis, plan.gradient) for axis in plan.axes]
    # Axes without a window go first, since cutting them needs no halo.
    for at in sorted(range(4), key=lambda at: plan.axes[at].window > 1):
        cut = cuts[at]
        others = math.prod(each.step for each in cuts) // cut.step
        least = max(_MIN_RUN if at == 3 else 1, _MIN_CORE_PER_HALO * (cut.before + cut.after))
        parts = cut._replace(step=max(least, target_elements // others)).parts
        cuts[at] = cut._replace(step=-(-cut.length // parts))
    return tuple(cuts)


def blocks_of(cuts: Sequence[Cut]) -> Iterator[Block]:
    for spans in product(*(map(cut.span, range(0, cut.length, cut.step)) for cut in cuts)):
        yield Block(*zip(*spans, strict=True))


def largest_tile(cuts: tuple[Cut, ...]) -> int:
    return math.prod(cut.widest for cut in cuts)

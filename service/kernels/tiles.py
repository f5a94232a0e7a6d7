"""Cuts a plan into boxes that fit a CPU cache. Each is computed alone, with a halo round it."""

import math
from functools import lru_cache
from typing import NamedTuple

from service.kernels.plan import Plan

_MIN_RUN = 256  # shorter contiguous runs waste cache lines and vector loops
_MIN_CORE_PER_HALO = 6  # bounds the share of work that is done twice


class Cut(NamedTuple):
    """How one axis is cut: cores of `step` elements, widened by `before` and `after`."""

    length: int
    step: int
    before: int
    after: int

    @property
    def parts(self) -> int:
        return -(-self.length // self.step)

    @property
    def widest(self) -> int:
        return min(self.length, self.step + self.before + self.after)


@lru_cache(maxsize=512)
def cut_into_tiles(plan: Plan, target_elements: int) -> tuple[Cut, ...]:
    cuts = [
        Cut(length, length, *((behind + ahead,) * 2 if plan.gradient else (behind, ahead)))
        for length, behind, ahead in plan.axes
    ]
    # Axes without a window go first, since cutting them needs no halo.
    for at in sorted(range(4), key=lambda at: plan.axes[at].window > 1):
        cut = cuts[at]
        others = math.prod(each.step for each in cuts) // cut.step
        least = max(_MIN_RUN if at == 3 else 1, _MIN_CORE_PER_HALO * (cut.before + cut.after))
        parts = cut._replace(step=max(least, target_elements // others)).parts
        cuts[at] = cut._replace(step=-(-cut.length // parts))
    return tuple(cuts)


def largest_tile(cuts: tuple[Cut, ...]) -> int:
    return math.prod(cut.widest for cut in cuts)

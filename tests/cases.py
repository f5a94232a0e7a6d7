"""Parameter lists that the tests share."""

import pytest

from tests.samples import DTYPES, REGIONS


def quick_and_slow(quick, slow):
    """The slow cases run only with --slow."""
    rows = [each if isinstance(each, tuple) else (each,) for each in slow]
    return [*quick, *(pytest.param(*row, marks=pytest.mark.slow) for row in rows)]


# Each further type compiles every kernel again.
every_type = pytest.mark.parametrize("dtype", quick_and_slow(DTYPES[:1], DTYPES[1:]))
every_region = pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)

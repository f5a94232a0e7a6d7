"""The progress bar of long commands."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_bar(items: Collection[T], unit: str) -> Iterable[T]:
    """Iterate with a progress bar. It appears only on a terminal, and after a short delay."""
    return tqdm(items, unit=unit, disable=None, delay=0.3, leave=False)

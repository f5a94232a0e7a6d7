"""The progress bar of long commands."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_bar(items: Collection[T], unit: str) -> Iterable[T]:
    """Count the items as they are taken. The bar shows only on a terminal, after a moment."""
    return tqdm(items, unit=unit, disable=None, delay=0.3, leave=False)

"""What the tools' error messages share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from service.errors import LrnError


class UsageError(Exception):
    """The arguments do not make sense together."""


def enumeration(items: Sequence[str], most: int) -> str:
    """Join the items as in "a, b and c". Those past `most` are only counted."""
    *leading, last = items if len(items) <= most else [*items[:most], f"{len(items) - most} more"]
    return f"{', '.join(leading)} and {last}" if leading else last


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put the place in front of any error's message."""
    try:
        yield
    except LrnError as error:
        raise type(error)(f"{place}: {error.detail}") from None

"""Helpers for writing the tools' messages, and the error for wrong usage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from service.errors import LrnError


class UsageError(Exception):
    """The arguments do not make sense together."""


def join_with_and(items: Sequence[str], most: int) -> str:
    """Join the items as in "a, b and c". Those past `most` are only counted."""
    *leading, last = items if len(items) <= most else [*items[:most], f"{len(items) - most} more"]
    return f"{', '.join(leading)} and {last}" if leading else last


@contextmanager
def prefixing_errors(place: object) -> Iterator[None]:
    """Put `place`, such as a file's name, in front of the message of any LrnError."""
    try:
        yield
    except LrnError as error:
        raise type(error)(f"{place}: {error.detail}") from None

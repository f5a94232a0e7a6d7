"""Scalar parameters in a URL's query."""

from typing import Any
from urllib.parse import parse_qsl

from ..spec.jsontext import check_size, unique_keys
from ..spec.parameters import scalar


def parse(query: bytes) -> dict[str, Any]:
    check_size(len(query), "query")
    # No value holds a space, so a plus sign is the one of 1e+3.
    pairs = parse_qsl(query.decode("latin-1").replace("+", "%2B"), keep_blank_values=True)
    return unique_keys([(name, scalar(text)) for name, text in pairs])

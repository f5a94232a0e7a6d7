"""Scalar parameters in a URL's query."""

import re
from typing import Any
from urllib.parse import parse_qsl

from service.jsontext import check_size, unique_keys

_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TRUTHS = {"true": True, "false": False}


def parse(query: bytes) -> dict[str, Any]:
    check_size(len(query), "query")
    # No value holds a space, so a plus sign is the one of 1e+3.
    pairs = parse_qsl(query.decode("latin-1").replace("+", "%2B"), keep_blank_values=True)
    return unique_keys([(name, scalar(text)) for name, text in pairs])


def scalar(text: str) -> Any:
    """A number or a truth value if the text spells one. Each field's rule judges the rest."""
    if _NUMBER.fullmatch(text):
        return int(text) if text.isdigit() and len(text) < 100 else float(text)
    return _TRUTHS.get(text.lower(), text)

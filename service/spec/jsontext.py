"""Parses small JSON documents strictly, in any encoding that editors and shells save them in."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..errors import (
    InvalidDescriptorError,
    LimitExceededError,
    MalformedRequestError,
    safe_repr,
)

MAX_DESCRIPTOR_BYTES = 64 << 10
MAX_NESTING = 16

# This matches JSON after a shell has kept the single quotes around it, or removed the double ones.
_MANGLED_BY_SHELL = re.compile(r"\s*('\s*\{|\{ ?\w+ ?:)")
_COMMON_MISTAKES = {
    "a comment": ("//", "/*", "#"),
    "a Markdown fence": ("```",),
    "a single or curly quote": ("'", "\u2018", "\u201c"),
}


def decode_text(data: bytes, what: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise MalformedRequestError(
            f"{what}: expected UTF-8 or UTF-16 text, found an invalid byte at offset {error.start}"
        ) from None


def check_size(size: int, what: str) -> None:
    if size > MAX_DESCRIPTOR_BYTES:
        raise LimitExceededError(
            f"{what}: expected at most {MAX_DESCRIPTOR_BYTES} bytes of JSON beside the tensor data"
        )


def parse_bytes(data: bytes, what: str) -> Any:
    check_size(len(data), what)
    return parse_text(decode_text(data, what), what)


def parse_text(text: str, what: str, loads: Callable[[str], Any] | None = None) -> Any:
    """Parse JSON with `loads`, limit its nesting, and name `what` in any error."""
    try:
        document = (loads or _DECODER.decode)(text)
    except json.JSONDecodeError as error:
        raise MalformedRequestError(f"{what}: not valid JSON: {_describe_error(error)}") from None
    except RecursionError:
        raise _too_deep(what) from None
    if text.count("{") + text.count("[") > MAX_NESTING and _deeper_than(document, MAX_NESTING):
        raise _too_deep(what)
    if "\\u" in text:  # only an escape can spell a surrogate
        _check_unicode(document, what)
    return document


def _check_unicode(document: Any, what: str) -> None:
    """Refuse half of a surrogate pair, which no reply, log or file name could hold as UTF-8."""
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        found = safe_repr(error.object[error.start])
        raise MalformedRequestError(
            f"{what}: expected Unicode text, found the lone surrogate {found}"
        ) from None


def _describe_error(error: json.JSONDecodeError) -> str:
    """Name the mistake if it is a usual one. The parser says only what it expected."""
    before, after = error.doc[: error.pos].strip(), error.doc[error.pos :].lstrip()
    if not before and not after:
        return "it is empty"
    if _MANGLED_BY_SHELL.match(error.doc):
        return (
            "its quotes are not JSON's, as happens to text in single quotes in cmd.exe and "
            "PowerShell; put it in a file, and give curl @FILE"
        )
    # Python 3.13 reports the position of a trailing comma. Earlier versions report what follows it.
    if re.match(r",\s*[]}]", before[-1:] + after) or re.match(r",\s*[]}]", after):
        return f"found a trailing comma near line {error.lineno}"
    for mistake, starts in _COMMON_MISTAKES.items():
        if after.startswith(starts):
            return f"found {mistake} in line {error.lineno}"
    return str(error)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidDescriptorError(f"{safe_repr(key)}: given twice")
    return mapping


def _integer(digits: str) -> int | float:
    # `int` refuses thousands of digits. As a float, such a number gets the field's usual error.
    return int(digits) if len(digits) < 100 else float(digits)


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_int=_integer)


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(child, levels - 1) for child in children)


def _too_deep(what: str) -> LimitExceededError:
    return LimitExceededError(f"{what}: expected at most {MAX_NESTING} levels of nesting")

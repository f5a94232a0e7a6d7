"""Small JSON documents, read strictly and as editors and shells really save them."""

import json
from typing import Any

from service.errors import InvalidDescriptorError, LimitExceededError, MalformedRequestError, shown

MAX_DESCRIPTOR_BYTES = 64 << 10
MAX_NESTING = 16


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


def parse_text(text: str, what: str) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=unique_keys, parse_int=_integer)
    except json.JSONDecodeError as error:
        raise MalformedRequestError(f"{what}: not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(what) from None
    if _deeper_than(document, MAX_NESTING):
        raise _too_deep(what)
    return document


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InvalidDescriptorError(f"{shown(key)}: given twice")
        mapping[key] = value
    return mapping


def _integer(digits: str) -> int | float:
    # Python refuses to convert thousands of digits; as a float they fail the field's own rule.
    return int(digits) if len(digits) < 100 else float(digits)


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(child, levels - 1) for child in children)


def _too_deep(what: str) -> LimitExceededError:
    return LimitExceededError(f"{what}: expected at most {MAX_NESTING} levels of nesting")

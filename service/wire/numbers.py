"""Tensors as flat or nested JSON arrays. Converting in pieces keeps few Python objects alive."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from ..errors import InvalidTensorError, MalformedRequestError
from ..spec.arrays import Array
from . import PIECE_BYTES

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_QUOTED_NON_FINITE = np.array([f'"{name}"'.encode() for name in _NON_FINITE], object)
_WHITESPACE = b" \t\r\n"
_NUMERIC = b"0123456789+-.eE," + _WHITESPACE
_BLANK_BRACKETS = bytes.maketrans(b"[]", b"  ")
_PIECE_ELEMENTS = 1 << 13
_OPEN, _CLOSE, _COMMA = b"[],"


def is_nested(text: memoryview) -> bool:
    return bytes(text[1:PIECE_BYTES]).lstrip().startswith(b"[")


def decode(name: str, text: memoryview, out: Array) -> None:
    """Parse a JSON array into `out`, a packed array whose shape any nesting must match."""
    flat = out.reshape(-1)
    shape = out.shape if is_nested(text) else flat.shape
    count, shaped = 0, True
    for piece in _pieces(name, text):
        values = _values(name, piece.translate(_BLANK_BRACKETS))
        if count + len(values) <= flat.size:
            shaped = shaped and _brackets_fit(piece, count, shape)
            _store(name, values, flat[count : count + len(values)], count)
        count += len(values)
    if count != flat.size:
        raise InvalidTensorError(
            f"{name}: expected {flat.size} numbers for sizes {list(out.shape)}, found {count}"
        )
    if not shaped:
        raise InvalidTensorError(
            f"{name}: expected a flat array, or one nested as the sizes {list(out.shape)}"
        )


def _pieces(name: str, text: memoryview) -> Iterator[bytes]:
    """Cut the text into pieces at commas, and drop those commas."""
    start = 0
    while len(text) - start > PIECE_BYTES:
        ahead = bytes(text[start : start + PIECE_BYTES])
        # Parsing holds the GIL, and numbers are slow to parse, so their pieces are shorter.
        cut = ahead.find(b",", PIECE_BYTES // 8)
        piece = ahead[: cut if cut > 0 else max(ahead.rfind(b","), 0)]
        if not piece.strip(b"[]" + _WHITESPACE):
            raise MalformedRequestError(f"{name}: expected numbers with commas between them")
        yield piece
        start += len(piece) + 1
    last = bytes(text[start:])
    if start and not last.strip(b"[]" + _WHITESPACE):
        raise MalformedRequestError(f"{name}: expected a number after the last comma")
    yield last


def _values(name: str, piece: bytes) -> Array:
    try:
        if not piece.translate(None, _NUMERIC):
            return np.array(orjson.loads(b"[" + piece + b"]"), np.float64)
        items = json.loads(f"[{piece.decode()}]", parse_constant=str, parse_int=float)
        return np.array([_to_float(item) for item in items], np.float64)
    except (ValueError, RecursionError):
        raise MalformedRequestError(
            f'{name}: expected only JSON numbers, "NaN", "Infinity" and "-Infinity" in the array'
        ) from None


def _to_float(item: Any) -> float:
    if isinstance(item, float) and math.isfinite(item):
        return item
    if isinstance(item, str) and item in _NON_FINITE:
        return _NON_FINITE[item]
    raise ValueError


def _store(name: str, values: Array, out: Array, first: int) -> None:
    with np.errstate(over="ignore"):
        out[...] = values
    overflowed = np.isinf(out) & np.isfinite(values)
    if overflowed.any():
        raise InvalidTensorError(
            f"{name}: element {first + overflowed.argmax()} is too large for {out.dtype.name}"
        )


def _brackets_fit(piece: bytes, first: int, shape: tuple[int, ...]) -> bool:
    """Whether the piece's brackets match `shape`. `first` is the flat index of its first value."""
    text = np.frombuffer(piece.translate(None, _WHITESPACE), np.uint8)
    commas = np.flatnonzero(text == _COMMA)
    starts, ends = np.append(0, commas + 1), np.append(commas, len(text)) - 1
    index = np.arange(first, first + len(starts))
    brackets = 0
    for depth in range(len(shape)):
        period = math.prod(shape[len(shape) - 1 - depth :])
        opening, closing = starts[index % period == 0], ends[(index + 1) % period == 0]
        if (text.take(opening + depth, mode="clip") != _OPEN).any():
            return False
        if (text.take(closing - depth, mode="clip") != _CLOSE).any():
            return False
        brackets += len(opening) + len(closing)
    return brackets == piece.count(b"[") + piece.count(b"]")


def encode(array: Array) -> Iterator[bytes]:
    """Yield JSON nested like the array, with enough digits to restore each element exactly."""
    if array.size <= _PIECE_ELEMENTS:
        yield _dump(array)
        return
    step = _PIECE_ELEMENTS // (array.size // len(array))
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"["
        yield from [_dump(array[start : start + step])[1:-1]] if step else encode(array[start])
    yield b"]"


def _dump(array: Array) -> bytes:
    values = np.ascontiguousarray(array, np.float32)
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    special = values[~np.isfinite(values)]  # orjson writes each of these as null
    if not special.size:
        return text
    if np.isnan(special).all():
        return text.replace(b"null", b'"NaN"')
    names = _QUOTED_NON_FINITE[(special > 0) + 2 * (special < 0)]
    return text.replace(b"null", b"%b") % tuple(names.tolist())

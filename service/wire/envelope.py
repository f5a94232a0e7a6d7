"""Splits a JSON body into a small document and its tensors, which stay unparsed and uncopied."""

import codecs
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ..errors import MalformedRequestError
from ..spec.hints import folded
from ..spec.jsontext import MAX_DESCRIPTOR_BYTES, check_size, parse_bytes
from . import PIECE_BYTES

# Skips to the next key whose value is a string, an array or an object. It never backtracks.
_NEXT_KEY = re.compile(
    rb"""(?: [^"]++ | "(?:[^"\\]++|\\.)*+" (?! \s*+:\s*+["\[{] ) )*+
    ( "(?:[^"\\]++|\\.)*+" ) \s*+:\s*+ (?= ["\[{] )""",
    re.DOTALL | re.VERBOSE,
)
# What JSON.stringify makes of a typed array, of a Node.js Buffer and of an ArrayBuffer.
_JAVASCRIPT_BYTES = re.compile(rb'\{\s*("0"\s*:|"type"\s*:\s*"Buffer"|\})')
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Treat comments, Markdown fences and shell quotes as JSON too, so the parser explains the mistake.
_JSON_STARTS = (b"{", b"[", *_BOMS, b"//", b"/*", b"```", b"'")


class TensorText(NamedTuple):
    """The inside of a JSON string, or a JSON array with its brackets."""

    text: memoryview
    is_string: bool


class Envelope(NamedTuple):
    document: Any  # each tensor is replaced by its index in `tensors`, as a string
    tensors: list[TensorText]

    def tensor(self, name: str, placeholder: Any) -> TensorText:
        if not isinstance(placeholder, str):
            raise MalformedRequestError(f"{name}: expected a base64 string or an array of numbers")
        return self.tensors[int(placeholder)]


def may_be_json(start: bytes) -> bool:
    """Whether a body that starts with these bytes was meant as JSON."""
    start = start.lstrip(b" \t\r\n\0")  # big-endian UTF-16 starts with a zero
    return not start or start.startswith(_JSON_STARTS)


def is_utf8(body: memoryview) -> bool:
    return json.detect_encoding(bytes(body[:4])).startswith("utf-8")


def as_utf8(body: memoryview, out: memoryview) -> memoryview:
    """Convert UTF-16 or UTF-32 into `out`, which needs 1.5 times the body's size."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(bytes(body[:4])))()
    length = 0
    try:
        for start in range(0, len(body), PIECE_BYTES):
            piece = bytes(body[start : start + PIECE_BYTES])
            converted = decoder.decode(piece, start + PIECE_BYTES >= len(body)).encode()
            out[length : length + len(converted)] = converted
            length += len(converted)
    except UnicodeError:
        raise MalformedRequestError("body: expected UTF-8 or UTF-16 text, found neither") from None
    return out[:length]


def split(body: memoryview, tensor_keys: Collection[str]) -> Envelope:
    """Cut out each string or array that is the value of one of `tensor_keys`."""
    keys = {folded(key).encode(): key for key in tensor_keys}
    skeleton = bytearray()
    tensors: list[TensorText] = []
    copied = at = 0
    while match := _NEXT_KEY.match(body, at, copied + MAX_DESCRIPTOR_BYTES - len(skeleton)):
        at, quoted = match.end(), match[1]
        key = (_unescaped(quoted) if b"\\" in quoted else quoted[1:-1]).replace(b"_", b"").lower()
        if key not in keys:
            continue
        if _JAVASCRIPT_BYTES.match(body, at):
            raise MalformedRequestError(
                f"{keys[key]}: found an object, as JSON.stringify makes of a typed array or a "
                "buffer; send Array.from(typedArray), or use the binary form"
            )
        if body[at] != ord("{"):
            skeleton += body[copied:at].tobytes() + b'"%d"' % len(tensors)
            tensor, at = _tensor_at(body, at)
            tensors.append(tensor)
            copied = at
    check_size(len(skeleton) + len(body) - copied, "body")
    return Envelope(parse_bytes(bytes(skeleton + body[copied:]), "body"), tensors)


def _unescaped(quoted: bytes) -> bytes:
    try:
        return str(json.loads(quoted.decode())).encode()
    except ValueError:
        return b""  # reported when the whole document is parsed


def _tensor_at(body: memoryview, start: int) -> tuple[TensorText, int]:
    if body[start] == ord('"'):
        end = _find(body, start + 1, b'"')
        return TensorText(body[start + 1 : end], is_string=True), end + 1
    # An array of numbers holds no colon or brace, so it ends before the next of those.
    following = _find(body, start, b":", b"}")
    nearby = max(start, following - MAX_DESCRIPTOR_BYTES)
    last = bytes(body[nearby:following]).rfind(b"]")
    if last < 0:
        raise MalformedRequestError(
            f"body: the array at offset {start} is not closed, or holds more than numbers"
        )
    return TensorText(body[start : nearby + last + 1], is_string=False), nearby + last + 1


def _find(body: memoryview, start: int, *wanted: bytes) -> int:
    for at in range(start, len(body), PIECE_BYTES):
        piece = bytes(body[at : at + PIECE_BYTES])
        if found := [offset for offset in map(piece.find, wanted) if offset >= 0]:
            return at + min(found)
    raise MalformedRequestError("body: not valid JSON: it ends within a tensor; was it cut short?")

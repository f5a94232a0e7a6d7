"""base64 inside JSON strings. Line breaks, the URL-safe alphabet and missing padding are fine."""

import json
import re
from collections.abc import Iterator

import pybase64

from ..errors import MalformedRequestError
from . import PIECE_BYTES

_ALPHABET = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_UNFINISHED_ESCAPE = re.compile(rb"\\(u[0-9a-fA-F]{0,3})?\Z")


def decode(name: str, text: memoryview) -> Iterator[bytes]:
    """Yield the decoded bytes in pieces. `name` is the field that an error names."""
    if bytes(text[:5]) == b"data:":
        raise MalformedRequestError(
            f"{name}: expected base64, found a data: URL; send only what follows its comma"
        )
    escape = carry = b""
    padding = 0
    for start in range(0, len(text), PIECE_BYTES):
        piece = text[start : start + PIECE_BYTES]
        if not (escape or carry or padding) and piece[-1] != ord("="):
            try:
                decoded = pybase64.b64decode(piece, validate=True)
            except ValueError:
                pass
            else:
                yield decoded
                continue
        cleaned, escape = _unescape(name, escape + bytes(piece))
        digits = cleaned.rstrip(b"=")
        if padding and digits:
            raise _bad_character(name, b"=")
        padding += len(cleaned) - len(digits)
        digits = carry + digits
        whole = len(digits) & -4
        carry = digits[whole:]
        yield _decode_digits(name, digits[:whole])
    if escape or len(carry) == 1 or padding not in (0, -len(carry) % 4):
        raise MalformedRequestError(f"{name}: the base64 has an impossible length or wrong padding")
    yield _decode_digits(name, carry)


def _unescape(name: str, piece: bytes) -> tuple[bytes, bytes]:
    """Return the piece as standard base64, and any JSON escape that is cut off at its end."""
    unfinished = _UNFINISHED_ESCAPE.search(piece, max(0, len(piece) - 5))
    rest = unfinished[0] if unfinished else b""
    piece = piece[: len(piece) - len(rest)]
    if b"\\" in piece:
        try:
            piece = json.loads('"' + piece.decode("latin-1") + '"', strict=False).encode("ascii")
        except ValueError:
            raise MalformedRequestError(
                f"{name}: expected base64, found a bad escape or a character beyond ASCII"
            ) from None
    if b"\n" in piece or b"\r" in piece or b"-" in piece or b"_" in piece:
        piece = piece.translate(_URL_SAFE, b"\r\n")
    return piece, rest


def _decode_digits(name: str, digits: bytes) -> bytes:
    try:
        if b"=" not in digits:
            return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        pass
    raise _bad_character(name, digits.translate(None, _ALPHABET)[:1])


def _bad_character(name: str, character: bytes) -> MalformedRequestError:
    found = "'=' before its end" if character == b"=" else f"the character {str(character)[1:]}"
    return MalformedRequestError(f"{name}: expected base64, found {found}")


def encoded_length(size: int) -> int:
    return (size + 2) // 3 * 4


def encode(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), PIECE_BYTES):
        yield pybase64.b64encode(data[start : start + PIECE_BYTES])

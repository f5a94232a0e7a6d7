"""Properties of the parsers that must hold for any bytes. Hypothesis and Atheris both drive them.

What a parser accepts must mean what the standard library says it means. What the standard library
reads as plainly valid, the parser must accept. Each target returns whether its parser accepted.
"""

import base64
import io
import json
import re
import warnings
from contextlib import suppress
from urllib.parse import parse_qsl

import numpy as np

from service.errors import LrnError
from service.spec import jsontext
from service.spec.descriptor import parse_either
from service.wire import base64_text, envelope, npy, numbers, scalars
from tests import requests
from tests.samples import tensor


def parsed(parser, must_accept):
    """The parser's result, or None if it refuses with one of the project's errors."""
    try:
        return parser()
    except LrnError as error:
        assert not must_accept, f"valid input was refused: {error}"  # noqa: PT017
        return None


def or_none(reference):
    try:
        with warnings.catch_warnings(action="ignore"):
            return reference()
    except Exception:
        return None


def descriptor(data):
    def read(text):
        return parse_either(jsontext.parse_bytes(text, "descriptor")).normalised()

    # No other parser knows descriptors, so a seed is the valid input here, however it is spaced.
    is_seed = data.split() == SEEDS[descriptor][0].split() and or_none(lambda: json.loads(data))
    if normalised := parsed(lambda: read(data), is_seed):
        assert read(json.dumps(normalised).encode()) == normalised
    return normalised is not None


def base64_string(data):
    strict = or_none(lambda: base64.b64decode(data, validate=True))
    canonical = strict is not None and base64.b64encode(strict) == data
    decoded = parsed(lambda: b"".join(base64_text.decode("input", memoryview(data))), canonical)
    if decoded is not None:
        text = json.loads('"' + data.decode() + '"', strict=False)
        digits = text.translate(str.maketrans("-_", "+/", "\r\n")).rstrip("=")
        assert decoded == base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    return decoded is not None


def number_array(data):
    text, out = b"[" + data + b"]", np.empty((1, 2, 1, 2), np.float32)
    reference = or_none(lambda: np.array(json.loads(text)))
    plain = (
        reference is not None
        and re.fullmatch(rb"([][ ]{0,5}-?[\d.]{1,8}(e\d)?[][ ]{0,5}(,|\Z))+", data)
        and reference.shape in (out.shape, (out.size,))
    )
    accepted = parsed(lambda: numbers.decode("input", memoryview(text), out) or True, plain)
    if accepted:
        expected = np.array(json.loads(text), np.float64).astype(np.float32)
        found = out if numbers.is_nested(memoryview(text)) else out.ravel()
        np.testing.assert_array_equal(found, expected, strict=True)
    return bool(accepted)


def json_body(data):
    def split():
        body = memoryview(data)
        if not envelope.is_utf8(body):
            body = envelope.as_utf8(body, memoryview(bytearray(len(body) * 3 // 2)))
        return envelope.split(body, ["input"])

    # Written again by the standard library, a valid body has no repeated key or odd escape.
    whole = or_none(lambda: json.loads(data))
    plain = (
        isinstance(whole, dict)
        and len(data) < 1000
        and or_none(lambda: json.dumps(whole).encode()) == data
        and list(whole) == ["descriptor", "input"]
        and re.fullmatch(r'"[\w+/=]*"|[][\d.e, -]*', json.dumps(whole["input"]))
        and not re.search(r'input"|[{[]{6}', json.dumps(whole["descriptor"]).lower())
    )
    found = parsed(split, plain)
    if found and isinstance(found.document, dict) and isinstance(found.document.get("input"), str):
        text = found.tensor("input", found.document["input"])
        with suppress(ValueError):  # the tensor's own text is judged later
            expected, part = json.loads(data)["input"], bytes(text.text).decode()
            assert repr(json.loads(f'"{part}"' if text.is_string else part)) == repr(expected)
    return found is not None


def npy_file(data):
    def read():
        length = npy.header_length("input", data[: npy.PREFIX_BYTES])
        return length, npy.read_checked_header("input", data[:length])

    # NumPy would allocate whatever a damaged header promises, so it is shown only short shapes.
    array = None if re.search(rb"\d{6}", data) else or_none(lambda: np.load(io.BytesIO(data)))
    plain = isinstance(array, np.ndarray) and array.dtype == "f4" and array.ndim == 4 and array.size
    found = parsed(read, plain)
    if found and found[1].data_bytes == len(data) - found[0] and data[6:8] == b"\1\0":
        loaded = np.load(io.BytesIO(data))
        assert (loaded.shape, loaded.dtype) == (found[1].shape, found[1].dtype)
    return found is not None


def query_string(data):
    pairs = parse_qsl(data.decode("latin-1").replace("+", "%2B"), keep_blank_values=True)
    given = parsed(lambda: scalars.parse_query(data), len(dict(pairs)) == len(pairs) < 1000)
    if given is not None:
        assert list(given) == [name for name, _ in pairs]
        for (_, text), value in zip(pairs, given.values(), strict=True):
            if isinstance(value, bool):
                assert str(value).lower() == text.lower()
            elif isinstance(value, str):
                assert value == text
                assert not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?|true|false", text)
            else:
                assert float(value) == float(text)
    return given is not None


_X = tensor((1, 2, 1, 2))
_STRIDED = {"Type": "BUFFER", "Desc": {"Sizes": _X.shape, "Strides": [9, 3, 0, 2], "Flags": [0]}}
SEEDS = {
    descriptor: [
        json.dumps(
            {
                "type": "LOCAL_RESPONSE_NORMALIZATION",
                "desc": requests.descriptor(_X, OutputTensor=_STRIDED),
            }
        ).encode()
    ],
    base64_string: [b"QUJDRA==", rb"QU\/D\r\nR\u002B-_QQ"],
    number_array: [b'1, -2.5e3, "NaN", -Infinity', b"[[[1, 2]], [[3, 4]]]"],
    json_body: [requests.encode(form, _X)["content"] for form in ("base64", "nested")],
    npy_file: [requests.npy(_X), requests.npy(np.asfortranarray(_X), (3, 0))],
    query_string: [b"LocalSize=5&Alpha=1e+3&CrossChannel=false"],
}

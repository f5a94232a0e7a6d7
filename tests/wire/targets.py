"""Properties of the parsers that must hold for any bytes. Hypothesis and Atheris both drive them.

A parser may refuse its input with the project's own errors. What it accepts must mean what the
standard library says it means.
"""

import base64
import io
import json
from contextlib import suppress

import numpy as np

from service.errors import LrnError
from service.spec import jsontext
from service.spec.descriptor import parse_either
from service.wire import base64_text, envelope, npy, numbers, query
from tests import requests
from tests.samples import tensor


def descriptor(data):
    with suppress(LrnError):
        normalised = parse_either(jsontext.parse_bytes(data, "descriptor")).normalised()
        assert parse_either(json.loads(json.dumps(normalised))).normalised() == normalised


def base64_string(data):
    with suppress(LrnError):
        decoded = b"".join(base64_text.decode("input", memoryview(data)))
        text = json.loads('"' + data.decode() + '"', strict=False)
        digits = text.translate(str.maketrans("-_", "+/", "\r\n")).rstrip("=")
        assert decoded == base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)


def number_array(data):
    out = np.empty((1, 2, 1, 2), np.float32)
    with suppress(LrnError):
        nested = numbers.decode("input", memoryview(b"[" + data + b"]"), out)
        expected = np.array(json.loads(b"[" + data + b"]"), np.float64).astype(np.float32)
        np.testing.assert_array_equal(out if nested else out.ravel(), expected, strict=True)


def json_body(data):
    with suppress(LrnError):
        body = memoryview(data)
        split = envelope.split(
            body if envelope.is_utf8(body) else envelope.as_utf8(body), ["input"]
        )
        if isinstance(split.document, dict) and isinstance(split.document.get("input"), str):
            text = split.tensor("input", split.document["input"])
            with suppress(ValueError):  # the tensor's own text is judged later
                whole = json.loads(data)["input"]
                part = bytes(text.text).decode()
                assert repr(json.loads(f'"{part}"' if text.is_string else part)) == repr(whole)


def npy_file(data):
    with suppress(LrnError):
        length = npy.header_length("input", data[: npy.PREFIX_BYTES])
        header = npy.parse_header("input", data[:length])
        if header.data_bytes == len(data) - length and data[6:8] == b"\1\0":
            assert np.load(io.BytesIO(data)).shape == header.shape


def query_string(data):
    with suppress(LrnError):
        scalars = query.parse(data)
        assert all(isinstance(value, str | int | float) for value in scalars.values())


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

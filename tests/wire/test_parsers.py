import base64
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service import errors
from service.spec import jsontext
from service.wire import base64_text, envelope, npy, numbers, scalars
from tests.samples import tensor
from tests.wire import targets

FRAGMENTS = [*(bytes([each]) for each in b'"\\[]{},:= -e09\xff'), b"\\u", b"null", b"9" * 30, b""]


@pytest.fixture(params=[24, base64_text.PIECE_BYTES])
def _pieces(request, monkeypatch):
    """Short pieces too, so that every construct falls across a boundary somewhere."""
    for module in (base64_text, envelope, numbers):
        monkeypatch.setattr(module, "PIECE_BYTES", request.param)


pytestmark = pytest.mark.usefixtures("_pieces")


def decoded(text):
    return b"".join(base64_text.decode("input", memoryview(text)))


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
@settings(max_examples=300)
@given(data=st.data())
def test_mutated_input_is_refused_or_read_rightly(target, data):
    text = bytearray(data.draw(st.sampled_from(targets.SEEDS[target])))
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(text)))
        text[at : at + data.draw(st.integers(0, 3))] = data.draw(st.sampled_from(FRAGMENTS))
    target(bytes(text))


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_every_seed_is_accepted_and_a_parser_that_refuses_all_fails(target, monkeypatch):
    assert all(map(target, targets.SEEDS[target]))

    def refuse(*_):
        raise errors.MalformedRequestError("no")

    parsers = {base64_text: "decode", numbers: "decode", envelope: "split"}
    more = {npy: "read_checked_header", jsontext: "parse_bytes", scalars: "parse_query"}
    for module, name in (parsers | more).items():
        monkeypatch.setattr(module, name, refuse)
    with pytest.raises(AssertionError, match="valid input was refused"):
        list(map(target, targets.SEEDS[target]))


@pytest.mark.parametrize(
    "write",
    [
        base64.b64encode,
        lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
        lambda data: base64.encodebytes(data).replace(b"\n", rb"\r\n"),
        base64.encodebytes,  # pasted into JSON by a shell, with raw line breaks
        lambda data: base64.b64encode(data).replace(b"/", rb"\/"),  # PHP
        lambda data: base64.b64encode(data).replace(b"+", rb"\u002B").replace(b"=", rb"\u003d"),
    ],
)
def test_base64_as_libraries_write_it(write):
    for length in range(200):
        data = np.random.default_rng(length).bytes(length)
        assert decoded(write(data)) == data


@pytest.mark.parametrize(
    "bad", [b" ", b"*", b"=", b"==", b"====", b"\xc3\xa9", rb"\t", rb"\x", b"\0"]
)
def test_no_other_character_is_skipped(bad):
    for at in range(60):
        with pytest.raises(errors.MalformedRequestError, match="base64"):
            decoded(b"A" * at + bad + b"A" * (64 - at))


@pytest.mark.parametrize("text", [b"A", b"AA=", b"AAA==", b"AAAA=", b"AAAA\\"])
def test_impossible_base64_endings(text):
    with pytest.raises(errors.MalformedRequestError):
        decoded(text)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 1, 4), (1, 2, 3, 9000), (9000, 1, 1, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_numbers_survive_the_round_trip(shape, dtype, monkeypatch):
    monkeypatch.setattr(numbers, "PIECE_BYTES", max(numbers.PIECE_BYTES, 40, np.prod(shape) // 4))
    x = tensor(shape, dtype)
    x.ravel()[1:4] = [np.nan, np.inf, -np.inf][: x.size - 1]
    for array in (x, x.ravel()):
        text = b"".join(numbers.encode(array))
        np.testing.assert_array_equal(np.array(json.loads(text), dtype), array, strict=True)
        out = np.zeros_like(x)
        assert numbers.is_nested(memoryview(text)) == (array is x)
        numbers.decode("input", memoryview(text), out)
        np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(
    "text",
    [
        b"[]",
        b"[1,2,3]",
        b"[1,2,3,4,5]",
        b"[1,2,3,4,]",
        b"[1,2,3 4]",
        b"[1,2,3,true]",
        b"[1,2,3,null]",
        b'[1,2,3,"4"]',
        b"[1,2,3,1e39]",
        b"[1,2,3,1e999]",
        b"[NaN,2,3,1e999]",
        b"[1,2,3,[4]]",
        b"[[1,2],[3,4]]",
        b"[[[[1],[2]],[[3],[4]]]]",
        b"[[[[1,2]],[[3,4]]]]]",
        b"[[[[1,2]],3[[,4]]]]",
    ],
)
def test_wrong_number_arrays_are_refused(text):
    with pytest.raises(errors.LrnError, match="input: "):
        numbers.decode("input", memoryview(text), np.empty((1, 2, 1, 2), np.float32))

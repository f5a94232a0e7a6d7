"""Requests and the reading of their replies, with no I/O."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import httpx
import numpy as np
import orjson
import pybase64

from service.errors import ConnectionFailedError, LrnError
from service.spec import arrays
from service.spec.arrays import INPUT_NAMES, Array
from service.spec.parameters import Parameters, scalar_fields
from service.wire import BINARY, JSON, base64_text

Encoding = Literal["binary", "base64"]

_SLICE_BYTES = 1 << 19


class Call:
    """A request whose reply is JSON. It can be sent again after a failure."""

    def __init__(self, method: str, path: str, body: bytes = b"") -> None:
        self.method, self.path, self._body = method, path, body
        self.headers = {"Content-Type": JSON} if body else {}
        self.result: Any = None
        self._received = bytearray()

    def body(self) -> bytes | Iterator[bytes]:
        return self._body

    def begin(self, response: httpx.Response) -> None:
        self._received.clear()

    def feed(self, piece: bytes) -> None:
        self._received += piece

    def finish(self) -> None:
        try:
            self.result = orjson.loads(self._received)
        except ValueError:
            raise not_our_service(self.path) from None


class Notice(Call):
    """A request whose reply is empty."""

    def finish(self) -> None:
        pass


def not_our_service(path: str) -> LrnError:
    return LrnError(f"the reply to {path} is not an LRN service's; check the URL")


class Place(NamedTuple):
    """Where an array lies in shared memory."""

    region: str
    offset: int


class Part(Call):
    """The operator or its gradient on some images. The last operand receives the result."""

    def __init__(
        self,
        parameters: Parameters,
        operands: Sequence[Array],
        encoding: Encoding,
        places: Sequence[Place | None],
    ) -> None:
        gradient = len(operands) == 3
        super().__init__("POST", "lrn/grad" if gradient else "lrn")
        self._out, self._encoding = operands[-1], encoding
        self._output_key = "output_gradient" if gradient else "output"
        keys = (*INPUT_NAMES[: len(operands) - 1], self._output_key)
        self.places = {key: place for key, place in zip(keys, places, strict=True) if place}
        sent = {
            key: array if key in self.places else _dense(array, keep=key != self._output_key)
            for key, array in zip(keys, operands, strict=True)
        }
        names = ("InputGradientTensor", "OutputGradientTensor") if gradient else ("OutputTensor",)
        tensors = zip(("InputTensor", *names), map(_describe, sent.values()), strict=True)
        self._descriptor = orjson.dumps(dict(tensors) | scalar_fields(parameters))
        self._payloads = {key: _bytes_of(it) for key, it in sent.items() if key not in self.places}
        self._target, self._sink = sent[self._output_key], self._payloads.pop(self._output_key, b"")
        self._filled = 0
        if encoding == "binary":
            self.headers = {"Content-Type": BINARY, "LRN-Descriptor": self._descriptor.decode()}
            length = sum(map(len, self._payloads.values()))
        else:
            self.headers = {"Content-Type": JSON}
            length = sum(map(len, self._as_json(dict.fromkeys(self._payloads, b""))))
            length += sum(base64_text.encoded_length(len(it)) for it in self._payloads.values())
        self.headers["Content-Length"] = str(length)

    def body(self) -> Iterator[bytes]:
        if self._encoding == "base64":
            yield from self._as_json(self._payloads)
            return
        for payload in self._payloads.values():
            for start in range(0, len(payload), _SLICE_BYTES):
                yield payload[start : start + _SLICE_BYTES]

    def _as_json(self, payloads: Mapping[str, Any]) -> Iterator[bytes]:
        before = b'{"descriptor":' + self._descriptor
        for key, place in self.places.items():
            before += b',"%s":%s' % (key.encode(), orjson.dumps(place._asdict()))
        for key, payload in payloads.items():
            yield before + b',"%s":"' % key.encode()
            yield from base64_text.encode(payload)
            before = b'"'
        yield before + b"}"

    def begin(self, response: httpx.Response) -> None:
        if "lrn-backend" not in response.headers:
            raise not_our_service(self.path)
        super().begin(response)
        self._filled = 0

    def feed(self, piece: bytes) -> None:
        (self._store if self._encoding == "binary" else super().feed)(piece)

    def _store(self, piece: bytes) -> None:
        end = self._filled + len(piece)
        if end > len(self._sink):
            raise not_our_service(self.path)
        self._sink[self._filled : end] = piece
        self._filled = end

    def finish(self) -> None:
        if self._encoding == "base64" and self._sink:
            super().finish()
            self._store(pybase64.b64decode(self.result[self._output_key], validate=True))
        if self._filled != len(self._sink):
            raise ConnectionFailedError(
                f"the reply ended after {self._filled} of {len(self._sink)} bytes"
            )
        if self._target is not self._out:
            self._out[...] = self._target


def _dense(array: Array, keep: bool) -> Array:
    """The array itself if its memory can travel as it lies, whatever the order of its axes."""
    little = array.dtype.newbyteorder("<")
    if array.dtype == little and array.transpose(arrays.memory_order(array)).flags.c_contiguous:
        return array
    return np.ascontiguousarray(array, little) if keep else np.empty(array.shape, little)


def _bytes_of(array: Array) -> Any:
    return memoryview(array.transpose(arrays.memory_order(array)).reshape(-1).view(np.uint8))


def _describe(array: Array) -> dict[str, Any]:
    tensor = {"DataType": array.dtype.name.upper(), "Sizes": array.shape}
    if not array.flags.c_contiguous:
        steps = zip(array.shape, array.strides, strict=True)
        tensor["Strides"] = [step // array.itemsize if size > 1 else 0 for size, step in steps]
    return tensor


def images_per_part(
    operands: Sequence[Array], encoding: Encoding, limits: Mapping[str, int], concurrency: int
) -> int:
    """The whole batch if the server takes it, or else so many that all parts in flight fit."""
    inputs, images = len(operands) - 1, len(operands[0])
    text = 4 / 3 if encoding == "base64" else 1
    memory_per_byte = 2.5 * text * inputs if encoding == "base64" else inputs + 1
    # The margins cover the server's rounding of buffers, its scratch and the descriptor.
    by_memory = 0.85 * limits.get("max_request_memory_bytes", math.inf) / memory_per_byte
    by_body = (limits.get("max_body_bytes", math.inf) - (0 if text == 1 else 1024)) / (
        text * inputs
    )
    by_size = min(limits.get("max_tensor_bytes", math.inf), by_body)
    if operands[0].nbytes <= min(by_size, by_memory):
        return images
    return max(
        1, int(min(by_size, by_memory / concurrency, 64 << 20) * images // operands[0].nbytes)
    )

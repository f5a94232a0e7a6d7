"""Builds requests and parses their replies. No I/O happens here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import httpx
import numpy as np
import orjson
import pybase64

from ..errors import ConnectionFailedError, LrnError
from ..spec import arrays
from ..spec.arrays import INPUT_NAMES, Array
from ..spec.parameters import Parameters, scalar_fields
from ..wire import BINARY, JSON, base64_text
from .shared import SdkRegion

Encoding = Literal["binary", "base64"]

_SLICE_BYTES = 1 << 19


class Message:
    """A request whose reply is a JSON object. It can be sent any number of times."""

    output_region: SdkRegion | None = None  # this is set if the server writes the result in place

    def __init__(self, method: str, path: str, document: Mapping[str, Any] | None = None) -> None:
        self.method, self.path = method, path
        self._body, self.headers = b"", {}
        if document is not None:
            self._body = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
            self.headers["Content-Type"] = JSON
        self.headers["Content-Length"] = str(len(self._body))
        self.is_needed: Callable[[], bool] = lambda: True  # checked once it has a connection slot
        self.regions: dict[SdkRegion, int] = {}  # maps each region in it to the generation used
        self.result: dict[str, Any] = {}
        self._received = bytearray()

    def body(self) -> Iterator[bytes]:
        yield self._body

    def begin(self, response: httpx.Response) -> None:
        """Start on a successful reply, whose body then comes through `feed`."""
        self._received.clear()

    def feed(self, piece: bytes) -> None:
        self._received += piece

    def finish(self) -> None:
        try:
            self.result = {**orjson.loads(self._received)}
        except (ValueError, TypeError):
            raise self._foreign_reply() from None

    def _foreign_reply(self) -> LrnError:
        return LrnError(f"the reply to {self.path} is not an LRN service's; check the URL")


class Registration(Message):
    """Registers or unregisters a region. The reply is empty."""

    def __init__(
        self, action: Literal["register", "unregister"], region: SdkRegion, generation: int
    ) -> None:
        document = {"key": region.key, "byte_size": len(region.addresses)}
        path = f"v2/systemsharedmemory/region/{region.name(generation)}/{action}"
        super().__init__("POST", path, document if action == "register" else None)

    def finish(self) -> None:
        pass


class Part(Message):
    """A request for LRN or its gradient on part of a batch. The last operand receives the result.

    An operand with a region goes by reference, which only the JSON form can express.
    """

    def __init__(
        self,
        parameters: Parameters,
        operands: Sequence[Array],
        encoding: Encoding,
        regions: Sequence[SdkRegion | None],
    ) -> None:
        gradient = len(operands) == 3
        super().__init__("POST", "lrn/grad" if gradient else "lrn")
        self.regions = {region: region.generation for region in regions if region}
        self.output_region = regions[-1]
        self._out, self._encoding = operands[-1], "base64" if self.regions else encoding
        self._output_key = "output_gradient" if gradient else "output"
        keys = (*INPUT_NAMES[: len(operands) - 1], self._output_key)
        self._references = {
            key: {
                "region": region.name(self.regions[region]),
                "offset": array.ctypes.data - region.addresses.start,
            }
            for key, array, region in zip(keys, operands, regions, strict=True)
            if region
        }
        sent = {
            key: array if key in self._references else _dense(array, copy=key != self._output_key)
            for key, array in zip(keys, operands, strict=True)
        }
        names = ("InputGradientTensor", "OutputGradientTensor") if gradient else ("OutputTensor",)
        tensors = zip(("InputTensor", *names), map(_describe, sent.values()), strict=True)
        self._descriptor = orjson.dumps(dict(tensors) | scalar_fields(parameters))
        self._payloads = {
            key: _bytes_of(array) for key, array in sent.items() if key not in self._references
        }
        self._target, self._sink = sent[self._output_key], self._payloads.pop(self._output_key, b"")
        self._filled = 0
        if self._encoding == "binary":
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
        for key, reference in self._references.items():
            before += b',"%s":%s' % (key.encode(), orjson.dumps(reference))
        for key, payload in payloads.items():
            yield before + b',"%s":"' % key.encode()
            yield from base64_text.encode(payload)
            before = b'"'
        yield before + b"}"

    def begin(self, response: httpx.Response) -> None:
        if "lrn-backend" not in response.headers:
            raise self._foreign_reply()
        super().begin(response)
        self._filled = 0

    def feed(self, piece: bytes) -> None:
        (self._store if self._encoding == "binary" else super().feed)(piece)

    def _store(self, piece: bytes) -> None:
        end = self._filled + len(piece)
        if end > len(self._sink):
            raise self._foreign_reply()
        self._sink[self._filled : end] = piece
        self._filled = end

    def finish(self) -> None:
        if self._encoding == "base64" and self._sink:
            super().finish()
            try:
                self._store(pybase64.b64decode(self.result[self._output_key], validate=True))
            except (KeyError, TypeError, ValueError):
                raise self._foreign_reply() from None
        if self._filled != len(self._sink):
            raise ConnectionFailedError(
                f"the reply ended after {self._filled} of {len(self._sink)} bytes"
            )
        if self._target is not self._out:
            self._out[...] = self._target


def _dense(array: Array, copy: bool) -> Array:
    """Return the array if it is dense and little-endian, in any axis order, or else a new one."""
    little = array.dtype.newbyteorder("<")
    if array.dtype == little and array.transpose(arrays.memory_order(array)).flags.c_contiguous:
        return array
    return np.ascontiguousarray(array, little) if copy else np.empty(array.shape, little)


def _bytes_of(array: Array) -> Any:
    return memoryview(array.transpose(arrays.memory_order(array)).reshape(-1).view(np.uint8))


def _describe(array: Array) -> dict[str, Any]:
    tensor = {"DataType": f"FLOAT{8 * array.itemsize}", "Sizes": array.shape}
    if not array.flags.c_contiguous:
        steps = zip(array.shape, array.strides, strict=True)
        tensor["Strides"] = [step // array.itemsize if size > 1 else 0 for size, step in steps]
    return tensor

"""Steps that the JSON forms of /lrn and of /v2 share."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from service.core.jobs import Job
from service.core.regions import Reference
from service.errors import InvalidTensorError
from service.spec.arrays import Array
from service.spec.descriptor import Descriptor
from service.spec.tensor_descriptor import TensorDescriptor
from service.web.exchange import Exchange, allowed_regions
from service.wire import PIECE_BYTES, base64_text, binary, envelope, numbers
from service.wire.envelope import Envelope, TensorText


async def read_envelope(
    exchange: Exchange, tensor_keys: Collection[str], length: int | None
) -> Envelope:
    """Read `length` bytes of JSON, or the whole body if it is None."""
    if length is None:
        if exchange.body.length is None:
            await exchange.body.read_ahead()  # this finds the length of a short body
        length = exchange.body.length
    text = await exchange.request.read_json(length)
    return await exchange.request.run(lambda: envelope.split(text, tensor_keys), len(text))


async def job(
    exchange: Exchange, descriptor: Descriptor, references: Mapping[str, Reference]
) -> Job:
    """Make the job, and find the tensors that are given by reference in their regions."""
    shared = {}
    if references:
        regions = await allowed_regions(exchange.http)
        for name, reference in references.items():
            shared[name] = regions.resolve(name, reference, descriptor.operands[name])
    return exchange.request.engine.job(descriptor, shared)


class TextInput(NamedTuple):
    """An input that came as base64 or as numbers, and is still to be decoded."""

    name: str
    text: TensorText
    tensor: TensorDescriptor
    shape: Sequence[int]  # the shape that nested arrays must have

    @property
    def numbers_bytes(self) -> int:
        return 0 if self.text.is_string else len(self.text.text)

    @property
    def buffer_bytes(self) -> int:
        """The decoded size. Raises if the text is far too short, so that no memory is reserved."""
        if self.text.is_string:
            return min(self.tensor.accepted_lengths[-1], len(self.text.text) * 3 // 4)
        if (count := math.prod(self.shape)) > max(self.numbers_bytes, PIECE_BYTES):
            raise InvalidTensorError(
                f"{self.name}: expected {count} numbers for sizes {list(self.shape)}, "
                f"found only {self.numbers_bytes} bytes of text"
            )
        return self.tensor.packed_bytes

    async def decode(self, exchange: Exchange, job: Job) -> Array:
        memory = await exchange.request.buffer(job, self.buffer_bytes)
        decode = self._from_base64 if self.text.is_string else self._from_numbers
        await exchange.request.run(
            lambda: decode(memory), len(self.text.text), not self.text.is_string
        )
        return self.tensor.view(memory)

    def _from_numbers(self, memory: Array) -> None:
        out = memory.view(self.tensor.dtype).reshape(self.shape)
        numbers.decode(self.name, self.text.text, out)

    def _from_base64(self, memory: Array) -> None:
        target, length = memoryview(memory), 0
        for piece in base64_text.decode(self.name, self.text.text):
            if length + len(piece) <= len(target):
                target[length : length + len(piece)] = piece
            length += len(piece)
        binary.offsets({self.name: self.tensor}, length)  # this raises if the length is wrong


async def admit(
    exchange: Exchange, job: Job, texts: Collection[TextInput], raw_bytes: Sequence[int] = ()
) -> None:
    """Reserve memory for the inputs still to be decoded, and for binary inputs of `raw_bytes`."""
    buffers = [each.buffer_bytes for each in texts]
    longest_numbers = max((each.numbers_bytes for each in texts), default=0)
    await exchange.request.admit(job, [*buffers, *raw_bytes], longest_numbers)

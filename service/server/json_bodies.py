"""Steps that the JSON forms of /lrn and of /v2 share."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import orjson

from service.errors import InvalidTensorError
from service.server.buffers import capacity
from service.server.engine import Job
from service.server.exchange import Exchange, Piece, Reply
from service.spec.arrays import Array
from service.spec.tensor_descriptor import TensorDescriptor
from service.wire import JSON, PIECE_BYTES, base64_text, binary, envelope, numbers
from service.wire.envelope import Envelope, TensorText

# The text, and the input and output of a base64 request: 1 + 3/4 + 3/4.
_USUAL_EXPANSION = 2.5
_MAX_INLINE_BYTES = 8 << 10
# Python objects and index arrays for one piece of a numbers array, per byte of it.
_NUMBERS_EXPANSION = 48


async def read_envelope(
    exchange: Exchange, tensor_keys: Collection[str], length: int | None
) -> tuple[Envelope, int]:
    """Read `length` bytes, or all if None. Returns them split, and the memory that they hold."""
    if length is None:
        gathered = bytearray()
        while piece := await exchange.upload.read(PIECE_BYTES):
            await exchange.reserve(int(_USUAL_EXPANSION * (len(gathered) + len(piece))))
            gathered += piece
        body, held = memoryview(gathered), len(gathered) * 9 // 8
    else:
        held = capacity(length)
        await exchange.reserve(int(_USUAL_EXPANSION * held))
        body = memoryview(await exchange.buffer(length))
        body = body[: await exchange.upload.fill(body)]

    def split() -> tuple[Envelope, int]:
        text = body if envelope.is_utf8(body) else envelope.as_utf8(body)
        return envelope.split(text, tensor_keys), held + (0 if text is body else len(text))

    return await exchange.work(split, _is_short(body))


def _is_short(text: memoryview) -> bool:
    return len(text) <= _MAX_INLINE_BYTES


def _decoded_bytes(name: str, text: TensorText, tensor: TensorDescriptor) -> int:
    """The buffer that a tensor's text is decoded into. Text that cannot fill it is refused."""
    if text.is_string:
        return min(tensor.accepted_lengths[-1], len(text.text) * 3 // 4)
    count = tensor.packed_bytes // tensor.dtype.itemsize
    if count > max(len(text.text), PIECE_BYTES):
        raise InvalidTensorError(
            f"{name}: expected {count} numbers for sizes {list(tensor.sizes)}, "
            f"found only {len(text.text)} bytes of text"
        )
    return tensor.packed_bytes


def decoding_bytes(name: str, text: TensorText, tensor: TensorDescriptor) -> int:
    scratch = 0 if text.is_string else _NUMBERS_EXPANSION * min(len(text.text), PIECE_BYTES)
    return capacity(_decoded_bytes(name, text, tensor)) + scratch


async def decode_all(
    exchange: Exchange, job: Job, sources: Sequence[tuple[str, TensorText, TensorDescriptor]]
) -> tuple[list[Array], bool]:
    """The tensors, and whether the first came as nested numbers."""

    def work() -> list[tuple[Array, bool]]:
        take = exchange.engine.buffers.take
        return [_decode(*each, take(_decoded_bytes(*each), job.allocator)) for each in sources]

    decoded = await exchange.work(
        work, job.instant and all(_is_short(each[1].text) for each in sources)
    )
    return [array for array, _ in decoded], decoded[0][1]


def _decode(
    name: str, text: TensorText, tensor: TensorDescriptor, memory: Array
) -> tuple[Array, bool]:
    """The tensor as a view of `memory`, and whether it came as nested numbers."""
    if not text.is_string:
        array = tensor.view(memory)
        return array, numbers.decode(name, text.text, array)
    target, length = memoryview(memory), 0
    for piece in base64_text.decode(name, text.text):
        if length + len(piece) <= len(target):
            target[length : length + len(piece)] = piece
        length += len(piece)
    binary.offsets({name: tensor}, length)
    return tensor.view(memory), False


def json_reply(document: Any, tensor: Iterable[Piece], length: int | None) -> Reply:
    """The document, with the tensor's text in place of its last null."""
    before, _, after = orjson.dumps(document).rpartition(b"null")
    pieces = _coalesced(chain([before], tensor, [after]))
    first = next(pieces)
    if len(first) < PIECE_BYTES // 4:
        return Reply(JSON, [first], len(first))
    total = None if length is None else len(before) + length + len(after)
    return Reply(JSON, chain([first], pieces), total)


def _coalesced(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Only the last piece that this yields may be short."""
    pending: list[Piece] = []
    size = 0
    for piece in pieces:
        pending.append(piece)
        size += len(piece)
        if size >= PIECE_BYTES // 4:
            yield b"".join(pending)
            pending, size = [], 0
    if pending:
        yield b"".join(pending)

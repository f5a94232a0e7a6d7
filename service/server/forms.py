"""The four forms of POST /lrn and /lrn/grad. Each reserves, reads, computes and makes the reply."""

import codecs
from functools import partial
from itertools import chain
from typing import Any

import orjson

from service.errors import (
    InvalidDescriptorError,
    InvalidTensorError,
    MalformedRequestError,
    UnsupportedMediaError,
    safe_repr,
)
from service.server import json_bodies
from service.server.buffers import capacity
from service.server.exchange import Exchange, Reply, slices
from service.spec import jsontext
from service.spec.arrays import check_alike
from service.spec.data_types import DataType, data_type_of
from service.spec.descriptor import Descriptor, parse_either
from service.spec.fields import respelled
from service.spec.parameters import scalar_fields
from service.wire import BINARY, JSON, NPY, base64_text, binary, npy, numbers, query

_UNDECLARED = ("", "application/x-www-form-urlencoded")  # the second is what `curl -d` sends
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_JSON_STARTS = (b"{", b"[", *_BOMS, b"//", b"/*", b"```")  # the last three, to name the slip


async def operate(exchange: Exchange, kind: type[Descriptor]) -> Reply:
    form = await _recognise(exchange)
    # Parameters in a place that the form does not read would be ignored without a word.
    if form != NPY and exchange.scope["query_string"]:
        raise InvalidDescriptorError(f"query: only {NPY} takes parameters there, found {form}")
    if form != BINARY and b"lrn-descriptor" in exchange.headers:
        raise InvalidDescriptorError(f"LRN-Descriptor: only {BINARY} takes it, found {form}")
    return await _FORMS[form](exchange, kind)


async def validate(exchange: Exchange) -> Reply:
    if (declared := _media_type(exchange)) not in (JSON, *_UNDECLARED):
        raise UnsupportedMediaError(f"Content-Type: expected {JSON}, found {safe_repr(declared)}")
    jsontext.check_size(exchange.upload.length or 0, "descriptor")
    await exchange.reserve(exchange.upload.length or jsontext.MAX_DESCRIPTOR_BYTES)
    text = await exchange.upload.take(jsontext.MAX_DESCRIPTOR_BYTES + 1)
    body = orjson.dumps(parse_either(jsontext.parse_bytes(text, "descriptor")).summary())
    return Reply(JSON, [body], len(body))


def _media_type(exchange: Exchange) -> str:
    return (
        exchange.headers.get(b"content-type", b"").decode("latin-1").split(";")[0].strip().lower()
    )


async def _recognise(exchange: Exchange) -> str:
    declared = _media_type(exchange)
    if declared in _FORMS:
        return declared
    if declared in _UNDECLARED:
        if b"lrn-descriptor" in exchange.headers:
            return BINARY
        start = await exchange.upload.peek(npy.PREFIX_BYTES)
        if start.startswith(npy.MAGIC):
            return NPY
        if not start.strip() or start.lstrip().startswith(_JSON_STARTS):
            return JSON
    found = safe_repr(declared) if declared else "none"
    raise UnsupportedMediaError(
        f"Content-Type: expected {JSON}, {NPY}, or {BINARY} with an LRN-Descriptor header; "
        f"found {found}"
    )


async def _binary(exchange: Exchange, kind: type[Descriptor]) -> Reply:
    texts = [value for name, value in exchange.scope["headers"] if name == b"lrn-descriptor"]
    if len(texts) != 1:
        raise InvalidDescriptorError(
            f"LRN-Descriptor: expected this header once, with the descriptor's JSON, found it "
            f"{len(texts)} times; a .npy file goes as {NPY} instead"
        )
    job = exchange.engine.job_from_text(kind, texts[0], "LRN-Descriptor")
    tensors, upload = job.descriptor.inputs, exchange.upload
    starts = None if upload.length is None else binary.offsets(tensors, upload.length)
    size = upload.length or binary.longest(tensors)
    await exchange.reserve(capacity(size) + job.working_bytes)
    memory = await exchange.buffer(size, job.allocator)
    length = await upload.fill(memoryview(memory))
    if starts is None or length != size:
        if await upload.peek(1):
            raise binary.wrong_length(tensors, "more")
        starts = binary.offsets(tensors, length)
    inputs = [
        each.view(memory[start:]) for each, start in zip(tensors.values(), starts, strict=True)
    ]
    if not inputs[-1].flags.aligned:
        await exchange.reserve(capacity(size) + job.working_bytes + 2 * inputs[-1].nbytes)
    output = await exchange.compute(job, inputs)
    return Reply(BINARY, slices(output), len(output))


async def _npy(exchange: Exchange, kind: type[Descriptor]) -> Reply:
    scalars, upload = query.parse(exchange.scope["query_string"]), exchange.upload
    headers: list[npy.Header] = []
    memories = []
    for name in kind.input_names():
        length = npy.header_length(name, await upload.peek(npy.PREFIX_BYTES))
        headers.append(header := npy.parse_header(name, await upload.take(length)))
        check_alike(name, header, headers[0])
        strides = [each.strides for each in headers]
        job = exchange.engine.job(
            kind.from_scalars(scalars, data_type_of(header.dtype), header.shape, strides)
        )
        if upload.length is not None and upload.length < length + header.data_bytes:
            raise npy.wrong_length(name, header, upload.length - length)
        inputs_bytes = len(kind.input_names()) * capacity(header.data_bytes)
        await exchange.reserve(inputs_bytes + job.working_bytes)
        memories.append(await exchange.buffer(header.data_bytes, job.allocator))
        if (found := await upload.fill(memoryview(memories[-1]))) < header.data_bytes:
            raise npy.wrong_length(name, header, found)
        if header.dtype.str.startswith(">"):
            await exchange.work(partial(memories[-1].view(header.dtype).byteswap, inplace=True))
    if await upload.peek(1):
        raise InvalidTensorError(f"{name}: expected the body to end with its .npy file, found more")
    tensors = job.descriptor.inputs.values()
    output = await exchange.compute(
        job, [each.view(memory) for each, memory in zip(tensors, memories, strict=True)]
    )
    start = npy.write_header(job.descriptor.output.dtype, header.shape)
    return Reply(NPY, chain([start], slices(output)), len(start) + len(output))


async def _json(exchange: Exchange, kind: type[Descriptor]) -> Reply:
    names = kind.input_names()
    envelope, held = await json_bodies.read_envelope(exchange, names, exchange.upload.length)
    fields = _required(envelope.document, ("descriptor", *names))
    texts = [envelope.tensor(name, fields[name]) for name in names]
    as_base64 = texts[0].is_string
    if texts[-1].is_string != as_base64:
        raise MalformedRequestError(
            f"{names[-1]}: expected the same form as input, base64 or numbers"
        )
    descriptor = kind.parse(fields["descriptor"])
    job = exchange.engine.job(descriptor if as_base64 else _packed(descriptor))
    sources = list(zip(names, texts, job.descriptor.inputs.values(), strict=True))
    decoding = sum(json_bodies.decoding_bytes(*source) for source in sources)
    await exchange.reserve(held + decoding + job.working_bytes)
    inputs, nested = await json_bodies.decode_all(exchange, job, sources)
    output = await exchange.compute(job, inputs)

    document = {"descriptor": descriptor.normalised(), kind.output_name(): None}
    if as_base64:
        text = chain([b'"'], base64_text.encode(memoryview(output)), [b'"'])
        return json_bodies.json_reply(document, text, base64_text.encoded_length(len(output)) + 2)
    array = job.descriptor.output.view(output)
    return json_bodies.json_reply(
        document, numbers.encode(array if nested else array.ravel()), None
    )


def _required(document: Any, names: tuple[str, ...]) -> dict[str, Any]:
    try:
        fields = respelled(document, names)
    except ValueError as error:
        raise InvalidDescriptorError(f"body: {error} (it holds {', '.join(names)})") from None
    if missing := [name for name in names if name not in fields]:
        raise InvalidDescriptorError(f"{' and '.join(missing)}: required, but missing")
    return fields


def _packed(descriptor: Descriptor) -> Descriptor:
    """Numbers are in N, C, H, W order, whatever the strides say about bytes."""
    first = descriptor.input_tensor
    return descriptor.from_scalars(
        scalar_fields(descriptor.parameters), DataType[first.data_type], first.sizes
    )


_FORMS = {JSON: _json, BINARY: _binary, NPY: _npy}

"""Serves POST /lrn and /lrn/grad in each of the body's three forms: JSON, binary and .npy."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import orjson
from fastapi import Response

from service.errors import (
    InvalidDescriptorError,
    InvalidTensorError,
    MalformedRequestError,
    UnsupportedMediaError,
    safe_repr,
)
from service.spec.arrays import check_alike
from service.spec.data_types import DataType, data_type_of
from service.spec.descriptor import Descriptor, parse_either
from service.spec.fields import NOT_IN_DESCRIPTORS, validated, with_canonical_keys
from service.spec.hints import folded
from service.spec.parameters import scalar_fields
from service.web import json_bodies, responses
from service.web.body_reader import BodyReader
from service.web.exchange import Exchange
from service.web.json_bodies import TextInput
from service.web.schemas import RegionReference
from service.web.transfer import Transfer
from service.wire import BINARY, JSON, NPY, binary, npy, numbers
from service.wire.envelope import may_be_json
from service.wire.scalars import Scalars, parse_query

# What curl and a browser's fetch send when the caller names no type.
_UNDECLARED = ("", "application/x-www-form-urlencoded", "text/plain")
_NUMBERS_AS_TEXT = re.compile(rb"[\[\s]*-?[\d.]+(e[-+]?\d+)?[\],;\s][-+.,;\de\[\]\s]*", re.I)


async def operate(exchange: Exchange, kind: type[Descriptor]) -> Response:
    """Answer a request in whichever form it has."""
    declared = _media_type(exchange.headers)
    form = declared if declared in _FORMS else await _detect_form(exchange, declared)
    # Parameters in a place that the form does not read would otherwise be silently ignored.
    if form != NPY and exchange.http.scope["query_string"]:
        names = map(folded, exchange.http.query_params)
        advice = next(filter(None, map(NOT_IN_DESCRIPTORS.get, names)), "use the descriptor")
        raise InvalidDescriptorError(
            f"query: only {NPY} takes parameters there, found {form}; {advice}"
        )
    if form != BINARY and b"lrn-descriptor" in exchange.headers:
        raise InvalidDescriptorError(f"LRN-Descriptor: only {BINARY} takes it, found {form}")
    return await _FORMS[form](exchange, kind)


async def validate(transfer: Transfer) -> Response:
    if (declared := _media_type(transfer.headers)) not in (JSON, *_UNDECLARED):
        raise UnsupportedMediaError(f"Content-Type: expected {JSON}, found {safe_repr(declared)}")
    summary = parse_either(await BodyReader(transfer).short_json("descriptor")).summary()
    return Response(orjson.dumps(summary), media_type=JSON)


def _media_type(headers: Mapping[bytes, bytes]) -> str:
    return headers.get(b"content-type", b"").partition(b";")[0].strip().lower().decode("latin-1")


async def _detect_form(exchange: Exchange, declared: str) -> str:
    """Work out the form from the headers and first bytes, when Content-Type does not name one."""
    if declared in _UNDECLARED:
        if b"lrn-descriptor" in exchange.headers:
            if declared == "text/plain":  # fetch sends this type only for a string
                raise _text_as_binary(declared)
            return BINARY
        start = await exchange.body.peek(npy.PREFIX_BYTES)
        if start.startswith(npy.MAGIC):
            return NPY
        if may_be_json(start):
            return JSON
    found = safe_repr(declared) if declared else "none"
    raise UnsupportedMediaError(
        f"Content-Type: expected {JSON}, {NPY}, or {BINARY} with an LRN-Descriptor header; "
        f"found {found}"
    )


def _text_as_binary(found: str) -> UnsupportedMediaError:
    return UnsupportedMediaError(
        f"body: with LRN-Descriptor, expected a tensor's raw bytes, found {found}; send the bytes "
        f"as {BINARY}, or send numbers in the JSON form"
    )


async def _binary(exchange: Exchange, kind: type[Descriptor]) -> Response:
    body, request = exchange.body, exchange.request
    texts = [value for name, value in exchange.http.scope["headers"] if name == b"lrn-descriptor"]
    if len(texts) != 1:
        raise InvalidDescriptorError(
            f"LRN-Descriptor: expected this header once, with the descriptor's JSON, found it "
            f"{len(texts)} times; a .npy file goes as {NPY} instead"
        )
    job = request.engine.job(kind.from_json(texts[0], "LRN-Descriptor"))
    tensors = job.descriptor.inputs
    if body.length is not None:
        binary.offsets(tensors, body.length)  # a wrong length is refused before the upload
    size = body.length or binary.longest(tensors)
    await request.admit(job, [size, binary.realigning_bytes(tensors)])
    memory = await request.buffer(job, size)
    length = await body.fill(memory.data)
    if await body.peek(1):
        raise binary.wrong_length(tensors, "more")
    starts = zip(tensors.items(), binary.offsets(tensors, length), strict=True)
    # curl uses one default Content-Type for text and bytes, and text may have the right length.
    is_text = _NUMBERS_AS_TEXT.fullmatch(memory.data, 0, min(length, 256))
    if is_text and _media_type(exchange.headers) != BINARY:
        raise _text_as_binary("numbers as text")
    inputs = {name: tensor.view(memory, at) for (name, tensor), at in starts}
    return responses.raw_reply(exchange, BINARY, b"", await request.compute(job, inputs))


async def _npy(exchange: Exchange, kind: type[Descriptor]) -> Response:
    http, body, request = exchange.http, exchange.body, exchange.request
    scalars, names = Scalars.read(parse_query(http.scope["query_string"])), kind.input_names()
    headers: list[npy.Header] = []
    memories = {}
    for name in names:
        length = npy.header_length(name, await body.peek(npy.PREFIX_BYTES))
        headers.append(
            header := npy.read_checked_header(name, await body.take(length), scalars.layout)
        )
        check_alike(name, header, headers[0])
        # Until the second file's header arrives, assume that it has the first file's memory order.
        fortran = [headers[0].fortran_order, header.fortran_order][: len(names)]
        descriptor = scalars.descriptor(kind, data_type_of(header.dtype), header.shape, fortran)
        job = request.engine.job(descriptor)
        if body.length is not None and body.length < length + header.data_bytes:
            raise npy.wrong_length(name, header, body.length - length)
        await request.admit(job, [header.data_bytes] * len(names))
        memory = memories[name] = await request.buffer(job, header.data_bytes)
        if (found := await body.fill(memoryview(memory))) < header.data_bytes:
            raise npy.wrong_length(name, header, found)
        if header.dtype.str.startswith(">"):
            await request.run(partial(memory.view(header.dtype).byteswap, inplace=True), found)
    if await body.peek(1):
        raise InvalidTensorError(f"{name}: expected the body to end with its .npy file, found more")
    inputs = {name: tensor.view(memories[name]) for name, tensor in descriptor.inputs.items()}
    output = await request.compute(job, inputs)
    start = npy.write_header(descriptor.output.dtype, header.shape)
    return responses.raw_reply(exchange, NPY, start, output)


async def _json(exchange: Exchange, kind: type[Descriptor]) -> Response:
    names, output_name = kind.input_names(), kind.output_name()
    envelope = await json_bodies.read_envelope(exchange, names, None)
    fields = _fields(envelope.document, ("descriptor", *names), output_name)
    references = {
        name: validated(RegionReference, value, name, nested=True).reference
        for name, value in fields.items()
        if name == output_name or (name in names and isinstance(value, dict) and "region" in value)
    }
    texts = {name: envelope.tensor(name, fields[name]) for name in names if name not in references}
    as_numbers = [name for name, text in texts.items() if not text.is_string]
    if 0 < len(as_numbers) < len(texts):
        raise MalformedRequestError(
            f"{names[-1]}: expected the same form as input, base64 or numbers"
        )
    descriptor = kind.parse_cached(fields["descriptor"])
    stored = _packed(descriptor, references) if as_numbers else descriptor
    job = await json_bodies.job(exchange, stored, references)
    sources = [
        TextInput(name, text, stored.inputs[name], stored.output.sizes)
        for name, text in texts.items()
    ]
    await json_bodies.admit(exchange, job, sources)
    inputs = {each.name: await each.decode(exchange, job) for each in sources}
    output = await exchange.request.compute(job, inputs)

    normalised = orjson.Fragment(descriptor.as_json)
    document = {"descriptor": normalised, output_name: fields.get(output_name)}
    if output_name in references:
        return responses.json_reply(exchange, document)
    if not as_numbers:
        return responses.base64_reply(exchange, document, output)
    array = stored.output.view(output)
    nested = numbers.is_nested(sources[0].text.text)
    return await responses.numbers_reply(exchange, document, array if nested else array.ravel())


def _fields(document: Any, required: tuple[str, ...], optional: str) -> dict[str, Any]:
    try:
        fields = with_canonical_keys(document, (*required, optional))
    except ValueError as error:
        raise InvalidDescriptorError(f"body: {error} (it holds {', '.join(required)})") from None
    if missing := [name for name in required if name not in fields]:
        raise InvalidDescriptorError(f"{' and '.join(missing)}: required, but missing")
    return fields


def _packed(descriptor: Descriptor, shared: Collection[str]) -> Descriptor:
    """Drop the strides of all but shared tensors, since JSON numbers come in N, C, H, W order."""
    first, tensors = descriptor.input_tensor, descriptor.operands.items()
    if all(tensor.strides is None and tensor.length == first.packed_bytes for _, tensor in tensors):
        return descriptor
    strides = [tensor.strides if name in shared else None for name, tensor in tensors]
    return descriptor.from_scalars(
        scalar_fields(descriptor.parameters), DataType[first.data_type], first.sizes, strides
    )


_FORMS = {JSON: _json, BINARY: _binary, NPY: _npy}

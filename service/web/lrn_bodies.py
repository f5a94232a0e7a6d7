"""The forms of POST /lrn and /lrn/grad. Each is admitted, reads, computes and replies."""

import codecs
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
from service.spec import jsontext
from service.spec.arrays import check_alike
from service.spec.data_types import DataType, data_type_of
from service.spec.descriptor import Descriptor, parse_either
from service.spec.fields import respelled
from service.spec.parameters import scalar_fields
from service.web import json_bodies, responses
from service.web.dependencies import Call
from service.web.json_bodies import TextInput
from service.wire import BINARY, JSON, NPY, binary, npy, numbers, query
from service.wire.scalars import Scalars

# What curl and a browser's fetch send when the caller names no type.
_UNDECLARED = ("", "application/x-www-form-urlencoded", "text/plain")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Comments and Markdown fences count as JSON here, so that the parser can name the mistake.
_JSON_STARTS = (b"{", b"[", *_BOMS, b"//", b"/*", b"```")


async def operate(call: Call, kind: type[Descriptor]) -> Response:
    form = await _recognise(call)
    # Parameters in a place that the form does not read would be ignored without a word.
    if form != NPY and call.http.scope["query_string"]:
        raise InvalidDescriptorError(f"query: only {NPY} takes parameters there, found {form}")
    if form != BINARY and "lrn-descriptor" in call.http.headers:
        raise InvalidDescriptorError(f"LRN-Descriptor: only {BINARY} takes it, found {form}")
    return await _FORMS[form](call, kind)


async def validate(call: Call) -> Response:
    if (declared := _media_type(call)) not in (JSON, *_UNDECLARED):
        raise UnsupportedMediaError(f"Content-Type: expected {JSON}, found {safe_repr(declared)}")
    jsontext.check_size(call.body.length or 0, "descriptor")
    # A body this short counts against the connections' memory, so it needs no reservation.
    text = await call.body.take(jsontext.MAX_DESCRIPTOR_BYTES + 1)
    summary = parse_either(jsontext.parse_bytes(text, "descriptor")).summary()
    return Response(orjson.dumps(summary), media_type=JSON)


def _media_type(call: Call) -> str:
    return call.http.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _recognise(call: Call) -> str:
    declared = _media_type(call)
    if declared in _FORMS:
        return declared
    if declared in _UNDECLARED:
        if "lrn-descriptor" in call.http.headers:
            return BINARY
        start = await call.body.peek(npy.PREFIX_BYTES)
        if start.startswith(npy.MAGIC):
            return NPY
        if not start.strip() or start.lstrip().startswith(_JSON_STARTS):
            return JSON
    found = safe_repr(declared) if declared else "none"
    raise UnsupportedMediaError(
        f"Content-Type: expected {JSON}, {NPY}, or {BINARY} with an LRN-Descriptor header; "
        f"found {found}"
    )


async def _binary(call: Call, kind: type[Descriptor]) -> Response:
    http, body, request = call
    texts = http.headers.getlist("lrn-descriptor")
    if len(texts) != 1:
        raise InvalidDescriptorError(
            f"LRN-Descriptor: expected this header once, with the descriptor's JSON, found it "
            f"{len(texts)} times; a .npy file goes as {NPY} instead"
        )
    job = request.engine.job_from_text(kind, texts[0].encode("latin-1"), "LRN-Descriptor")
    tensors = job.descriptor.inputs
    if body.length is not None:
        binary.offsets(tensors, body.length)  # a wrong length is refused before the upload
    size = body.length or binary.longest(tensors)
    await request.admit(job, [size, binary.realigning_bytes(tensors)])
    memory = await request.buffer(job, size)
    length = await body.fill(memoryview(memory))
    if await body.peek(1):
        raise binary.wrong_length(tensors, "more")
    starts = binary.offsets(tensors, length)
    inputs = [each.view(memory[at:]) for each, at in zip(tensors.values(), starts, strict=True)]
    return responses.raw_reply(call, BINARY, b"", await request.compute(job, inputs))


async def _npy(call: Call, kind: type[Descriptor]) -> Response:
    http, body, request = call
    scalars, names = Scalars.read(query.parse(http.scope["query_string"])), kind.input_names()
    headers: list[npy.Header] = []
    memories = []
    for name in names:
        length = npy.header_length(name, await body.peek(npy.PREFIX_BYTES))
        headers.append(header := npy.parse_header(name, await body.take(length), scalars.layout))
        check_alike(name, header, headers[0])
        # Until the second file's header comes, it is taken to be in the first one's order.
        fortran = [headers[0].fortran_order, header.fortran_order][: len(names)]
        descriptor = scalars.descriptor(kind, data_type_of(header.dtype), header.shape, fortran)
        job = request.engine.job(descriptor)
        if body.length is not None and body.length < length + header.data_bytes:
            raise npy.wrong_length(name, header, body.length - length)
        await request.admit(job, [header.data_bytes] * len(names))
        memories.append(memory := await request.buffer(job, header.data_bytes))
        if (found := await body.fill(memoryview(memory))) < header.data_bytes:
            raise npy.wrong_length(name, header, found)
        if header.dtype.str.startswith(">"):
            await request.run(partial(memory.view(header.dtype).byteswap, inplace=True), found)
    if await body.peek(1):
        raise InvalidTensorError(f"{name}: expected the body to end with its .npy file, found more")
    tensors = zip(descriptor.inputs.values(), memories, strict=True)
    output = await request.compute(job, [tensor.view(memory) for tensor, memory in tensors])
    start = npy.write_header(descriptor.output.dtype, header.shape)
    return responses.raw_reply(call, NPY, start, output)


async def _json(call: Call, kind: type[Descriptor]) -> Response:
    names, request = kind.input_names(), call.request
    envelope = await json_bodies.read_envelope(call, names, None)
    fields = _required(envelope.document, ("descriptor", *names))
    texts = [envelope.tensor(name, fields[name]) for name in names]
    as_base64 = texts[0].is_string
    if texts[-1].is_string != as_base64:
        raise MalformedRequestError(
            f"{names[-1]}: expected the same form as input, base64 or numbers"
        )
    descriptor = kind.parse(fields["descriptor"])
    job = request.engine.job(descriptor if as_base64 else _packed(descriptor))
    sources = [
        TextInput(name, text, tensor, tensor.sizes)
        for text, (name, tensor) in zip(texts, job.descriptor.inputs.items(), strict=True)
    ]
    await json_bodies.admit(call, job, sources)
    output = await request.compute(job, [await each.decode(call, job) for each in sources])

    document = {"descriptor": descriptor.normalised(), kind.output_name(): None}
    if as_base64:
        return responses.base64_reply(call, document, output)
    array = job.descriptor.output.view(output)
    nested = numbers.is_nested(texts[0].text)
    return await responses.numbers_reply(call, document, array if nested else array.ravel())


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

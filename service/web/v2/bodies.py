"""Serves an inference request of the Open Inference Protocol, with Triton's extensions."""

import re
from typing import Any

import orjson
from fastapi import Request, Response

from service.core.jobs import Job
from service.core.regions import Reference
from service.errors import (
    InvalidDescriptorError,
    InvalidTensorError,
    MalformedRequestError,
    safe_repr,
)
from service.spec import jsontext
from service.spec.arrays import Array
from service.spec.data_types import DIRECTML_TYPES
from service.spec.descriptor import Descriptor
from service.spec.fields import validated
from service.spec.hints import folded
from service.spec.layouts import check_shape
from service.web import json_bodies, responses
from service.web.exchange import Exchange
from service.web.json_bodies import TextInput
from service.web.schemas import InferInput, InferOutput, InferRequest
from service.wire import BINARY, binary, envelope, scalars
from service.wire.envelope import Envelope

_HEADER_LENGTH = b"inference-header-content-length"
_DATA_TYPES = {each.protocol_name: each for each in DIRECTML_TYPES}
# The protocol's own parameters, and the codec that MLServer's clients name.
_RESERVED = ("priority", "timeout", "headers", "binary_data_output", "content_type")
_RESERVED_PREFIXES = ("sequence_", "triton_")
_ANNOUNCES_BINARY = re.compile(rb'"binary_data_size"\s*:\s*\d')
_OPERATOR_NAMES = frozenset(map(folded, scalars.NAMES))


async def infer(exchange: Exchange, kind: type[Descriptor], reply: dict[str, Any]) -> Response:
    """Answer an inference request. `reply` starts with the fields that name the model."""
    _check_query(exchange.http)
    parts = await json_bodies.read_envelope(exchange, ["data"], await _json_length(exchange))
    request = validated(InferRequest, parts.document, "request")
    first = _check_inputs(request, kind)
    given = scalars.Scalars.read(_parameters(request, exchange.http))
    check_shape(f"{first.name}.shape", first.shape, given.layout)
    data_type, fortran = _DATA_TYPES[first.datatype], [False] * len(request.inputs)
    descriptor = given.descriptor(kind, data_type, first.shape, fortran)
    references = _references(request, kind)
    shared_output = kind.output_name() in references
    as_binary = _wants_binary(request, kind, first.datatype == "FP16" and not shared_output)
    job = await json_bodies.job(exchange, descriptor, references)
    output = await exchange.request.compute(job, await _read_inputs(exchange, job, request, parts))

    if request.id is not None:
        reply["id"] = request.id
    described = {"name": kind.output_name(), "datatype": first.datatype, "shape": first.shape}
    if shared_output:
        return responses.json_reply(exchange, reply | {"outputs": [described]})
    if not as_binary:
        reply["outputs"] = [described | {"data": None}]
        return await responses.numbers_reply(
            exchange, reply, output.view(job.descriptor.output.dtype)
        )
    reply["outputs"] = [described | {"parameters": {"binary_data_size": len(output)}}]
    start = orjson.dumps(reply)
    response = responses.raw_reply(exchange, BINARY, start, output)
    response.raw_headers.append((_HEADER_LENGTH, b"%d" % len(start)))
    return response


def _check_query(http: Request) -> None:
    """Refuse LRN's parameters in the query. Allow other names, which clients and proxies add."""
    for name in http.query_params:
        if folded(name) in _OPERATOR_NAMES:
            raise InvalidDescriptorError(
                f"query: {safe_repr(name)} goes in the request's parameters, or in LRN-Descriptor"
            )


async def _json_length(exchange: Exchange) -> int | None:
    """The length of the JSON that starts the body, or None if it is the whole body."""
    text = exchange.headers.get(_HEADER_LENGTH)
    if text is None:
        start = await exchange.body.peek(4096)
        if _ANNOUNCES_BINARY.search(start) or not envelope.may_be_json(start):
            raise MalformedRequestError(
                "Inference-Header-Content-Length: missing, but the body is not JSON alone; with "
                "binary data, it gives the length of the JSON that starts the body"
            )
        return None
    longest = exchange.body.length or exchange.request.engine.settings.max_body_bytes
    if not (text.isdigit() and len(text) < 20 and 0 < int(text) <= longest):
        raise MalformedRequestError(
            "Inference-Header-Content-Length: expected the length of the JSON that starts the "
            f"body, found {safe_repr(text.decode('latin-1'))}"
        )
    return int(text)


def _parameters(request: InferRequest, http: Request) -> dict[str, Any]:
    """Merge the body's parameters with LRN-Descriptor's. perf_analyzer sends only the header."""
    given = {
        name: value
        for name, value in (request.parameters or {}).items()
        if name not in _RESERVED and not name.startswith(_RESERVED_PREFIXES)
    }
    for text in http.headers.getlist("lrn-descriptor"):
        fields = jsontext.parse_bytes(text.encode("latin-1"), "LRN-Descriptor")
        if not isinstance(fields, dict):
            raise InvalidDescriptorError("LRN-Descriptor: expected a JSON object of scalar fields")
        taken = set(map(folded, given))
        if repeated := [name for name in fields if folded(name) in taken]:
            raise InvalidDescriptorError(
                f"{safe_repr(repeated[0])}: given twice, in both parameters and LRN-Descriptor"
            )
        given |= fields
    return given


def _check_inputs(request: InferRequest, kind: type[Descriptor]) -> InferInput:
    names = [each.name for each in request.inputs]
    if sorted(names) != sorted(kind.input_names()):
        raise InvalidTensorError(
            f"inputs: expected {list(kind.input_names())}, found {safe_repr(names)}"
        )
    first = request.inputs[0]
    for each in request.inputs:
        if (each.datatype, each.shape) != (first.datatype, first.shape):
            raise InvalidTensorError(
                f"{each.name}: expected the datatype and shape of {first.name}"
            )
        forms = (each.data, each.binary_size, each.parameters and each.parameters.reference)
        if sum(form is not None for form in forms) != 1:
            raise InvalidTensorError(
                f"{each.name}: expected either data or binary_data_size or shared_memory_region"
            )
        if each.datatype == "FP16" and each.data is not None:
            raise InvalidTensorError(f"{each.name}: FP16 travels only as binary data, found JSON")
    return first


def _references(request: InferRequest, kind: type[Descriptor]) -> dict[str, Reference]:
    outputs = request.outputs or []
    if (names := [each.name for each in outputs]) not in ([], [kind.output_name()]):
        raise InvalidTensorError(
            f"outputs: expected {[kind.output_name()]}, found {safe_repr(names)}"
        )
    tensors: list[InferInput | InferOutput] = [*request.inputs, *outputs]
    return {
        each.name: reference
        for each in tensors
        if each.parameters and (reference := each.parameters.reference)
    }


def _wants_binary(request: InferRequest, kind: type[Descriptor], only_binary: bool) -> bool:
    wanted = (request.parameters or {}).get("binary_data_output")
    if wanted is not None and not isinstance(wanted, bool):
        raise InvalidDescriptorError(
            f"binary_data_output: expected a boolean, found {safe_repr(wanted)}"
        )
    if request.outputs:
        own = request.outputs[0].parameters
        wanted = own.binary_data if own and own.binary_data is not None else wanted
    if only_binary and wanted is False:
        raise InvalidTensorError(f"{kind.output_name()}: FP16 travels only as binary data")
    return only_binary or bool(wanted)


async def _read_inputs(
    exchange: Exchange, job: Job, request: InferRequest, parts: Envelope
) -> dict[str, Array]:
    tensor = job.descriptor.input_tensor
    texts, raw_names = [], []
    for each in request.inputs:
        shared = each.name in job.shared
        if shared or each.binary_size is not None:
            field = "shared_memory_byte_size" if shared else "binary_data_size"
            if (size := getattr(each.parameters, field)) != tensor.length:
                raise InvalidTensorError(
                    f"{each.name}: expected {field} {tensor.length}, found {size}"
                )
            raw_names += [] if shared else [each.name]
        elif (text := parts.tensor(each.name, each.data)).is_string:
            raise MalformedRequestError(f"{each.name}: expected an array as data, found a string")
        else:
            texts.append(TextInput(each.name, text, tensor, each.shape))
    await json_bodies.admit(exchange, job, texts, [tensor.length] * len(raw_names))

    arrays = {}
    for name in raw_names:
        memory = await exchange.request.buffer(job, tensor.length)
        if (found := await exchange.body.fill(memoryview(memory))) < tensor.length:
            raise binary.wrong_length({name: tensor}, found)
        arrays[name] = tensor.view(memory)
    if await exchange.body.peek(1):
        raise InvalidTensorError("body: found more bytes than the inputs' binary_data_size declare")
    return arrays | {each.name: await each.decode(exchange, job) for each in texts}

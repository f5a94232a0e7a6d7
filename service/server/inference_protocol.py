"""The Open Inference Protocol (KServe v2) over REST, with Triton's binary tensor extension."""

from itertools import chain
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt

from service.errors import (
    InvalidDescriptorError,
    InvalidTensorError,
    MalformedRequestError,
    NotFoundError,
    safe_repr,
)
from service.server import json_bodies
from service.server.buffers import capacity
from service.server.engine import Job
from service.server.exchange import Exchange, Reply, slices
from service.spec.arrays import Array
from service.spec.data_types import DIRECTML_TYPES
from service.spec.descriptor import Descriptor, LrnDescriptor, LrnGradDescriptor
from service.spec.fields import validated
from service.version import __version__
from service.wire import BINARY, binary, numbers
from service.wire.envelope import Envelope

MODELS: dict[str, type[Descriptor]] = {"lrn": LrnDescriptor, "lrn_grad": LrnGradDescriptor}
VERSION = "1"
MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
SERVER_METADATA = {
    "name": "lrn-service",
    "version": __version__,
    "extensions": ["binary_tensor_data"],
}

_HEADER_LENGTH = b"inference-header-content-length"
_DATA_TYPES = {each.protocol_name: each for each in DIRECTML_TYPES}
_RESERVED = ("priority", "timeout", "headers", "binary_data_output")
_RESERVED_PREFIXES = ("sequence_", "triton_")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class InputParameters(_Strict):
    binary_data_size: Annotated[StrictInt, Field(ge=0)] | None = None
    content_type: str | None = None  # MLServer's clients name their codec


class OutputParameters(_Strict):
    binary_data: StrictBool | None = None
    content_type: str | None = None


class InferInput(_Strict):
    name: str
    shape: Annotated[list[StrictInt], Field(min_length=4, max_length=4)]
    datatype: Literal["FP32", "FP16"]
    parameters: InputParameters | None = None
    data: Any = Field(None, description="Numbers, flat or nested, unless the tensor is binary.")

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None


class InferOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(_Strict):
    id: str | None = None
    model_name: str | None = None
    model_version: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="The descriptor's scalar fields.")
    inputs: list[InferInput]
    outputs: list[InferOutput] | None = None


def model(name: str, version: str = VERSION) -> type[Descriptor]:
    if name not in MODELS:
        raise NotFoundError(f"model: expected {' or '.join(MODELS)}, found {safe_repr(name)}")
    if version != VERSION:
        raise NotFoundError(f"version: expected {VERSION}, found {safe_repr(version)}")
    return MODELS[name]


def metadata(name: str, version: str) -> dict[str, Any]:
    kind = model(name, version)
    # The protocol has room for one type; FP16 is taken too.
    tensor = {"datatype": "FP32", "shape": [-1] * 4}
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "lrn-service",
        "inputs": [{"name": each, **tensor} for each in kind.input_names()],
        "outputs": [{"name": kind.output_name(), **tensor}],
    }


def configuration(name: str, version: str) -> dict[str, Any]:
    kind = model(name, version)
    tensor = {"data_type": "TYPE_FP32", "dims": [-1] * 4}
    return {
        "name": name,
        "platform": "lrn-service",
        "max_batch_size": 0,
        "input": [{"name": each, **tensor} for each in kind.input_names()],
        "output": [{"name": kind.output_name(), **tensor}],
    }


async def infer(exchange: Exchange) -> Reply:
    path = exchange.scope["path_params"]
    kind = model(path["model"], path.get("version", VERSION))
    prefix = _prefix_length(exchange)
    length = exchange.upload.length if prefix is None else prefix
    envelope, held = await json_bodies.read_envelope(exchange, ["data"], length)
    request = validated(InferRequest, envelope.document, "request")
    first = _check_inputs(request, kind)
    scalars = {
        name: value
        for name, value in (request.parameters or {}).items()
        if name not in _RESERVED and not name.startswith(_RESERVED_PREFIXES)
    }
    job = exchange.engine.job(kind.from_scalars(scalars, _DATA_TYPES[first.datatype], first.shape))
    as_binary = _wants_binary(request, kind, half=first.datatype == "FP16")
    output = await exchange.compute(job, await _read_inputs(exchange, job, request, envelope, held))

    described: dict[str, Any] = {
        "name": kind.output_name(),
        "datatype": first.datatype,
        "shape": first.shape,
    }
    document = {"model_name": path["model"], "model_version": VERSION}
    if request.id is not None:
        document["id"] = request.id
    if not as_binary:
        text = numbers.encode(job.descriptor.output.view(output).ravel())
        return json_bodies.json_reply(
            document | {"outputs": [described | {"data": None}]}, text, None
        )
    described["parameters"] = {"binary_data_size": len(output)}
    start = orjson.dumps(document | {"outputs": [described]})
    headers = [(_HEADER_LENGTH, b"%d" % len(start))]
    return Reply(BINARY, chain([start], slices(output)), len(start) + len(output), headers)


def _prefix_length(exchange: Exchange) -> int | None:
    text = exchange.headers.get(_HEADER_LENGTH)
    if text is None:
        return None
    longest = exchange.upload.length or exchange.engine.settings.max_body_bytes
    if not (text.isdigit() and len(text) < 20 and 0 < int(text) <= longest):
        raise MalformedRequestError(
            "Inference-Header-Content-Length: expected the length of the JSON that starts the "
            f"body, found {safe_repr(text.decode('latin-1'))}"
        )
    return int(text)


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
        if (each.data is None) == (each.binary_size is None):
            raise InvalidTensorError(f"{each.name}: expected either data or binary_data_size")
        if each.datatype == "FP16" and each.data is not None:
            raise InvalidTensorError(f"{each.name}: FP16 travels only as binary data, found JSON")
    return first


def _wants_binary(request: InferRequest, kind: type[Descriptor], half: bool) -> bool:
    wanted = (request.parameters or {}).get("binary_data_output")
    if wanted is not None and not isinstance(wanted, bool):
        raise InvalidDescriptorError(
            f"binary_data_output: expected a boolean, found {safe_repr(wanted)}"
        )
    if request.outputs:
        if (names := [each.name for each in request.outputs]) != [kind.output_name()]:
            raise InvalidTensorError(
                f"outputs: expected {[kind.output_name()]}, found {safe_repr(names)}"
            )
        own = request.outputs[0].parameters
        wanted = own.binary_data if own and own.binary_data is not None else wanted
    if half and wanted is False:
        raise InvalidTensorError(f"{kind.output_name()}: FP16 travels only as binary data")
    return half or bool(wanted)


async def _read_inputs(
    exchange: Exchange, job: Job, request: InferRequest, envelope: Envelope, held: int
) -> list[Array]:
    tensor = job.descriptor.input_tensor
    sources, raw_names = [], []
    for each in request.inputs:
        if each.binary_size is not None:
            if each.binary_size != tensor.length:
                raise InvalidTensorError(
                    f"{each.name}: expected binary_data_size {tensor.length}, "
                    f"found {safe_repr(each.binary_size)}"
                )
            raw_names.append(each.name)
        elif (text := envelope.tensor(each.name, each.data)).is_string:
            raise MalformedRequestError(f"{each.name}: expected an array as data, found a string")
        else:
            sources.append((each.name, text, tensor))
    decoding = sum(json_bodies.decoding_bytes(*source) for source in sources)
    await exchange.reserve(
        held + decoding + len(raw_names) * capacity(tensor.length) + job.working_bytes
    )

    arrays = {}
    for name in raw_names:
        memory = await exchange.buffer(tensor.length, job.allocator)
        if (found := await exchange.upload.fill(memoryview(memory))) < tensor.length:
            raise binary.wrong_length({name: tensor}, found)
        arrays[name] = tensor.view(memory)
    if await exchange.upload.peek(1):
        raise InvalidTensorError("body: found more bytes than the inputs' binary_data_size declare")
    if sources:
        decoded, _ = await json_bodies.decode_all(exchange, job, sources)
        arrays.update(zip([name for name, _, _ in sources], decoded, strict=True))
    return [arrays[name] for name in job.descriptor.input_names()]

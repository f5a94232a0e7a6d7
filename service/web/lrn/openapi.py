"""The OpenAPI text of the /lrn routes, which FastAPI cannot infer as they read their own bodies.

Client generators allow only one type of reply for each operation, so each form gets its own path.
"""

import base64
import json

import numpy as np
from fastapi import Response

from service import presets
from service.spec.descriptor import Descriptor
from service.spec.parameters import SCALAR_NAMES
from service.web import openapi
from service.web.openapi import BYTES, COUNT, TEXT, Json, array_of, object_of, parameter, ref
from service.wire import BINARY, JSON, NPY

_TENSOR = {"DataType": "FLOAT32", "Sizes": [1, 3, 1, 1]}
_DESCRIPTOR = {"InputTensor": _TENSOR, **openapi.EXAMPLE_SCALARS}
_ERRORS = openapi.errors(400, 401, 403, 408, 415, 422, 503)


def json_form(kind: type[Descriptor], summary: str) -> Json:
    """Arguments for the decorator of POST /lrn or /lrn/grad."""
    names, descriptor = kind.input_names(), {"descriptor": ref(kind.__name__)}
    values = openapi.EXAMPLE_VALUES
    encoded = base64.b64encode(np.array(values, "<f4").tobytes()).decode()
    examples = {
        form: {"descriptor": _DESCRIPTOR} | dict.fromkeys(names, text)
        for form, text in (("numbers", values), ("base64", encoded))
    }
    tensor, output = {"anyOf": [ref("Tensor"), ref("RegionReference")]}, kind.output_name()
    request = object_of(
        descriptor | dict.fromkeys(names, tensor),
        {output: ref("RegionReference")},
        additionalProperties=False,
    )
    reply = {JSON: {"schema": object_of(descriptor | {output: tensor})}}
    return {
        "summary": summary,
        "description": "The output takes the input's form. This path also takes the bodies of "
        "the `/binary` and `/npy` operations below it, by their Content-Type.",
        "responses": openapi.result(reply) | _ERRORS | openapi.errors(404, 409),
        "openapi_extra": {"requestBody": openapi.request_body(request, examples)},
    }


def binary_form(kind: type[Descriptor], operation_id: str) -> Json:
    """Arguments for the decorator of POST /lrn/binary or /lrn/grad/binary."""
    header = parameter("LRN-Descriptor", "header", f"An `{kind.__name__}`, as JSON.")
    header |= {"required": True, "example": json.dumps(_DESCRIPTOR)}
    return _bytes_form(kind, operation_id, BINARY, "little-endian bytes", [header])


def npy_form(kind: type[Descriptor], operation_id: str) -> Json:
    """Arguments for the decorator of POST /lrn/npy or /lrn/grad/npy."""
    schemas = openapi.model_schemas([kind])[kind.__name__]["properties"]
    parameters = [
        *(
            parameter(it, "query", schemas[it].pop("description"), schemas[it])
            for it in SCALAR_NAMES
        ),
        parameter(
            "Layout",
            "query",
            "The array's axes, such as NHWC or CHW. The result has the same. By default NCHW.",
        ),
        parameter(
            "Preset",
            "query",
            "A framework, whose own arguments then take the place of all the above but Layout.",
            TEXT | {"enum": presets.__all__},
        ),
        parameter(
            "arguments",
            "query",
            'The preset\'s arguments. Each is a name of its own in the query: `{"size": 5}` '
            "is sent as `size=5`.",
            {"type": "object", "additionalProperties": True},
        )
        | {"example": {}},
    ]
    return _bytes_form(kind, operation_id, NPY, "a .npy file", parameters)


def _bytes_form(
    kind: type[Descriptor], operation_id: str, media_type: str, form: str, parameters: list[Json]
) -> Json:
    body = {"required": True, "content": {media_type: BYTES}}
    return {
        "operation_id": operation_id,
        "summary": f"The same, with each tensor as {form}",
        "description": f"The body holds `{'` and then `'.join(kind.input_names())}`.",
        "response_class": Response,
        "responses": openapi.result({media_type: BYTES}) | _ERRORS,
        "openapi_extra": {"parameters": parameters, "requestBody": body},
    }


def validation() -> Json:
    """Arguments for the decorator of POST /lrn/validate."""
    either = {"anyOf": [ref("LrnDescriptor"), ref("LrnGradDescriptor")]}
    accepted = {"type": "object", "additionalProperties": array_of(COUNT)}
    summary = object_of(
        {"descriptor": either, "input_bytes": COUNT, "accepted_bytes": accepted},
        dict.fromkeys(("output_bytes", "input_gradient_bytes", "output_gradient_bytes"), COUNT),
    )
    reply = {"description": "The descriptor is valid.", "content": {JSON: {"schema": summary}}}
    return {
        "responses": {200: reply} | _ERRORS,
        "openapi_extra": {"requestBody": openapi.request_body(either, {"descriptor": _DESCRIPTOR})},
    }

"""The OpenAPI text of the /lrn routes, which FastAPI cannot infer as they read their own bodies."""

import base64
import json

import numpy as np

from service import presets
from service.spec.descriptor import Descriptor
from service.spec.parameters import SCALAR_NAMES
from service.web import openapi
from service.web.openapi import COUNT, TEXT, Json, array_of, object_of, parameter, ref
from service.wire import BINARY, JSON, NPY

_TENSOR = {"DataType": "FLOAT32", "Sizes": [1, 3, 1, 1]}
_DESCRIPTOR = {"InputTensor": _TENSOR, **openapi.EXAMPLE_SCALARS}
_ERRORS = openapi.errors(*openapi.COMPUTE_STATUSES)


def operator(kind: type[Descriptor]) -> Json:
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
    reply = object_of(descriptor | {output: tensor})
    fields = openapi.model_schemas([kind])[kind.__name__]["properties"]
    header = f"For `{BINARY}` only: the descriptor's JSON, such as `{json.dumps(_DESCRIPTOR)}`"
    npy = f"For `{NPY}` only."
    parameters = [
        parameter("LRN-Descriptor", "header", header),
        *(parameter(name, "query", npy, fields[name]) for name in SCALAR_NAMES),
        parameter("Layout", "query", f"{npy} The file's axes, such as NHWC or CHW."),
        parameter(
            "Preset",
            "query",
            f"{npy} A framework, whose own arguments then take the place of the fields above.",
            TEXT | {"enum": presets.__all__},
        ),
    ]
    body = openapi.request_body(request, examples, BINARY, NPY)
    return {
        "responses": openapi.result(reply, BINARY, NPY) | _ERRORS | openapi.errors(403, 404, 409),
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

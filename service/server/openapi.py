"""The OpenAPI description of the routes that read their own bodies, which FastAPI cannot infer."""

import base64
import json
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from service.errors import SERVER_ERRORS
from service.server.gate import OPEN_PATHS
from service.server.inference_protocol import MODEL_PATHS, VERSION, InferRequest
from service.server.problems import title
from service.spec.descriptor import Descriptor, LrnDescriptor, LrnGradDescriptor
from service.spec.parameters import SCALAR_NAMES
from service.wire import BINARY, JSON, NPY, PROBLEM

Json = dict[str, Any]

_VALUES = [1.0, 2.0, 4.0]
_SCALARS = {"LocalSize": 2, "Alpha": 1, "Beta": 1, "Bias": 0}
_DESCRIPTOR = {"InputTensor": {"DataType": "FLOAT32", "Sizes": [1, 3, 1, 1]}, **_SCALARS}
_BYTES = {"type": "string", "format": "binary"}
_COMPUTE_STATUSES = (400, 401, 408, 413, 415, 422, 503)
_REPLY_HEADERS = {
    name: {"description": description, "schema": {"type": "string"}}
    for name, description in {
        "LRN-Backend": "The back end that computed the reply: cuda, numba or numpy.",
        "Server-Timing": "Milliseconds in the queue, the upload and the computation.",
        "X-Request-ID": "The caller's, if it is short and plain, or else a new one.",
    }.items()
}


def document(app: FastAPI) -> Json:
    spec = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    models: list[Any] = [LrnDescriptor, LrnGradDescriptor, InferRequest]
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    schemas = definitions["$defs"] | _shared_schemas()
    for path, operations in spec["paths"].items():
        operation = operations["get"]
        statuses = [503] if path in OPEN_PATHS else [401, 404, 503] if "{" in path else [401]
        operation["responses"].pop("422", None)  # FastAPI's, which plain strings never cause
        operation["responses"] |= _errors(statuses, path.startswith("/v2"))
        operation["parameters"] = _path_parameters(path)
        if path in OPEN_PATHS:
            operation["security"] = []
    posts = {
        "/lrn": _operator(LrnDescriptor, "lrn", "Normalise a tensor", schemas),
        "/lrn/grad": _operator(LrnGradDescriptor, "lrn_grad", "Compute the gradient", schemas),
        "/lrn/validate": _validate(),
        **{path: _infer(path) for path in (f"{base}/infer" for base in MODEL_PATHS)},
    }
    spec["paths"] = {path: {"post": operation} for path, operation in posts.items()} | spec["paths"]
    inferred = spec.get("components", {}).get("schemas", {})
    schemas |= {name: each for name, each in inferred.items() if "ValidationError" not in name}
    key = {"type": "http", "scheme": "bearer", "description": "Needed only if LRN_API_KEY is set."}
    spec["components"] = {"schemas": schemas, "securitySchemes": {"apiKey": key}}
    spec["security"] = [{}, {"apiKey": []}]
    return spec


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(required: Json, **more: Any) -> Json:
    return {"type": "object", "properties": required, "required": list(required), **more}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


def _shared_schemas() -> Json:
    text, number = {"type": "string"}, _ref("Number")
    code = text | {"enum": [error.code for error in SERVER_ERRORS]}
    return {
        "Number": {
            "anyOf": [{"type": "number"}, text | {"enum": ["NaN", "Infinity", "-Infinity"]}]
        },
        "Tensor": {
            "description": "base64 of little-endian bytes, or numbers in N, C, H, W order.",
            "anyOf": [text, _array(number), _array(_array(_array(_array(number))))],
        },
        "Problem": _object(
            {
                "type": text,
                "title": text,
                "status": {"type": "integer"},
                "code": code,
                "detail": text,
            }
        ),
        "InferError": _object({"error": text}),
    }


def _errors(statuses: Any, inference: bool = False) -> Json:
    content = (
        {JSON: {"schema": _ref("InferError")}}
        if inference
        else {PROBLEM: {"schema": _ref("Problem")}}
    )
    responses: Json = {}
    for status in statuses:
        causes = [
            f"`{each.code}`: {each.__doc__}" for each in SERVER_ERRORS if each.status == status
        ]
        description = title(status) if inference else " ".join(causes)
        responses[str(status)] = {"description": description, "content": content}
    if "503" in responses:
        seconds = {"description": "Seconds to wait.", "schema": {"type": "integer"}}
        responses["503"]["headers"] = {"Retry-After": seconds}
    return responses


def _operator(kind: type[Descriptor], identifier: str, summary: str, schemas: Json) -> Json:
    names, descriptor = kind.input_names(), _ref(kind.__name__)
    encoded = base64.b64encode(np.array(_VALUES, "<f4").tobytes()).decode()
    examples = {
        form: {"value": {"descriptor": _DESCRIPTOR} | dict.fromkeys(names, tensor)}
        for form, tensor in (("numbers", _VALUES), ("base64", encoded))
    }
    request = {"descriptor": descriptor} | dict.fromkeys(names, _ref("Tensor"))
    scalars = schemas[kind.__name__]["properties"]
    parameters: list[Json] = [
        {
            "name": "LRN-Descriptor",
            "in": "header",
            "description": f"For `{BINARY}` only: the descriptor's JSON, such as "
            f"`{json.dumps(_DESCRIPTOR)}`",
            "schema": {"type": "string"},
        }
    ]
    for name in SCALAR_NAMES:
        # A default here would make a browser send the parameter with every form.
        schema = {key: value for key, value in scalars[name].items() if key != "default"}
        parameters.append(
            {"name": name, "in": "query", "description": f"For `{NPY}` only.", "schema": schema}
        )
    reply = _object({"descriptor": descriptor, kind.output_name(): _ref("Tensor")})
    return {
        "operationId": identifier,
        "tags": ["Operator"],
        "summary": summary,
        "description": "The reply takes the request's form. "
        f"Binary and .npy bodies hold {' and then '.join(names)}.",
        "parameters": parameters,
        "requestBody": {
            "required": True,
            "content": {
                JSON: {
                    "schema": _object(request, additionalProperties=False),
                    "examples": examples,
                },
                BINARY: {"schema": _BYTES},
                NPY: {"schema": _BYTES},
            },
        },
        "responses": {
            "200": {
                "description": "The result.",
                "headers": _REPLY_HEADERS,
                "content": {
                    JSON: {"schema": reply},
                    BINARY: {"schema": _BYTES},
                    NPY: {"schema": _BYTES},
                },
            },
            **_errors(_COMPUTE_STATUSES),
        },
    }


def _validate() -> Json:
    either = {"anyOf": [_ref("LrnDescriptor"), _ref("LrnGradDescriptor")]}
    count = {"type": "integer"}
    accepted = {"type": "object", "additionalProperties": _array(count)}
    summary = _object({"descriptor": either, "input_bytes": count, "accepted_bytes": accepted})
    summary["properties"] |= dict.fromkeys(
        ("output_bytes", "input_gradient_bytes", "output_gradient_bytes"), count
    )
    return {
        "operationId": "validate",
        "tags": ["Operator"],
        "summary": "Check a descriptor",
        "requestBody": {
            "required": True,
            "content": {
                JSON: {"schema": either, "examples": {"descriptor": {"value": _DESCRIPTOR}}}
            },
        },
        "responses": {
            "200": {
                "description": "The descriptor, normalised, and the byte lengths that it implies.",
                "content": {JSON: {"schema": summary}},
            },
            **_errors(_COMPUTE_STATUSES),
        },
    }


def _path_parameters(path: str) -> list[Json]:
    return [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string"},
            "example": value,
        }
        for name, value in (("model", "lrn"), ("version", VERSION))
        if f"{{{name}}}" in path
    ]


def _infer(path: str) -> Json:
    tensor = {"name": "input", "shape": [1, 3, 1, 1], "datatype": "FP32", "data": _VALUES}
    example = {"parameters": _SCALARS, "inputs": [tensor]}
    parameters = _path_parameters(path)
    parameters.append(
        {
            "name": "Inference-Header-Content-Length",
            "in": "header",
            "description": "The length of the JSON, where binary tensors follow it.",
            "schema": {"type": "integer", "minimum": 1},
        }
    )
    reply = _object({"model_name": {"type": "string"}, "outputs": _array({"type": "object"})})
    return {
        "operationId": "infer_version" if "version" in path else "infer",
        "tags": ["Open Inference Protocol"],
        "summary": "Run the model lrn or lrn_grad",
        "parameters": parameters,
        "requestBody": {
            "required": True,
            "content": {
                JSON: {"schema": _ref("InferRequest"), "examples": {"numbers": {"value": example}}},
                BINARY: {"schema": _BYTES},
            },
        },
        "responses": {
            "200": {
                "description": "The result.",
                "headers": _REPLY_HEADERS,
                "content": {JSON: {"schema": reply}, BINARY: {"schema": _BYTES}},
            },
            **_errors((400, 401, 404, 408, 413, 415, 503), inference=True),
        },
    }

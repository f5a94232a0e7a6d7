"""Pieces of the OpenAPI document that the routes share. Each route has its own text beside it."""

import json
import re
from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from service.errors import SERVER_ERRORS
from service.web.problems import is_v2_path, title
from service.wire import JSON, PROBLEM

Json = dict[str, Any]

TEXT: Json = {"type": "string"}
COUNT: Json = {"type": "integer"}
BYTES: Json = {"schema": {"type": "string", "format": "binary"}}
EXAMPLE_VALUES = [1.0, 2.0, 4.0]
EXAMPLE_SCALARS = {"LocalSize": 2, "Alpha": 1, "Beta": 1, "Bias": 0}

REPLY_HEADERS = {
    "LRN-Backend": "The back end that computed the reply: cuda, numba or numpy.",
    "Server-Timing": "Milliseconds in the queue, the upload and the computation.",
    "X-Request-ID": "The caller's, if it is short and plain, or else a new one.",
}
_PATH_PARAMETERS: dict[str, Json] = {
    "model": {"description": "lrn or lrn_grad.", "example": "lrn"},
    "version": {"description": "Always 1.", "example": "1"},
    "name": {"description": "The name that the caller chose for the region."},
}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def object_of(required: Json, optional: Json | None = None, **more: Any) -> Json:
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required), **more}


def array_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def parameter(name: str, place: str, description: str, schema: Json = TEXT) -> Json:
    return {"name": name, "in": place, "description": description, "schema": schema}


def request_body(schema: Json, examples: Json) -> Json:
    named = {name: {"value": value} for name, value in examples.items()}
    return {"required": True, "content": {JSON: {"schema": schema, "examples": named}}}


def result(content: Json) -> dict[int | str, Json]:
    headers = {name: {"description": text, "schema": TEXT} for name, text in REPLY_HEADERS.items()}
    return {200: {"description": "The result.", "headers": headers, "content": content}}


def errors(*statuses: int, inference: bool = False) -> dict[int | str, Json]:
    media_type, schema = (JSON, "InferError") if inference else (PROBLEM, "Problem")
    responses: dict[int | str, Json] = {}
    for status in statuses:
        causes = [f"`{it.code}`: {it.__doc__}" for it in SERVER_ERRORS if it.status == status]
        description = title(status) if inference else " ".join(causes)
        content = {media_type: {"schema": ref(schema)}}
        responses[status] = {"description": description, "content": content}
    if 503 in responses:
        seconds = {"description": "Seconds to wait.", "schema": COUNT}
        responses[503]["headers"] = {"Retry-After": seconds}
    return responses


def model_schemas(models: Iterable[type[BaseModel]]) -> Json:
    """Return the models' schemas, with each default moved into the field's description.

    Client generators would otherwise treat a field that has a default as required.
    """
    _, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    schemas: Json = definitions["$defs"]
    for field in (field for each in schemas.values() for field in each["properties"].values()):
        if (default := field.pop("default", None)) is not None:
            text = f"{field.get('description', '')} By default {json.dumps(default)}."
            field["description"] = text.strip()
    return schemas


def document(app: FastAPI, models: Iterable[type[BaseModel]]) -> Json:
    """Build the document. FastAPI does not know `models`, because routes parse them themselves."""
    spec = FastAPI.openapi(app)  # `app.openapi()` would call this function again
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            _add_common_parts(operation, path)
    number = ref("Number")
    code = TEXT | {"enum": [error.code for error in SERVER_ERRORS]}
    spec["components"]["schemas"] |= model_schemas(models) | {
        "Number": {
            "anyOf": [{"type": "number"}, TEXT | {"enum": ["NaN", "Infinity", "-Infinity"]}]
        },
        "Tensor": {
            "description": "base64 of little-endian bytes, or numbers in N, C, H, W order.",
            "anyOf": [TEXT, array_of(number), array_of(array_of(array_of(array_of(number))))],
        },
        "Problem": object_of(
            {"type": TEXT, "title": TEXT, "status": COUNT, "code": code, "detail": TEXT}
        ),
        "InferError": object_of({"error": TEXT}),
    }
    key = {"type": "http", "scheme": "bearer", "description": "Needed only if LRN_API_KEY is set."}
    spec["components"]["securitySchemes"] = {"apiKey": key}
    spec["security"] = [{}, {"apiKey": []}]
    return spec


def _add_common_parts(operation: Json, path: str) -> None:
    """Add the path's parameters, and the 413 that any route gives for oversized headers."""
    for name in reversed(re.findall(r"{(\w+)}", path)):
        described = {"name": name, "in": "path", "required": True, "schema": TEXT}
        operation.setdefault("parameters", []).insert(0, described | _PATH_PARAMETERS[name])
    too_large = errors(413, inference=is_v2_path(path))[413]
    operation["responses"] = dict(sorted(({"413": too_large} | operation["responses"]).items()))

"""Errors as replies: RFC 9457 problem documents, or the Open Inference Protocol's own form."""

from collections.abc import Mapping
from http import HTTPStatus

import orjson
from starlette.responses import Response

from service.errors import LrnError
from service.wire import JSON, PROBLEM

# RFC 9110's names, which Python uses only from 3.13 on.
_RFC_9110_TITLES = {413: "Content Too Large", 422: "Unprocessable Content"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def title(status: int) -> str:
    return _RFC_9110_TITLES.get(status) or HTTPStatus(status).phrase


def is_v2_path(path: str) -> bool:
    """Whether a path, given without any mount prefix, is under /v2, whose errors differ in form."""
    return f"{path}/".startswith("/v2/")


def error_response(error: LrnError, inference: bool, headers: Mapping[str, str]) -> Response:
    status, headers = error.status, {**_HEADERS.get(error.status, {}), **headers}
    if inference:
        body = orjson.dumps({"error": error.detail})
        return Response(body, 400 if status == 422 else status, headers, JSON)
    problem = {"type": "about:blank", "title": title(status), "status": status}
    body = orjson.dumps(problem | {"code": error.code, "detail": error.detail})
    return Response(body, status, headers, PROBLEM)

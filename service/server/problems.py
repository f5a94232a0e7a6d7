"""Errors as RFC 9457 problem documents."""

from http import HTTPStatus
from typing import Any

from service.errors import LrnError

# RFC 9110's names, which Python uses only from 3.13 on.
_RENAMED = {413: "Content Too Large", 422: "Unprocessable Content"}


def title(status: int) -> str:
    return _RENAMED.get(status) or HTTPStatus(status).phrase


def problem(error: LrnError) -> dict[str, Any]:
    return {
        "type": "about:blank",
        "title": title(error.status),
        "status": error.status,
        "code": error.code,
        "detail": error.detail,
    }

"""Errors as RFC 9457 problem documents."""

from http import HTTPStatus
from typing import Any

from service.errors import LrnError


def problem(error: LrnError) -> dict[str, Any]:
    return {
        "type": "about:blank",
        "title": HTTPStatus(error.status).phrase,
        "status": error.status,
        "code": error.code,
        "detail": error.detail,
    }

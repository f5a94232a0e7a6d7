"""What FastAPI hands to the routes."""

from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from service.core.engine import Engine
from service.core.request import LrnRequest
from service.web.body_reader import BodyReader


class Call(NamedTuple):
    """A POST whose body is still unread. FastAPI's own parsing would read it before admission."""

    http: Request
    body: BodyReader
    request: LrnRequest


def engine_of(http: Request) -> Engine:
    engine: Engine = http.app.state.engine
    return engine


async def _open_call(http: Request) -> AsyncIterator[Call]:
    """FastAPI resumes this once the reply has been sent, which releases the request's memory."""
    engine = engine_of(http)
    body = BodyReader(http, engine.settings.max_body_bytes)
    with LrnRequest(engine, body) as request:
        yield Call(http, body, request)


OpenCall = Annotated[Call, Depends(_open_call)]

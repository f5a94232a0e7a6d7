"""What a route works with: the engine, and a request whose body is still unread."""

from fastapi import Request

from service.core.engine import Engine
from service.core.request import LrnRequest
from service.web.body_reader import BodyReader
from service.web.transfer import transfer_of


def engine_of(http: Request) -> Engine:
    return transfer_of(http.scope).engine


class Exchange:
    """A request for a computation. FastAPI's own parsing would read its body before admission.

    The middleware closes `request` when the reply has been sent. A dependency with `yield` could
    do that too, but would slow small requests down.
    """

    def __init__(self, http: Request) -> None:
        transfer = transfer_of(http.scope)
        self.http, self.headers = http, transfer.headers
        self.body = BodyReader(transfer)
        self.request = transfer.request = LrnRequest(transfer.engine, self.body)

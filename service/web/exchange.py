"""What a route works with: the engine, and a request whose body is still unread."""

from fastapi import Request

from service.core.engine import Engine
from service.core.regions import Regions
from service.core.request import LrnRequest
from service.errors import ForbiddenError
from service.web.body_reader import BodyReader
from service.web.origins import check_host, check_origin
from service.web.peers import check_own_user
from service.web.transfer import transfer_of


def engine_of(http: Request) -> Engine:
    return transfer_of(http.scope).engine


class Exchange:
    """A request to compute, with its body unread. FastAPI would read it before admission.

    The middleware closes `request` when the reply has been sent. A dependency with `yield` could
    do that too, but would slow small requests down.
    """

    def __init__(self, http: Request) -> None:
        transfer = transfer_of(http.scope)
        self.http, self.headers = http, transfer.headers
        self.body = BodyReader(transfer)
        self.request = transfer.request = LrnRequest(transfer.engine, self.body)


async def allowed_regions(http: Request) -> Regions:
    """Return the regions, or raise ForbiddenError if this caller may not use them."""
    engine = engine_of(http)
    if not engine.settings.shared_memory:
        raise ForbiddenError("shared memory is off; start the server with --shared-memory")
    headers = transfer_of(http.scope).headers
    check_origin(http.scope, headers, engine.settings.cors_origins)  # "*" is not enough here
    if engine.settings.api_key is None:
        check_own_user(http.scope)
        check_host(http.scope, headers)
    return engine.regions

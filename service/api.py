"""The FastAPI app, and the /lrn routes.

A binary POST /lrn takes the steps below. A JSON request reads its text after step 3, under a
reservation for its length.

1. `server.connections` reads the headers, under their limits and deadline.
2. `web.middleware` checks the key or the page's origin, and gives the request its id.
3. The route opens an `LrnRequest`, and `web.lrn.bodies` recognises the form.
4. `core.jobs` checks the descriptor against the limits, and chooses a back end and a `Plan`.
5. `core.request` works out the memory needed, and `core.admission` reserves it or queues.
6. `web.body_reader` reads the socket straight into a pooled buffer.
7. `core.request` waits for the kernel to compile, and runs it in a thread unless the job is tiny.
8. `web.responses` sends slices of the output's buffer.
9. `web.middleware` releases the reservation, and counts the request.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import cache, partial

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from service.core import logs
from service.core.engine import Engine
from service.core.settings import Settings
from service.spec.descriptor import LrnDescriptor, LrnGradDescriptor
from service.version import __version__
from service.web import openapi, ops
from service.web.cors import CorsMiddleware
from service.web.exchange import Exchange
from service.web.lrn import bodies
from service.web.lrn.openapi import binary_form, json_form, npy_form, validation
from service.web.middleware import ServiceMiddleware
from service.web.routing import DirectRoute
from service.web.schemas import REQUEST_MODELS
from service.web.transfer import transfer_of
from service.web.v2 import region_routes
from service.web.v2 import routes as v2_routes

__all__ = ["Settings", "create_app"]

_DESCRIPTION = (
    "DirectML's Local Response Normalization: "
    "`Output = Input / (Bias + Alpha / LocalSize * sum of Input^2 over the local region) ^ Beta`."
)

router = APIRouter(
    tags=["Operator"], route_class=DirectRoute, generate_unique_id_function=lambda route: route.name
)


# At every path, Content-Type decides how the body is read. The /npy and /binary paths exist for
# generated clients, which can handle only one body format for each operation.
@router.post("/lrn/npy", **npy_form(LrnDescriptor, "lrn_npy"))
@router.post("/lrn/binary", **binary_form(LrnDescriptor, "lrn_binary"))
@router.post("/lrn", **json_form(LrnDescriptor, "Normalise a tensor"))
async def lrn(http: Request) -> Response:
    return await bodies.operate(Exchange(http), LrnDescriptor)


@router.post("/lrn/grad/npy", **npy_form(LrnGradDescriptor, "lrn_grad_npy"))
@router.post("/lrn/grad/binary", **binary_form(LrnGradDescriptor, "lrn_grad_binary"))
@router.post("/lrn/grad", **json_form(LrnGradDescriptor, "Compute the gradient"))
async def lrn_grad(http: Request) -> Response:
    return await bodies.operate(Exchange(http), LrnGradDescriptor)


@router.post("/lrn/validate", summary="Check a descriptor", **validation())
async def validate(http: Request) -> Response:
    """Returns the descriptor normalised, and the byte lengths that it implies."""
    return await bodies.validate(transfer_of(http.scope))


@router.get("/openapi.json", include_in_schema=False)
async def openapi_document(http: Request) -> Response:
    """Serve the OpenAPI document. Under a host app, the mount's path replaces its `servers`.

    FastAPI's own route would add that path to the list instead.
    """
    document, mount = http.app.openapi(), http.scope.get("root_path", "").rstrip("/")
    return JSONResponse(document | {"servers": [{"url": mount}]} if mount else document)


def create_app(settings: Settings | None = None) -> FastAPI:
    """Choose and warm a back end, and return the app. By default, LRN_* variables configure it.

    Example:
        host = FastAPI()
        host.mount("/lrn", create_app(Settings(backend="numba")))
    """
    engine = Engine(settings or Settings())
    logs.announce(engine.settings)
    with closing(engine):  # no thread is left running, since the host may fork before it starts
        engine.warm_up()
    return app_for_engine(engine)


def app_for_engine(engine: Engine) -> FastAPI:
    """Build the app for an engine that may still be warming up."""
    settings = engine.settings

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        engine.start()
        with closing(engine):
            engine.check_alive()
            yield

    routers = (router, v2_routes.router, region_routes.router, ops.router)
    app = FastAPI(
        title="lrn-service",
        version=__version__,
        description=_DESCRIPTION,
        servers=[{"url": settings.root_path or "/"}],
        # Pass one flat list, because `include_router` would make routing slower.
        routes=[route for each in routers for route in each.routes],
        lifespan=lifespan,
        openapi_url=None,  # this turns off FastAPI's own pages too
        redirect_slashes=False,
        exception_handlers={HTTPException: _leave_to_middleware},
    )
    app.state.engine = engine
    app.add_middleware(ServiceMiddleware, engine=engine)
    if settings.cors_origins:  # added last, so that it runs first: a preflight carries no key
        app.add_middleware(CorsMiddleware, origins=settings.cors_origins)
    models = (LrnDescriptor, LrnGradDescriptor, *REQUEST_MODELS)
    app.openapi = cache(partial(openapi.document, app, models))  # type: ignore[method-assign]
    return app


async def _leave_to_middleware(_: Request, error: Exception) -> Response:
    """Pass the router's 404 and 405 on, so that they take the same form as every other error."""
    raise error

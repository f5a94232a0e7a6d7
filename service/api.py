"""The FastAPI app and its routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from service.errors import MethodNotAllowedError, NotFoundError, safe_repr
from service.server import forms, inference_protocol, openapi
from service.server.engine import Engine
from service.server.exchange import Exchange, Reply
from service.server.gate import ALLOWED_METHODS, EXCHANGE, Gate
from service.server.metrics import Metrics
from service.server.schemas import Info
from service.server.settings import Settings
from service.spec.descriptor import LrnDescriptor, LrnGradDescriptor
from service.version import __version__

__all__ = ["Settings", "create_app"]

Handler = Callable[[Exchange], Awaitable[Reply]]

_DESCRIPTION = (
    "DirectML's Local Response Normalization: "
    "`Output = Input / (Bias + Alpha / LocalSize * sum of Input^2 over the local region) ^ Beta`."
)
_DOCS_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")


def create_app(settings: Settings | None = None) -> FastAPI:
    """Choose and warm a back end, and return the app. By default, LRN_* variables configure it."""
    engine = Engine(settings or Settings())
    metrics = Metrics(engine)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        housekeeping = asyncio.create_task(engine.keep_house())
        yield
        housekeeping.cancel()
        engine.close()

    app = FastAPI(
        title="lrn-service",
        version=__version__,
        description=_DESCRIPTION,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _routing_error},
    )
    app.state.engine = engine
    handlers: dict[str, Handler] = {
        "/lrn": partial(forms.operate, kind=LrnDescriptor),
        "/lrn/grad": partial(forms.operate, kind=LrnGradDescriptor),
        "/lrn/validate": forms.validate,
        **{f"{base}/infer": inference_protocol.infer for base in inference_protocol.MODEL_PATHS},
    }
    endpoints = {path: _Streaming(path, handler) for path, handler in handlers.items()}
    app.router.routes += [Route(path, each, methods=["POST"]) for path, each in endpoints.items()]
    app.add_middleware(Gate, engine=engine, metrics=metrics)
    # `lrn serve` calls these directly: the middleware and the routing take longer than a small LRN.
    app.state.direct_posts = {
        path: Gate(each, engine, metrics) for path, each in endpoints.items() if "{" not in path
    }
    _add_service_routes(app, engine, metrics)
    _add_inference_routes(app, engine)
    _add_docs(app)
    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    return app


class _Streaming:
    """An endpoint that reads its own body. FastAPI's would read all of it before admission."""

    def __init__(self, path: str, handler: Handler) -> None:
        self.path, self.handler = path, handler

    async def __call__(self, scope: Scope, _receive: Receive, _send: Send) -> None:
        scope["route"] = self  # as FastAPI's own routes do, for the metrics
        exchange: Exchange = scope[EXCHANGE]
        exchange.engine.check_alive()
        exchange.upload.check()
        await exchange.reply(await self.handler(exchange))


async def _routing_error(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405:
        request.scope[ALLOWED_METHODS] = allowed = (error.headers or {})["Allow"]
        raise MethodNotAllowedError(f"method: expected {allowed}, found {request.method}")
    raise NotFoundError(f"no route {safe_repr(request.scope['path'])}; /docs lists them")


def _add_service_routes(app: FastAPI, engine: Engine, metrics: Metrics) -> None:
    service, inference = ["Service"], ["Open Inference Protocol"]

    async def live() -> dict[str, bool]:
        """Fails after a fatal device error, which only a restart mends."""
        engine.check_alive()
        return {"live": True}

    async def ready() -> dict[str, bool]:
        """Fails after a fatal device error, and during shutdown."""
        engine.check_ready()
        return {"ready": True}

    for prefix, tags in (("", service), ("/v2", inference)):
        app.get(f"{prefix}/health/live", tags=[*tags])(live)
        app.get(f"{prefix}/health/ready", tags=[*tags])(ready)

    @app.get("/info", tags=[*service])
    async def info() -> Info:
        return Info(**engine.info())

    @app.get("/metrics", tags=[*service], response_class=PlainTextResponse, name="metrics")
    async def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_inference_routes(app: FastAPI, engine: Engine) -> None:
    get = partial(app.get, tags=["Open Inference Protocol"])

    def version(request: Request) -> str:
        return str(request.path_params.get("version", inference_protocol.VERSION))

    @get("/v2")
    async def server_metadata() -> dict[str, Any]:
        return inference_protocol.SERVER_METADATA

    async def model_metadata(model: str, request: Request) -> dict[str, Any]:
        return inference_protocol.metadata(model, version(request))

    async def model_configuration(model: str, request: Request) -> dict[str, Any]:
        return inference_protocol.configuration(model, version(request))

    async def model_ready(model: str, request: Request) -> dict[str, Any]:
        inference_protocol.model(model, version(request))
        engine.check_ready()
        return {"name": model, "ready": True}

    for base in inference_protocol.MODEL_PATHS:
        get(base)(model_metadata)
        get(f"{base}/config")(model_configuration)
        get(f"{base}/ready")(model_ready)


def _add_docs(app: FastAPI) -> None:
    """Swagger UI from local files, by relative addresses, so that it works offline and proxied."""

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        script, style, icon = (f"docs/{name}" for name in _DOCS_ASSETS)
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url=script,
            swagger_css_url=style,
            swagger_favicon_url=icon,
            swagger_ui_parameters={"validatorUrl": None},
        )

    @app.get("/docs/{name}", include_in_schema=False)
    async def docs_asset(name: str) -> Response:
        if name not in _DOCS_ASSETS:
            raise HTTPException(404)
        return FileResponse(str(files("fastapi_swagger.resources") / name))

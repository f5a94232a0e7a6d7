"""The routes about the service itself: health, /info, /metrics and the page at /docs."""

import asyncio
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from service.core.engine import MIN_GPU_ELEMENTS, MIN_SHARED_GPU_ELEMENTS
from service.core.metrics_page import metrics_page
from service.spec import jsontext
from service.version import __version__
from service.web.exchange import engine_of
from service.web.openapi import errors
from service.web.schemas import Info, Limits, SmallTensors

NEEDS_NO_KEY: dict[str, list[str]] = {"security": []}

_DOCS_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")

router = APIRouter(tags=["Service"])


@router.get("/health/live", responses=errors(503), openapi_extra=NEEDS_NO_KEY)
async def live(http: Request) -> dict[str, bool]:
    """Fails after a fatal device error, which only a restart mends."""
    engine_of(http).check_alive()
    return {"live": True}


@router.get("/health/ready", responses=errors(503), openapi_extra=NEEDS_NO_KEY)
async def ready(http: Request) -> dict[str, bool]:
    """Fails until the chosen back end serves, after a fatal device error, and during shutdown."""
    engine_of(http).check_ready()
    return {"ready": True}


@router.get("/info", responses=errors(401))
async def info(http: Request) -> Info:
    engine = engine_of(http)
    settings, backend, small = engine.settings, engine.backend, engine.small_backend
    small_tensors = SmallTensors(
        backend=small.name,
        below_elements=MIN_GPU_ELEMENTS,
        below_shared_elements=MIN_SHARED_GPU_ELEMENTS,
    )
    return Info(
        version=__version__,
        backend=backend.name,
        device=backend.device,
        workers=engine.workers.size,
        passed_over=engine.passed_over,
        small_tensors=None if small is backend else small_tensors,
        limits=Limits(
            max_body_bytes=settings.max_body_bytes,
            max_tensor_bytes=settings.max_tensor_bytes,
            max_descriptor_bytes=jsontext.MAX_DESCRIPTOR_BYTES,
            max_nesting=jsontext.MAX_NESTING,
            memory_budget_bytes=settings.memory_budget_bytes,
            max_request_memory_bytes=engine.admission.largest,
            gpu_memory_bytes=engine.gpu_memory_bytes,
            shared_memory_bytes=settings.shared_memory_bytes if settings.shared_memory else None,
        ),
    )


@router.get("/metrics", responses=errors(401), response_class=PlainTextResponse)
async def metrics(http: Request) -> Response:
    page = await asyncio.to_thread(metrics_page, engine_of(http))  # it may ask the parent process
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/", include_in_schema=False)
async def root(http: Request) -> Response:
    """Redirect to the docs. With no root path set, use a relative URL, which suits any prefix."""
    prefix = engine_of(http).settings.root_path
    return RedirectResponse(f"{prefix}/docs" if prefix else "docs")


@router.get("/docs", include_in_schema=False)
async def docs(http: Request) -> Response:
    """Serve Swagger UI. Local files and relative URLs let it work offline and behind a proxy."""
    script, style, icon = (f"docs/{name}" for name in _DOCS_ASSETS)
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title=http.app.title,
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/{name}", include_in_schema=False)
async def docs_asset(name: str) -> Response:
    if name not in _DOCS_ASSETS:
        raise HTTPException(404)
    return FileResponse(str(files("fastapi_swagger.resources") / name))

"""The routes of the Open Inference Protocol (KServe v2) over REST."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from service.errors import NotFoundError, safe_repr
from service.spec.descriptor import Descriptor, LrnDescriptor, LrnGradDescriptor
from service.version import __version__
from service.web import openapi, ops
from service.web.exchange import Exchange, engine_of
from service.web.openapi import COUNT, TEXT, Json, array_of, errors, object_of, parameter
from service.web.routing import DirectRoute
from service.web.v2 import bodies, region_routes
from service.wire import JSON

_MODELS: dict[str, type[Descriptor]] = {"lrn": LrnDescriptor, "lrn_grad": LrnGradDescriptor}
_VERSION = "1"
_MODEL_PATHS = {"/models/{model}": "infer", "/models/{model}/versions/{version}": "infer_version"}

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

for probe in (ops.live, ops.ready):
    router.get(
        f"/health/{probe.__name__}",
        responses=errors(503, inference=True),
        openapi_extra=ops.NEEDS_NO_KEY,
    )(probe)


def _model_route(
    method: str, suffix: str, responses: Any = None, **extra: Any
) -> Callable[[Any], None]:
    """Add a model's route both with a version and without, as the protocol requires."""

    def add(endpoint: Callable[..., Any]) -> None:
        for path, operation_id in _MODEL_PATHS.items():
            router.add_api_route(
                path + suffix,
                endpoint,
                methods=[method],
                operation_id=operation_id if method == "POST" else None,
                responses=responses or errors(401, 404, 503, inference=True),
                openapi_extra=extra,
                route_class_override=DirectRoute if method == "POST" else None,
            )

    return add


def _model(http: Request) -> tuple[str, type[Descriptor]]:
    name, version = http.path_params["model"], http.path_params.get("version", _VERSION)
    if name not in _MODELS:
        raise NotFoundError(f"model: expected {' or '.join(_MODELS)}, found {safe_repr(name)}")
    if version != _VERSION:
        raise NotFoundError(f"version: expected {_VERSION}, found {safe_repr(version)}")
    return name, _MODELS[name]


_TENSOR = {"name": "input", "shape": [1, 3, 1, 1], "datatype": "FP32"}
_EXAMPLE = {
    "parameters": openapi.EXAMPLE_SCALARS,
    "inputs": [_TENSOR | {"data": openapi.EXAMPLE_VALUES}],
}
_OUTPUT = object_of(
    {"name": TEXT, "datatype": TEXT, "shape": array_of(COUNT)},
    {"data": array_of(openapi.ref("Number"))},
)
_REPLY = object_of(
    {"model_name": TEXT, "model_version": TEXT, "outputs": array_of(_OUTPUT)}, {"id": TEXT}
)


@_model_route(
    "POST",
    "/infer",
    openapi.result({JSON: {"schema": _REPLY}})
    | errors(400, 401, 403, 404, 408, 409, 415, 503, inference=True),
    summary="Run the model lrn or lrn_grad",
    description="Triton's binary tensor extension works too, for clients that know it.",
    requestBody=openapi.request_body(openapi.ref("InferRequest"), {"numbers": _EXAMPLE}),
    parameters=[parameter("LRN-Descriptor", "header", "More of the `parameters`, as JSON.")],
)
async def infer(http: Request) -> Response:
    name, kind = _model(http)
    reply = {"model_name": name, "model_version": _VERSION}
    return await bodies.infer(Exchange(http), kind, reply)


@router.get("/", include_in_schema=False)  # the protocol's own OpenAPI file has this slash
@router.get("", responses=errors(401, inference=True))
async def server_metadata(http: Request) -> Json:
    shared = region_routes.EXTENSIONS if engine_of(http).settings.shared_memory else ()
    extensions = ["binary_tensor_data", *shared]
    return {"name": "lrn-service", "version": __version__, "extensions": extensions}


@_model_route("GET", "")
async def model_metadata(http: Request) -> Json:
    name, kind = _model(http)
    tensor = {"datatype": "FP32", "shape": [-1] * 4}  # the protocol has room for only one type
    return {
        "name": name,
        "versions": [_VERSION],
        "platform": "lrn-service",
        "inputs": [{"name": each, **tensor} for each in kind.input_names()],
        "outputs": [{"name": kind.output_name(), **tensor}],
    }


@_model_route("GET", "/config")
async def model_configuration(http: Request) -> Json:
    name, kind = _model(http)
    tensor = {"data_type": "TYPE_FP32", "dims": [-1] * 4}
    return {
        "name": name,
        "platform": "lrn-service",
        "max_batch_size": 0,
        "input": [{"name": each, **tensor} for each in kind.input_names()],
        "output": [{"name": kind.output_name(), **tensor}],
    }


@_model_route("GET", "/ready")
async def model_ready(http: Request) -> Json:
    name, _ = _model(http)
    engine_of(http).check_ready()
    return {"name": name, "ready": True}

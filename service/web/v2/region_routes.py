"""Triton's system_shared_memory and cuda_shared_memory extensions: the routes that name regions."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel

from service.core.regions import CudaRegion, Regions, SystemRegion
from service.errors import InvalidDescriptorError
from service.spec.fields import Model, validated
from service.web import openapi
from service.web.body_reader import BodyReader
from service.web.exchange import allowed_regions
from service.web.openapi import Json, errors
from service.web.schemas import CudaRegistration, SystemRegistration
from service.web.transfer import transfer_of

EXTENSIONS = ("system_shared_memory", "cuda_shared_memory")
_MAX_NAME_LENGTH = 256
_ERRORS = errors(401, 403, 404, inference=True)


AllowedRegions = Annotated[Regions, Depends(allowed_regions)]

router = APIRouter(prefix="/v2", tags=["Shared memory"])


def _registration(model: type[BaseModel], **example: Any) -> Json:
    """Arguments for the decorator of a route that registers a region."""
    body = openapi.request_body(openapi.ref(model.__name__), {"region": example})
    return {
        "response_class": Response,
        "responses": errors(400, 401, 403, 408, 409, 415, 503, inference=True),
        "openapi_extra": {"requestBody": body},
    }


@router.post(
    "/systemsharedmemory/region/{name}/register",
    operation_id="register_system_region",
    **_registration(SystemRegistration, key="/tensors", byte_size=4096),
)
async def register_system_region(regions: AllowedRegions, http: Request) -> None:
    """Name a range of a file in /dev/shm."""
    name, given = await _read(http, SystemRegistration)
    open_region = partial(SystemRegion, given.key, given.offset, given.byte_size)
    await asyncio.to_thread(regions.register, name, given.byte_size, open_region)


@router.post(
    "/cudasharedmemory/region/{name}/register",
    operation_id="register_cuda_region",
    **_registration(
        CudaRegistration, raw_handle={"b64": "A" * 86 + "=="}, device_id=0, byte_size=4096
    ),
)
async def register_cuda_region(regions: AllowedRegions, http: Request) -> None:
    """Name a GPU allocation, by the handle that cudaIpcGetMemHandle gave."""
    name, given = await _read(http, CudaRegistration)
    handle, size = given.raw_handle.b64, given.byte_size
    open_region = partial(CudaRegion, regions.backend(), handle, given.device_id, size)
    await asyncio.to_thread(regions.register, name, size, open_region)


async def _read(http: Request, model: type[Model]) -> tuple[str, Model]:
    """Return a new region's name, and the body that describes it."""
    if len(name := http.path_params["name"]) > _MAX_NAME_LENGTH:
        raise InvalidDescriptorError(f"name: expected at most {_MAX_NAME_LENGTH} characters")
    if "\N{REPLACEMENT CHARACTER}" in name:  # all bad bytes decode to it, so names could collide
        raise InvalidDescriptorError("name: expected percent-encoded UTF-8, found other bytes")
    body = await BodyReader(transfer_of(http.scope)).short_json("body")
    return name, validated(model, body, "body")


def _add_status_and_unregister(kind: str, named: bool) -> None:
    path = f"/{kind}sharedmemory" + ("/region/{name}" if named else "")
    subject, on_gpu = f"{kind}_region" + ("" if named else "s"), kind == "cuda"

    @router.get(f"{path}/status", operation_id=f"{subject}_status", responses=_ERRORS)
    async def status(regions: AllowedRegions, http: Request) -> list[Json]:
        return regions.status(on_gpu, http.path_params.get("name"))

    @router.post(
        f"{path}/unregister",
        operation_id=f"unregister_{subject}",
        response_class=Response,
        responses=_ERRORS,
    )
    async def unregister(regions: AllowedRegions, http: Request) -> None:
        """Requests that are using the memory finish first. An unknown name is not an error.

        For a region of the SDK's, the answer waits for those requests.
        """
        regions.unregister(on_gpu, name := http.path_params.get("name"))
        if not on_gpu:  # the SDK makes only system regions
            await regions.wait_until_unused(name)


for _kind in ("system", "cuda"):
    for _named in (False, True):
        _add_status_and_unregister(_kind, _named)

"""The JSON documents of /info, of shared memory and of the Open Inference Protocol."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    WithJsonSchema,
    model_validator,
)

from service.core.regions import Reference
from service.spec.parameters import whole_number

_Count = Annotated[int, Field(ge=0), BeforeValidator(lambda value: whole_number(value, 0, 2**62))]
_Size = Annotated[int, Field(ge=1), BeforeValidator(lambda value: whole_number(value, 1, 2**62))]


def _cuda_handle(handle: bytes) -> bytes:
    if len(handle) != 64:
        raise ValueError(f"expected a handle of 64 bytes, found {len(handle)}")
    return handle


class Limits(BaseModel):
    max_body_bytes: int
    max_tensor_bytes: int
    max_descriptor_bytes: int
    max_nesting: int
    memory_budget_bytes: int
    max_request_memory_bytes: int
    gpu_memory_bytes: int | None
    shared_memory_bytes: int | None = Field(description="Null when shared memory is off.")


class SmallTensors(BaseModel):
    """Where `auto` sends tensors that are too small to gain from the GPU."""

    backend: str
    below_elements: int
    below_shared_elements: int = Field(description="The same for tensors in system regions.")


class Info(BaseModel):
    version: str
    backend: str
    device: str
    workers: int
    passed_over: dict[str, str] = Field(description="Each faster back end, and why it cannot run.")
    small_tensors: SmallTensors | None
    limits: Limits


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class SystemRegistration(_Strict):
    key: str = Field(description="The name of a file in /dev/shm.")
    offset: _Count = 0
    byte_size: _Size


class RawHandle(_Strict):
    b64: Annotated[Base64Bytes, AfterValidator(_cuda_handle)]


class CudaRegistration(_Strict):
    raw_handle: RawHandle
    device_id: _Count
    byte_size: _Size


class RegionReference(_Strict):
    """A tensor in shared memory. It starts `offset` bytes into the region."""

    region: str
    offset: _Count = 0

    @property
    def reference(self) -> Reference:
        return Reference(self.region, self.offset)


class _TensorParameters(_Strict):
    content_type: str | None = None  # MLServer's clients name their codec
    shared_memory_region: str | None = None
    shared_memory_byte_size: _Count | None = None
    shared_memory_offset: _Count = 0

    @model_validator(mode="after")
    def _whole_reference(self) -> Self:
        if (self.shared_memory_region is None) != (self.shared_memory_byte_size is None):
            raise ValueError("shared_memory_region and shared_memory_byte_size go together")
        return self

    @property
    def reference(self) -> Reference | None:
        if (region := self.shared_memory_region) is None:
            return None
        return Reference(region, self.shared_memory_offset, self.shared_memory_byte_size)


class InputParameters(_TensorParameters):
    binary_data_size: _Count | None = None


class OutputParameters(_TensorParameters):
    binary_data: StrictBool | None = None


class InferInput(_Strict):
    name: str
    shape: Annotated[list[_Size], Field(min_length=1, max_length=4)]
    datatype: Literal["FP32", "FP16"]
    parameters: InputParameters | None = None
    data: Annotated[Any, WithJsonSchema({"type": "array", "items": {}})] = Field(
        None, description="Numbers, flat or nested, unless the tensor is binary or shared."
    )

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None


class InferOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(_Strict):
    id: str | None = None
    model_name: str | None = None
    model_version: str | None = None
    parameters: dict[str, Any] | None = Field(
        None, description="The descriptor's scalar fields, or Preset and its arguments; and Layout."
    )
    inputs: list[InferInput]
    outputs: list[InferOutput] | None = None


REQUEST_MODELS = (InferRequest, RegionReference, SystemRegistration, CudaRegistration)

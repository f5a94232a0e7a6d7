"""The JSON documents of /info and of the Open Inference Protocol."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt


class Limits(BaseModel):
    max_body_bytes: int
    max_tensor_bytes: int
    max_descriptor_bytes: int
    max_nesting: int
    memory_budget_bytes: int
    max_request_memory_bytes: int
    gpu_memory_bytes: int | None


class SmallTensors(BaseModel):
    """Where `auto` sends tensors that are too small to gain from the GPU."""

    backend: str
    below_elements: int


class Info(BaseModel):
    version: str
    backend: str
    device: str
    passed_over: dict[str, str] = Field(description="Each faster back end, and why it cannot run.")
    small_tensors: SmallTensors | None
    limits: Limits


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class InputParameters(_Strict):
    binary_data_size: Annotated[StrictInt, Field(ge=0)] | None = None
    content_type: str | None = None  # MLServer's clients name their codec


class OutputParameters(_Strict):
    binary_data: StrictBool | None = None
    content_type: str | None = None


class InferInput(_Strict):
    name: str
    shape: Annotated[list[StrictInt], Field(min_length=1, max_length=4)]
    datatype: Literal["FP32", "FP16"]
    parameters: InputParameters | None = None
    data: Any = Field(None, description="Numbers, flat or nested, unless the tensor is binary.")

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

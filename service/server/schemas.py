"""The replies of the routes that describe the service."""

from pydantic import BaseModel, Field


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

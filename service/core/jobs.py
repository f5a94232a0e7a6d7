"""A job is a descriptor that is within the limits, with the back end that will run it."""

from typing import Any, NamedTuple, cast

from service.core.buffers import Allocator, pageable
from service.errors import LimitExceededError
from service.kernels.backend import Backend
from service.kernels.plan import Plan
from service.spec.descriptor import Descriptor


class Job(NamedTuple):
    descriptor: Descriptor
    backend: Backend
    plan: Plan
    allocator: Allocator  # for the tensors' buffers
    scratch_bytes: int
    tensor_bytes: int  # of the largest tensor; the time to compute is linear in it
    packed: bool  # no tensor has strides, so the plan runs on the buffers as they lie


def make_job(descriptor: Descriptor, backend: Backend, max_tensor_bytes: int) -> Job:
    sizes = [max(tensor.length, tensor.packed_bytes) for tensor in descriptor.tensors]
    for name, size in zip(descriptor.tensor_names, sizes, strict=True):
        if size > max_tensor_bytes:
            raise LimitExceededError(
                f"{name}: expected at most {max_tensor_bytes:d} bytes (LRN_MAX_TENSOR_BYTES), "
                f"found {size}; send a smaller batch"
            )
    outlines = [tensor.outline() for tensor in descriptor.tensors]
    plan, scratch = backend.forecast(descriptor.parameters, outlines)
    allocator = cast(Any, backend).pinned if backend.name == "cuda" else pageable
    packed = not any(tensor.strides for tensor in descriptor.tensors)
    return Job(descriptor, backend, plan, allocator, scratch, max(sizes), packed)

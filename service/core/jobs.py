"""A job is a descriptor that is within the limits, with the back end that will run it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from service.core.buffers import Allocator, pageable
from service.core.regions import SharedTensor
from service.errors import LimitExceededError
from service.kernels.backend import Backend
from service.kernels.plan import Plan
from service.spec.arrays import Array, is_dense
from service.spec.descriptor import Descriptor


class Job(NamedTuple):
    descriptor: Descriptor
    shared: Mapping[str, SharedTensor]  # the operands that lie in shared memory, by name
    backend: Backend
    plan: Plan
    allocator: Allocator  # for the other operands' buffers
    scratch_bytes: int
    tensor_bytes: int  # of the largest tensor; the time to compute is linear in it
    overlapping: list[str]  # the inputs that the output would overwrite

    @property
    def shared_output(self) -> SharedTensor | None:
        return self.shared.get(self.descriptor.output_name())

    def run(self, inputs: Mapping[str, Array], out: Array) -> None:
        """`inputs` holds those that are not shared."""
        backend = self.backend
        if _any_on_gpu(self.shared):
            with backend.own_stream():
                backend.compute_mixed(self.descriptor.parameters, self._all_inputs(inputs), out)
            return
        arrays = self._all_inputs(inputs)
        if self.plan.beta and all(map(is_dense, (*arrays, out))):  # Beta 0 needs no kernel
            backend.run(self.plan, arrays, out)
        else:
            backend.compute(self.descriptor.parameters, arrays, out)

    def _all_inputs(self, inputs: Mapping[str, Array]) -> list[Array]:
        arrays = {name: each.array for name, each in self.shared.items()} | dict(inputs)
        arrays |= {name: arrays[name].copy("K") for name in self.overlapping}
        return [arrays[name] for name in self.descriptor.inputs]


def _any_on_gpu(shared: Mapping[str, SharedTensor]) -> bool:
    return any(each.region.on_gpu for each in shared.values())


def make_job(
    descriptor: Descriptor,
    shared: Mapping[str, SharedTensor],
    backend: Backend,
    max_tensor_bytes: int,
) -> Job:
    sizes = [max(tensor.length, tensor.packed_bytes) for tensor in descriptor.tensors]
    for name, size in zip(descriptor.tensor_names, sizes, strict=True):
        if size > max_tensor_bytes:
            raise LimitExceededError(
                f"{name}: expected at most {max_tensor_bytes:d} bytes (LRN_MAX_TENSOR_BYTES), "
                f"found {size}; send a smaller batch"
            )
    outlines = [
        shared[name].array if name in shared else tensor.outline()
        for name, tensor in descriptor.operands.items()
    ]
    plan, scratch = backend.forecast(descriptor.parameters, outlines)
    output = shared.get(descriptor.output_name())
    overlapping = [
        name for name, it in shared.items() if output and it is not output and it.overlaps(output)
    ]
    if _any_on_gpu(shared):  # repacking takes device memory then, but host operands go over whole
        copies = sum(isinstance(it, np.ndarray) and not is_dense(it) for it in outlines)
        scratch = copies * descriptor.output.packed_bytes
    else:
        scratch += len(overlapping) * descriptor.output.packed_bytes
    allocator = backend.host_allocator() or pageable
    return Job(descriptor, shared, backend, plan, allocator, scratch, max(sizes), overlapping)

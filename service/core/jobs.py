"""A job is a descriptor that has passed the size limit, with the back end and plan to run it."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

from service.core.buffers import Allocator, pageable
from service.core.regions import SharedTensor
from service.errors import LimitExceededError
from service.kernels.backend import Backend
from service.kernels.plan import Plan
from service.spec.arrays import Array, is_dense
from service.spec.descriptor import Descriptor


class Job(NamedTuple):
    descriptor: Descriptor
    backend: Backend
    plan: Plan
    allocator: Allocator  # for the buffers of the operands that are not shared
    scratch_bytes: int
    tensor_bytes: int  # the largest tensor's size, which predicts the time to compute
    shared: Mapping[str, SharedTensor] = {}  # the operands that lie in shared memory, by name
    shared_output: SharedTensor | None = None
    overlapping: Sequence[str] = ()  # the inputs that the output would overwrite
    gpu_operands: int = 0  # how many operands lie in CUDA regions

    def run(self, inputs: Mapping[str, Array], out: Array) -> None:
        """Compute into `out`. `inputs` holds only the inputs that are not in shared memory."""
        descriptor, backend = self.descriptor, self.backend
        with backend.own_stream() if self.gpu_operands else nullcontext():
            arrays = []
            for name in descriptor.inputs:
                array = inputs[name] if name in inputs else self.shared[name].array
                arrays.append(array.copy("K") if name in self.overlapping else array)
            in_one_place = self.gpu_operands in (0, len(descriptor.operands))
            # If Beta is 0, `compute` copies the input instead of running a kernel.
            if in_one_place and self.plan.beta and all(map(is_dense, (*arrays, out))):
                backend.run(self.plan, arrays, out)
            else:
                backend.compute(descriptor.parameters, arrays, out)


def make_job(
    descriptor: Descriptor,
    shared: Mapping[str, SharedTensor],
    backend: Backend,
    max_tensor_bytes: int,
) -> Job:
    """Plan a descriptor's work on a back end, or raise if a tensor is past the limit."""
    if not shared:
        return _cached_job(descriptor, backend, max_tensor_bytes, ())
    itemsize = descriptor.output.dtype.itemsize
    unaligned = tuple(name for name, it in shared.items() if it.span.start % itemsize)
    job = _cached_job(descriptor, backend, max_tensor_bytes, unaligned)
    output = shared.get(descriptor.output_name())
    overlapping = [
        name for name, it in shared.items() if output and it is not output and it.overlaps(output)
    ]
    on_gpu = [name for name, it in shared.items() if it.region.on_gpu]
    if on_gpu:  # only strided host operands need host scratch, and each needs a whole copy
        on_host = [name for name in descriptor.operands if name not in on_gpu]
        operands = [
            descriptor.operands[name].shape_only_array(name not in unaligned) for name in on_host
        ]
        scratch = sum(not is_dense(each) for each in operands) * descriptor.output.packed_bytes
    else:
        scratch = job.scratch_bytes + len(overlapping) * descriptor.output.packed_bytes
    return job._replace(
        scratch_bytes=scratch,
        shared=shared,
        shared_output=output,
        overlapping=overlapping,
        gpu_operands=len(on_gpu),
    )


@lru_cache(maxsize=256)
def _cached_job(
    descriptor: Descriptor, backend: Backend, max_tensor_bytes: int, unaligned: tuple[str, ...]
) -> Job:
    """Plan the job without its shared operands, because the cache must not keep them alive."""
    sizes = [max(tensor.length, tensor.packed_bytes) for tensor in descriptor.tensors]
    for name, size in zip(descriptor.tensor_names, sizes, strict=True):
        if size > max_tensor_bytes:
            raise LimitExceededError(
                f"{name}: expected at most {max_tensor_bytes:d} bytes (LRN_MAX_TENSOR_BYTES), "
                f"found {size}; send a smaller batch"
            )
    operands = [
        it.shape_only_array(name not in unaligned) for name, it in descriptor.operands.items()
    ]
    plan, scratch = backend.plan_and_scratch_bytes(descriptor.parameters, operands)
    return Job(descriptor, backend, plan, backend.allocate_host or pageable, scratch, max(sizes))

"""The interface of a back end, and the step that turns any strides into dense arrays for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, ClassVar, Protocol

import numpy as np

from service.errors import InvalidDescriptorError
from service.kernels.plan import Plan, make_plan
from service.spec.arrays import Array, is_dense, memory_order, order_of_strides
from service.spec.data_types import BY_SCALAR_NAME, data_type_of
from service.spec.layouts import Layout, in_nchw_order
from service.spec.parameters import Parameters


class DeviceMemory(Protocol):
    """An allocation on the GPU that belongs to another process."""

    address: int

    def view(
        self, shape: Sequence[int], dtype: Any, strides: Sequence[int], offset: int
    ) -> Array: ...

    def close(self) -> None: ...


class Backend(ABC):
    """What the server asks of a back end. A simple one for a CPU needs only `name` and `run`."""

    name: ClassVar[str]
    device = "cpu"  # as /info and the log show it
    # If true, the server never calls it on the event loop, and `auto` gives it only large tensors.
    on_gpu: ClassVar[bool] = False
    # Operands that are not dense are repacked in slabs of whole images, about this many elements.
    slab_elements: ClassVar[int] = 1 << 20
    # Makes a host buffer of a given size, if the device needs a special kind.
    allocate_host: Callable[[int], Any] | None = None

    @abstractmethod
    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        """Compute on dense arrays that do not overlap `out`. Two inputs mean the gradient.

        The arrays' memory is in the order of `plan.shape`. Several threads may call at once.
        """

    def scratch_bytes(self, plan: Plan) -> int:
        """The most host memory that `run` needs in addition to its operands."""
        return 0

    # For a back end that compiles its kernels.

    def is_warm(self, plan: Plan) -> bool:
        """Whether `run` would start at once, with no compiler to wait for."""
        return True

    def kernel_key(self, plan: Plan) -> Hashable:
        """A value that is equal for two plans only if they run the same compiled code."""
        return plan

    def compile(self, plan: Plan, background: bool) -> None:
        """Compile the plan's kernels. Do not hold the GIL for long: requests are being served.

        `background` says that no request waits for them, so the priority may be low.
        """
        return

    # For a back end with a device.

    def check_health(self) -> None:
        """Raise BackendUnavailableError if the device has failed for good."""
        return

    def limit_memory(self, limit: int | None) -> int | None:
        """Limit the use of device memory, to a default if `limit` is None. Returns the limit."""
        return None

    def pinned(self, memory: memoryview) -> AbstractContextManager[bool]:
        """Page-lock a caller's host memory for the block. It yields whether that was done."""
        return nullcontext(False)

    def import_memory(self, handle: bytes, device_id: int, size: int) -> DeviceMemory:
        """Open an allocation that another process has exported."""
        raise InvalidDescriptorError("a CUDA region needs the cuda back end; see /info")

    def own_stream(self) -> AbstractContextManager[None]:
        """A context for work on imported memory. Leaving it waits for that work to finish."""
        return nullcontext()

    # These methods accept any strides, and pass dense arrays to `run`.

    def compute(self, parameters: Parameters, inputs: Sequence[Array], out: Array) -> None:
        """Compute on N, C, H, W views with any strides. Two inputs mean the gradient."""
        order = memory_order(out)
        operands = [array.transpose(order) for array in (*inputs, out)]
        plan = _plan(parameters, order, operands)
        if plan.beta == 0:  # exact even where D is 0 or NaN
            out[...] = inputs[-1]
        elif all(map(is_dense, operands)):
            self.run(plan, operands[:-1], operands[-1])
        else:
            step = self._slab_images(out.shape)
            for start in range(0, len(out), step):
                slab = [array[start : start + step].transpose(order) for array in (*inputs, out)]
                self._repack_and_run(_plan(parameters, order, slab), slab[:-1], slab[-1])

    def plan_and_scratch_bytes(
        self, parameters: Parameters, operands: Sequence[Array]
    ) -> tuple[Plan, int]:
        """Return the plan that `compute` would run, and the most extra host memory it would need.

        The operands are the inputs and then the output. Only their geometry is read.
        """
        order = memory_order(operands[-1])
        repacked = sum(not is_dense(array.transpose(order)) for array in operands)
        step = self._slab_images(operands[-1].shape) if repacked else None
        slab = [array[:step].transpose(order) for array in operands]
        plan = _plan(parameters, order, slab)
        return plan, repacked * slab[-1].nbytes + self.scratch_bytes(plan)

    def _slab_images(self, shape: Sequence[int]) -> int:
        return max(1, self.slab_elements // math.prod(shape[1:]))

    def _repack_and_run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        native = out.dtype.newbyteorder("=")
        dense = [each if is_dense(each) else each.astype(native, order="C") for each in inputs]
        result = out if is_dense(out) else np.empty_like(out, dtype=native, order="C")
        self.run(plan, dense, result)
        if result is not out:
            out[...] = result


def _plan(parameters: Parameters, order: tuple[int, ...], operands: Sequence[Array]) -> Plan:
    out = operands[-1]
    return make_plan(parameters, out.shape, order, data_type_of(out.dtype), len(operands) == 3)


@lru_cache(maxsize=512)
def dense_plan(
    parameters: Parameters, layout: Layout, geometry: tuple[Any, ...], gradient: bool
) -> Plan | None:
    """The plan for operands of this type, shape and strides, or None if they need `compute`."""
    dtype, shape, byte_strides = geometry
    data_type = BY_SCALAR_NAME.get(dtype.type.__name__)
    if not data_type or len(shape) != len(layout) or 0 in shape or "D" in layout:
        return None
    sizes, strides = in_nchw_order(shape, layout, 1), in_nchw_order(byte_strides, layout, 0)
    order = order_of_strides(strides)
    packed = data_type.itemsize
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != packed:
            return None
        packed *= sizes[axis]
    plan = make_plan(parameters, tuple(sizes[axis] for axis in order), order, data_type, gradient)
    return plan if plan.beta else None  # `compute` copies the input when Beta is 0

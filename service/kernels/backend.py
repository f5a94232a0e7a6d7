"""The interface of a back end, and the step that turns any strides into dense arrays for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from service.kernels.plan import Plan, make_plan
from service.spec.arrays import Array, is_dense, memory_order, order_of_strides
from service.spec.data_types import DataType, data_type_of
from service.spec.layouts import Layout, in_nchw_order
from service.spec.parameters import Parameters


class Backend(ABC):
    name: ClassVar[str]
    device: str
    # Operands that need repacking go through in slabs of whole images, about this many elements.
    slab_elements: ClassVar[int] = 1 << 20

    @abstractmethod
    def run(self, plan: Plan, inputs: Sequence[Array], out: Array) -> None:
        """Compute on dense arrays that do not overlap `out`."""

    @abstractmethod
    def scratch_bytes(self, plan: Plan) -> int:
        """The most host memory that `run` takes beside its operands."""

    def is_warm(self, plan: Plan) -> bool:
        """Whether `run` would start at once, with no compiler or device to wait for."""
        return False

    def check_health(self) -> None:  # noqa: B027 (a CPU has nothing to check)
        """Raise BackendUnavailableError if the device has failed for good."""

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

    def forecast(self, parameters: Parameters, operands: Sequence[Array]) -> tuple[Plan, int]:
        """The plan that `compute` will run, and the most host memory that it takes on the way.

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


def dense_plan(
    parameters: Parameters,
    layout: Layout,
    data_type: DataType,
    shape: Sequence[int],
    byte_strides: Sequence[int],
    gradient: bool,
) -> Plan | None:
    """The plan for operands that share this geometry, if `run` can take them as they lie."""
    if len(shape) != len(layout) or 0 in shape:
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

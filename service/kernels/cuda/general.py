"""The general path: any plan, as one window sum after another through scratch memory."""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import cupy
import numpy as np

from service.kernels.cuda import variants
from service.kernels.cuda.compiler import kernel
from service.kernels.cuda.launches import by_value, ceil_div, coefficients, divisor
from service.kernels.cuda.variants import Variant
from service.kernels.plan import Axis, Plan, Sweep
from service.spec.arrays import Array

# The general path works on about this many elements at a time, which bounds its scratch.
_SLAB_ELEMENTS = 1 << 27
_SHARED_BYTES = 48 << 10  # what every GPU gives a block
_MAX_SERIAL_SUM = 1024  # longer sums would leave too few threads at work


class Stage(IntEnum):
    """As in general.cu."""

    KEEP = 0
    OUTPUT = 1
    TERMS = 2
    OUTPUT_GRADIENT = 3


def run_general(plan: Plan, tensors: Sequence[Array]) -> None:
    """`tensors` are the input, the input gradient (or the input again) and the output."""
    outer = plan.sweeps[0].outer
    step = max(1, _SLAB_ELEMENTS // (plan.size // outer))
    if step >= outer:
        _GeneralPath(plan, tensors).run()
        return
    first_windowed = next(at for at, axis in enumerate(plan.axes) if axis.window > 1)
    for start in range(0, outer, step):
        slab = [tensor.reshape(outer, -1)[start : start + step] for tensor in tensors]
        leading = (*[Axis(1)] * (first_windowed - 1), Axis(len(slab[0])))
        _GeneralPath(plan._replace(axes=leading + plan.axes[first_windowed:]), slab).run()


class _GeneralPath:
    def __init__(self, plan: Plan, tensors: Sequence[Array]) -> None:
        self.plan = plan
        self.tensors = tensors
        self.real = np.dtype(np.float64 if plan.needs_float64 or plan.gradient else np.float32)
        self.leads = cupy.empty(plan.size if plan.gradient else 0, self.real)

    def run(self) -> None:
        sweeps = self.plan.sweeps
        if self.plan.gradient:
            terms = self._sweep_all(self.tensors[0], sweeps, Stage.TERMS)
            self._sweep_all(terms, [sweep.mirrored() for sweep in sweeps], Stage.OUTPUT_GRADIENT)
        else:
            self._sweep_all(self.tensors[0], sweeps, Stage.OUTPUT)

    def _sweep_all(self, source: Array, sweeps: Sequence[Sweep], stage: Stage) -> Array:
        resident = self._resident_count(sweeps)
        steps = [partial(self._sweep, sweep) for sweep in sweeps[: len(sweeps) - resident]]
        if resident:
            steps.insert(0, partial(self._sweep_resident, sweeps[-resident:]))
        for step in steps[:-1]:
            source = step(source, Stage.KEEP)
        return steps[-1](source, stage)

    def _resident_count(self, sweeps: Sequence[Sweep]) -> int:
        """How many of the last sweeps can be done in shared memory: 0, 1 or 2."""
        capacity = _SHARED_BYTES // 2 // self.real.itemsize
        across = sweeps[-1]
        pitch = across.length | 1
        if across.inner > 1 or pitch > capacity or min(across.window, pitch) > _MAX_SERIAL_SUM:
            return 0
        if len(sweeps) > 1 and sweeps[-2].inner == across.length:
            return 2 if sweeps[-2].length * pitch <= capacity else 1
        return 1

    def _sweep_resident(self, sweeps: Sequence[Sweep], source: Array, stage: Stage) -> Array:
        across = sweeps[-1]
        down = sweeps[0] if len(sweeps) == 2 else Axis(1)
        row_bytes = 2 * (across.length | 1) * self.real.itemsize
        block_rows = max(1, _SHARED_BYTES // 2 // (row_bytes * down.length)) * down.length
        sums, finish = self._sink(self.plan.size, stage)
        sizes = [across.outer, block_rows]
        sizes += [
            size for each in (across, down) for size in (each.length, each.behind, each.ahead)
        ]
        variant = self._variant(source)
        kernel(variant, "resident")(
            (ceil_div(across.outer, block_rows),),
            (variant.threads,),
            (source, *finish, *map(np.int64, sizes)),
            shared_mem=block_rows * row_bytes,
        )
        return sums

    def _sweep(self, sweep: Sweep, source: Array, stage: Stage) -> Array:
        outer, length, inner, behind, _ = sweep
        variant = self._variant(source)
        sums, finish = self._sink(outer * length * inner, stage)
        groups = ceil_div(length, variant.rows)
        threads = outer * groups * inner
        sizes = (length, divisor(groups), divisor(inner), behind, sweep.window)
        if sweep.window <= 2 * variant.rows:
            _launch(variant, "short_windows", (source, *finish), threads, sizes)
            return sums
        chunks = ceil_div(length + behind, variant.rows)
        totals = cupy.empty(outer * chunks * inner, self.real)
        total_sizes = (length, divisor(chunks), divisor(inner), behind)
        _launch(variant, "chunk_totals", (source, totals), totals.size, total_sizes)
        core_reach = min(sweep.window // variant.rows - 2, chunks - 1)
        cores = self._sweep(Sweep(outer, chunks, inner, 0, core_reach), totals, Stage.KEEP)
        _launch(variant, "long_windows", (source, cores, *finish), threads, (*sizes, chunks))
        return sums

    def _variant(self, source: Array) -> Variant:
        plan = self.plan
        return variants.general(
            plan.data_type, plan.gradient, plan.needs_float64, source is self.tensors[0]
        )

    def _sink(self, size: int, stage: Stage) -> tuple[Array, tuple[Any, Any]]:
        """The array for the sums that a stage keeps, and the arguments that finish a sum."""
        sums = cupy.empty(size if stage in (Stage.KEEP, Stage.TERMS) else 0, self.real)
        pointers = (array.data.ptr for array in (*self.tensors, sums, self.leads))
        return sums, (by_value("<5Qq", *pointers, stage), coefficients(self.plan))


def _launch(
    variant: Variant, name: str, operands: tuple[Any, ...], threads: int, sizes: tuple[Any, ...]
) -> None:
    scalars = (np.int64(size) if isinstance(size, int) else size for size in (threads, *sizes))
    blocks = ceil_div(threads, variant.threads)
    kernel(variant, name)((blocks,), (variant.threads,), (*operands, *scalars))

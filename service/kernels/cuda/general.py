"""The general path: any plan, as one window sum after another through scratch memory."""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import cupy
import numpy as np

from service.kernels.cuda import variants
from service.kernels.cuda.arguments import by_value, ceil_div, coefficients, divisor, in_float64
from service.kernels.cuda.launches import general_precisions
from service.kernels.cuda.programs import kernel
from service.kernels.cuda.variants import GENERAL_ROWS
from service.kernels.plan import Axis, Plan, Sweep
from service.spec.arrays import Array

# The general path works on about this many elements at a time, which bounds its scratch.
_SLAB_ELEMENTS = 1 << 27
_SHARED_BYTES = 48 << 10  # what every GPU gives a block
_MAX_SERIAL_SUM = 1024  # longer sums would leave too few threads at work
_MAX_REPEAT_BLOCKS = 1 << 10  # keeps the float64 rerun cheap when it has nothing to do


class Stage(IntEnum):
    """What a kernel does with a finished sum. This must match `Stage` in general.cu."""

    KEEP = 0
    OUTPUT = 1
    TERMS = 2


def run_general(plan: Plan, tensors: Sequence[Array]) -> None:
    """Queue a plan's passes. `tensors` are x, g (or x again) and the output."""
    outer = plan.sweeps[0].outer
    step = max(1, _SLAB_ELEMENTS // (plan.size // outer))
    if step >= outer:
        _run_slab(plan, tensors)
        return
    first_windowed = next(at for at, axis in enumerate(plan.axes) if axis.window > 1)
    for start in range(0, outer, step):
        slab = [tensor.reshape(outer, -1)[start : start + step] for tensor in tensors]
        leading = (*[Axis(1)] * (first_windowed - 1), Axis(len(slab[0])))
        _run_slab(plan._replace(axes=leading + plan.axes[first_windowed:]), slab)


def _run_slab(plan: Plan, tensors: Sequence[Array]) -> None:
    """Compute in float32 where that is allowed, and again in float64 if the data need it."""
    out_of_range = cupy.zeros(0 if in_float64(plan) else 1, np.int32)
    for float64 in general_precisions(plan):
        _GeneralPath(plan, tensors, float64, out_of_range).run()


class _GeneralPath:
    def __init__(
        self, plan: Plan, tensors: Sequence[Array], float64: bool, out_of_range: Array
    ) -> None:
        self.plan = plan
        self.tensors = tensors
        self.float64 = float64
        self.flag_address = out_of_range.data.ptr if out_of_range.size else 0
        self.real = np.dtype(np.float64 if float64 else np.float32)
        self.leads = cupy.empty(plan.size if plan.gradient else 0, self.real)

    def run(self) -> None:
        sweeps = self.plan.sweeps
        if self.plan.gradient:
            terms = self._sweep_all(self.tensors[0], sweeps, Stage.TERMS)
            self._sweep_all(terms, [sweep.mirrored() for sweep in sweeps], Stage.OUTPUT)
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
        blocks = ceil_div(across.outer, block_rows)
        self._launch("resident", blocks, source, (*finish, *sizes), block_rows * row_bytes)
        return sums

    def _sweep(self, sweep: Sweep, source: Array, stage: Stage) -> Array:
        outer, length, inner, behind, _ = sweep
        sums, finish = self._sink(outer * length * inner, stage)
        groups = ceil_div(length, GENERAL_ROWS)
        threads = outer * groups * inner
        sizes = (length, divisor(groups), divisor(inner), behind, sweep.window)
        if sweep.window <= 2 * GENERAL_ROWS:
            self._launch("short_windows", threads, source, (*finish, *sizes))
            return sums
        chunks = ceil_div(length + behind, GENERAL_ROWS)
        totals = cupy.empty(outer * chunks * inner, self.real)
        total_sizes = (length, divisor(chunks), divisor(inner), behind)
        self._launch("chunk_totals", totals.size, source, (totals, *total_sizes))
        core_reach = min(sweep.window // GENERAL_ROWS - 2, chunks - 1)
        cores = self._sweep(Sweep(outer, chunks, inner, 0, core_reach), totals, Stage.KEEP)
        self._launch("long_windows", threads, source, (cores, *finish, *sizes, chunks))
        return sums

    def _sink(self, size: int, stage: Stage) -> tuple[Array, tuple[Any, Any]]:
        """Allocate the array for a stage's sums. Returns it, and the Sink and Coefficients."""
        sums = cupy.empty(size if stage in (Stage.KEEP, Stage.TERMS) else 0, self.real)
        pointers = (array.data.ptr for array in (*self.tensors, sums, self.leads))
        return sums, (by_value("<5Qq", *pointers, stage), coefficients(self.plan))

    def _launch(
        self, name: str, items: int, source: Array, rest: Sequence[Any], shared_bytes: int = 0
    ) -> None:
        """Launch a kernel on `items` threads, or on that many blocks if it has shared memory."""
        plan, squares = self.plan, source is self.tensors[0]
        variant = variants.general(plan.data_type, plan.gradient, self.float64, squares)
        blocks = items if shared_bytes else ceil_div(items, variant.threads)
        repeats = self.float64 and self.flag_address
        grid = (min(blocks, _MAX_REPEAT_BLOCKS) if repeats else blocks,)
        typed = (np.int64(each) if isinstance(each, int) else each for each in rest)
        arguments = (by_value("<qQ", items, self.flag_address), source, *typed)
        kernel(variant, name)(grid, (variant.threads,), arguments, shared_mem=shared_bytes)

"""Runs a plan on dense device arrays, on the current stream."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import cupy
import numpy as np

from service.arrays import Array
from service.kernels.cuda import variants
from service.kernels.cuda.launches import by_value, ceil_div, coefficients, divisor, fused_launch
from service.kernels.cuda.variants import COMPILE_OPTIONS, Variant
from service.kernels.plan import Axis, Plan, Sweep

# The general path works on about this many elements at a time, which bounds its scratch.
_SLAB_ELEMENTS = 1 << 27


class Stage(IntEnum):
    """As in sweeps.cu."""

    KEEP = 0
    OUTPUT = 1
    TERMS = 2
    OUTPUT_GRADIENT = 3


@cache
def kernel(variant: Variant, name: str) -> Any:
    return cupy.RawKernel(variant.source(), name, options=COMPILE_OPTIONS)


def run_on_device(plan: Plan, inputs: Sequence[Array], out: Array) -> None:
    tensors = (inputs[0], inputs[-1], out)
    launch = fused_launch(plan, all(tensor.data.ptr % 16 == 0 for tensor in tensors))
    if launch:
        variant = launch.variant
        arguments = (*tensors, coefficients(plan), *launch.arguments)
        kernel(variant, variant.file)((launch.blocks,), (variant.threads,), arguments)
        return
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
        self.real = np.float64 if plan.wide or plan.gradient else np.float32
        self.leads = cupy.empty(plan.size if plan.gradient else 0, self.real)

    def run(self) -> None:
        # The contiguous axis goes first: its pass is the least efficient, and stays the simplest.
        sweeps = self.plan.sweeps[::-1]
        if self.plan.gradient:
            terms = self._sweep_all(self.tensors[0], sweeps, Stage.TERMS)
            self._sweep_all(terms, [sweep.mirrored() for sweep in sweeps], Stage.OUTPUT_GRADIENT)
        else:
            self._sweep_all(self.tensors[0], sweeps, Stage.OUTPUT)

    def _sweep_all(self, source: Array, sweeps: Sequence[Sweep], stage: Stage) -> Array:
        for sweep in sweeps[:-1]:
            source = self._sweep(source, sweep, Stage.KEEP)
        return self._sweep(source, sweeps[-1], stage)

    def _sweep(self, source: Array, sweep: Sweep, stage: Stage) -> Array:
        plan = self.plan
        outer, length, inner, behind, ahead = sweep
        variant = variants.sweeps(plan.half, plan.gradient, plan.wide, source is self.tensors[0])
        size = outer * length * inner
        sums = cupy.empty(size if stage in (Stage.KEEP, Stage.TERMS) else 0, self.real)
        pointers = (array.data.ptr for array in (*self.tensors, sums, self.leads))
        finish = (by_value("<5Qq", *pointers, stage), coefficients(plan))
        if sweep.window <= 2 * variant.rows:
            sizes = (divisor(length), divisor(inner), behind, ahead)
            _launch(variant, "short_windows", (source, *finish), size, sizes)
            return sums
        chunks = ceil_div(length + behind, variant.rows)
        totals = cupy.empty(outer * chunks * inner, self.real)
        sizes = (length, divisor(chunks), divisor(inner), behind)
        _launch(variant, "chunk_totals", (source, totals), totals.size, sizes)
        core_reach = min(sweep.window // variant.rows - 2, chunks - 1)
        cores = self._sweep(totals, Sweep(outer, chunks, inner, 0, core_reach), Stage.KEEP)
        groups = ceil_div(length, variant.rows)
        long_sizes = (length, divisor(groups), divisor(inner), chunks, behind, sweep.window)
        threads = outer * groups * inner
        _launch(variant, "long_windows", (source, cores, *finish), threads, long_sizes)
        return sums


def _launch(
    variant: Variant, name: str, operands: tuple[Any, ...], threads: int, sizes: tuple[Any, ...]
) -> None:
    scalars = (np.int64(size) if isinstance(size, int) else size for size in (threads, *sizes))
    blocks = ceil_div(threads, variant.threads)
    kernel(variant, name)((blocks,), (variant.threads,), (*operands, *scalars))

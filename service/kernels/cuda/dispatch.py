"""Runs a plan on dense device arrays, on the current stream."""

from collections.abc import Sequence

from service.kernels.cuda.compiler import kernel
from service.kernels.cuda.general import run_general
from service.kernels.cuda.launches import coefficients, fused_launch
from service.kernels.plan import Plan
from service.spec.arrays import Array


def run_on_device(plan: Plan, inputs: Sequence[Array], out: Array) -> None:
    tensors = (inputs[0], inputs[-1], out)
    launch = fused_launch(plan, all(tensor.data.ptr % 16 == 0 for tensor in tensors))
    if launch:
        variant = launch.variant
        arguments = (*tensors, coefficients(plan), *launch.arguments)
        kernel(variant, variant.file)(launch.grid, (variant.threads,), arguments)
    else:
        run_general(plan, tensors)

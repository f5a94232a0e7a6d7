"""Runs a plan on dense device memory: by one prepared launch, or else by the general path."""

from collections.abc import Sequence
from functools import lru_cache

import cupy

from service.kernels.cuda import driver
from service.kernels.cuda.arguments import coefficients
from service.kernels.cuda.general import run_general
from service.kernels.cuda.launches import fused_launch
from service.kernels.cuda.prepared import PreparedLaunch
from service.kernels.cuda.programs import kernel
from service.kernels.plan import Plan
from service.spec.arrays import Array

ALIGNMENT = 16  # bytes: the fastest kernels need every tensor to start on a multiple of it


def run_on_device(plan: Plan, inputs: Sequence[Array], out: Array) -> None:
    """Queue the work on CuPy's current stream."""
    x, g, result = inputs[0].data.ptr, inputs[-1].data.ptr, out.data.ptr
    if launch := prepare(plan, out.data.device_id, (x | g | result) % ALIGNMENT == 0):
        launch(x, g, result, cupy.cuda.get_current_stream().ptr)
    else:
        run_general(plan, (inputs[0], inputs[-1], out))


@lru_cache(maxsize=512)
def prepare(plan: Plan, device: int, aligned: bool) -> PreparedLaunch | None:
    """Load the plan's fused kernel on a GPU. None if the plan needs the general path."""
    launch = fused_launch(plan, aligned)
    if launch is None:
        return None
    variant = launch.variant
    with driver.on_device(device):
        function = kernel(variant, variant.file).kernel
    constants = [each.tobytes() for each in (coefficients(plan), *launch.arguments)]
    return PreparedLaunch(function, device, launch.grid, variant.threads, constants)

"""Runs a plan on dense device memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from service.kernels.cuda.arguments import coefficients
from service.kernels.cuda.compiler import kernel
from service.kernels.cuda.general import run_general
from service.kernels.cuda.launches import fused_launch
from service.kernels.plan import Plan
from service.spec.arrays import Array


class _ReadyLaunch(NamedTuple):
    """All of a launch but the tensors and the stream. CuPy loads the kernel once on each GPU."""

    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Any, ...]


def run_on_device(plan: Plan, inputs: Sequence[Array], out: Array) -> None:
    """Queue the work on CuPy's current stream."""
    x, g = inputs[0], inputs[-1]
    if not run_fused(plan, x.data.ptr, g.data.ptr, out.data.ptr):
        run_general(plan, (x, g, out))


def run_fused(plan: Plan, x: int, g: int, out: int, stream: Any = None) -> bool:
    """Launch one kernel on these addresses, or return False if the plan needs the general path."""
    ready = _ready_launch(plan, (x | g | out) % 16 == 0)
    if ready:
        ready.kernel(ready.grid, ready.block, (x, g, out, *ready.arguments), stream=stream)
    return ready is not None


@lru_cache(maxsize=512)
def _ready_launch(plan: Plan, aligned: bool) -> _ReadyLaunch | None:
    launch = fused_launch(plan, aligned)
    if launch is None:
        return None
    variant, arguments = launch.variant, (coefficients(plan), *launch.arguments)
    return _ReadyLaunch(kernel(variant, variant.file), launch.grid, (variant.threads,), arguments)

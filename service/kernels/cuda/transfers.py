"""Moves host arrays to the GPU and back, around the kernels."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from service.kernels.cuda.dispatch import run_on_device
from service.kernels.plan import Axis, Plan
from service.spec.arrays import Array, is_dense

_MAX_PARTS = 4
_MIN_PART_BYTES = 2 << 20  # for a smaller part, the extra calls cost more than the overlap saves

_thread = threading.local()


def own_stream(number: int = 0) -> Any:
    """One of this thread's own streams, so that a request's transfer overlaps another's work."""
    streams, key = vars(_thread), f"{runtime.getDevice()}/{number}"
    if key not in streams:
        streams[key] = cupy.cuda.Stream(non_blocking=True)
    return streams[key]


@lru_cache(maxsize=512)
def parts_of(plan: Plan) -> tuple[Plan, ...]:
    """The plan cut along its outermost axis, if no window runs along that one."""
    at = next((at for at, axis in enumerate(plan.axes) if axis.length > 1), 0)
    outer = plan.axes[at]
    count = min(_MAX_PARTS, outer.length, plan.size * plan.data_type.itemsize // _MIN_PART_BYTES)
    if outer.window > 1 or count < 2:
        return (plan,)
    lengths = [(outer.length + part) // count for part in range(count)]
    before, after = plan.axes[:at], plan.axes[at + 1 :]
    return tuple(plan._replace(axes=(*before, Axis(length), *after)) for length in lengths)


def run_from_host(plan: Plan, inputs: Sequence[Array], out: Array) -> None:
    """Upload, compute and download in parts, each on a stream, so that the copies overlap."""
    addresses, start = [array.ctypes.data for array in (*inputs, out)], 0
    with ExitStack() as finish:
        for number, part in enumerate(parts_of(plan)):
            with own_stream(number) as stream:
                *sources, result = arrays = [cupy.empty(part.shape, out.dtype) for _ in addresses]
                # Wait for the copies even after a failure, because the host memory gets reused.
                finish.callback(_wait, stream, arrays)
                for source, address in zip(sources, addresses, strict=False):
                    source.data.copy_from_host_async(address + start, source.nbytes, stream)
                run_on_device(part, sources, result)
                result.data.copy_to_host_async(addresses[-1] + start, result.nbytes, stream)
                start += result.nbytes


def _wait(stream: Any, _kept_alive: object) -> None:
    stream.synchronize()


def upload(array: Array) -> Array:
    """Copy a host array to the GPU. cupy.asarray would use CuPy's unlimited pinned pool."""
    if not isinstance(array, np.ndarray):
        return array
    result = cupy.empty(array.shape, array.dtype)
    result.set(np.ascontiguousarray(array))
    return result


def download(result: Array, out: Array) -> None:
    if is_dense(out):
        result.get(out=out)
    else:
        out[...] = result.get()

"""Calls on callers' GPU arrays, queued on the device and stream that their library is using."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import cupy
from cupy.cuda import runtime

from service.errors import InvalidTensorError
from service.kernels.backend import dense_plan
from service.kernels.cuda.backend import translated_errors
from service.kernels.cuda.dispatch import run_fused
from service.kernels.cuda.libraries import CUPY, Geometry, Library, library_of
from service.kernels.plan import Plan
from service.kernels.registry import choose
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.data_types import ALL_TYPES
from service.spec.layouts import Layout, from_nchw
from service.spec.parameters import Parameters


def compute(
    inputs: Sequence[Array], out: Array | None, parameters: Parameters, layout: Layout
) -> Array:
    library = library_of(inputs[0])
    result = _launch_directly(library, inputs, out, parameters, layout) if library else None
    if result is None:
        result = _compute_on_views(library or CUPY, inputs, out, parameters, layout)
    return result


def _launch_directly(
    library: Library,
    inputs: Sequence[Array],
    out: Array | None,
    parameters: Parameters,
    layout: Layout,
) -> Array | None:
    """The cheap call: one kernel on dense arrays that are all alike. None for any other call."""
    x, g = inputs[0], inputs[-1]
    geometry = library.geometry(x)
    if geometry is None or geometry[0] != runtime.getDevice():
        return None
    if g is not x and library.geometry(g) != geometry:
        return None
    planned = _plan(library, geometry, parameters, layout, len(inputs) == 2)
    if planned is None:
        return None
    plan, size = planned
    x_address, g_address = library.address(x), library.address(g)
    if out is None:
        result = library.empty_like(x)
        address = library.address(result)
    elif library.geometry(out) == geometry:
        result, address = out, library.address(out)
        if abs(address - x_address) < size or abs(address - g_address) < size:
            return None
        arrays.mark_changed(out)
    else:
        return None
    try:
        launched = run_fused(plan, x_address, g_address, address, library.stream(geometry[0]))
    except Exception:
        with translated_errors():  # entered only now, since entering it takes a microsecond
            raise
    return result if launched else None


@lru_cache(maxsize=512)
def _plan(
    library: Library, geometry: Geometry, parameters: Parameters, layout: Layout, gradient: bool
) -> tuple[Plan, int] | None:
    """The plan for arrays of this geometry and their size in bytes, if they are dense."""
    _, dtype, shape, strides = geometry
    data_type = library.data_types.get(dtype)
    if data_type is None:
        return None
    if not library.counts_strides_in_bytes:
        strides = tuple(step * data_type.itemsize for step in strides)
    plan = dense_plan(parameters, layout, data_type, shape, strides, gradient)
    return (plan, plan.size * data_type.itemsize) if plan else None


def _compute_on_views(
    library: Library,
    inputs: Sequence[Array],
    out: Array | None,
    parameters: Parameters,
    layout: Layout,
) -> Array:
    """The call that checks its arrays, and takes any strides, any plan and any library."""
    device = inputs[0].__dlpack_device__()[1]
    given = inputs if out is None else [*inputs, out]
    others = {library_of(each) for each in given} - {library}
    with cupy.cuda.Device(device):
        if out is None and library_of(inputs[0]):
            out = library.empty_like(inputs[0])
        streams = {each: each.stream(device) for each in others if each}
        with library.stream(device) as stream, cupy.cuda.using_allocator(library.allocator(device)):
            view = partial(_view, streams)
            *sources, result = arrays.operands(inputs, out, layout, view, ALL_TYPES)
            try:
                choose("cuda").backend.compute(parameters, sources, result)
            finally:
                # Another library knows nothing of this stream, and may reuse its memory at once.
                if others:
                    stream.synchronize()
    return from_nchw(result, layout) if out is None else out


def _view(other_streams: dict[Library, Any], name: str, array: Array) -> Array:
    if not arrays.is_on_gpu(array) or array.__dlpack_device__()[1] != runtime.getDevice():
        raise InvalidTensorError(f"{name}: expected an array on the same GPU as the input")
    if library := library_of(array):
        view = library.view(name, array)
        if library in other_streams:
            other_streams[library].synchronize()
        return view
    try:
        return cupy.from_dlpack(array)
    except (TypeError, ValueError, BufferError) as error:
        raise InvalidTensorError(f"{name}: expected a dense array of floats: {error}") from None

"""Computes on a caller's GPU arrays, on the device and stream that their library is using."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import cupy
from cupy.cuda import runtime

from service.errors import InvalidTensorError
from service.kernels.backend import dense_plan
from service.kernels.cuda import driver
from service.kernels.cuda.backend import translated_errors
from service.kernels.cuda.dispatch import ALIGNMENT, prepare
from service.kernels.cuda.libraries import CUPY, Geometry, Library, library_of
from service.kernels.cuda.prepared import PreparedLaunch
from service.kernels.registry import choose
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.data_types import ALL_TYPES
from service.spec.layouts import Layout, depth_of, from_nchw
from service.spec.parameters import Parameters


def compute(
    inputs: Sequence[Array], out: Array | None, parameters: Parameters, layout: Layout
) -> Array:
    result = launch_directly(inputs, out, parameters, layout)
    return _compute_on_views(inputs, out, parameters, layout) if result is None else result


def launch_directly(
    inputs: Sequence[Array], out: Array | None, parameters: Parameters, layout: Layout
) -> Array | None:
    """The fast path: one kernel on dense arrays of one type, shape and strides. Otherwise None."""
    x, g = inputs[0], inputs[-1]
    library = library_of(type(x))
    if library is None or (geometry := library.geometry(x)) is None:
        return None
    if g is not x and library.geometry(g) != geometry:
        return None
    if out is not None and library.geometry(out) != geometry:
        return None
    result = library.empty_like(x) if out is None else out
    x_at, result_at = library.address(x), library.address(result)
    g_at = x_at if g is x else library.address(g)
    aligned = (x_at | g_at | result_at) % ALIGNMENT == 0
    launch = _launch_for(library, geometry, parameters, layout, len(inputs) == 2, aligned)
    if launch is None:
        return None
    if out is not None:
        if abs(result_at - x_at) < x.nbytes or abs(result_at - g_at) < x.nbytes:
            return None
        arrays.mark_changed(out)
    try:
        launch(x_at, g_at, result_at, library.stream_handle(geometry[0]))
    except driver.DriverError:
        # These contexts are too slow to enter on every call, so enter them only after a failure.
        with driver.on_device(geometry[0]), translated_errors():
            raise
    return result


@lru_cache(maxsize=512)
def _launch_for(
    library: Library,
    geometry: Geometry,
    parameters: Parameters,
    layout: Layout,
    gradient: bool,
    aligned: bool,
) -> PreparedLaunch | None:
    """The launch for arrays of this geometry. None if they have gaps or need the general path."""
    device, dtype, shape, strides = geometry
    data_type = library.data_types.get(dtype)
    if data_type is None:
        return None
    if not library.counts_strides_in_bytes:
        strides = tuple(step * data_type.itemsize for step in strides)
    plan = dense_plan(parameters, layout, (data_type.dtype, shape, strides), gradient)
    with driver.on_device(device), translated_errors():
        return plan and prepare(plan, device, aligned)


def _compute_on_views(
    inputs: Sequence[Array], out: Array | None, parameters: Parameters, layout: Layout
) -> Array:
    """The slow path. It validates the arrays, and handles any strides, plan and array library."""
    library = library_of(type(inputs[0])) or CUPY
    device = inputs[0].__dlpack_device__()[1]
    given = inputs if out is None else [*inputs, out]
    others = {library_of(type(each)) for each in given} - {library}
    with driver.on_device(device):
        if out is None and library is not CUPY:  # `operands` would make a CuPy array
            out = library.empty_like(inputs[0])
        streams = {each: each.stream(device) for each in others if each}
        with library.stream(device) as stream, cupy.cuda.using_allocator(library.allocator(device)):
            view = partial(_view, streams)
            *sources, result = arrays.operands(inputs, out, layout, view, ALL_TYPES)
            sources = sources if out is None else arrays.copy_if_overlapping(result, sources)
            try:
                choose("cuda").backend.compute(parameters, sources, result)
            finally:
                # Another library knows nothing of this stream, and may reuse its memory at once.
                if others:
                    stream.synchronize()
    if out is not None:
        return out
    # A DLPack array need not have a `shape`, so read it only if the layout has a depth.
    return from_nchw(result, layout, depth_of(inputs[0].shape, layout) if "D" in layout else 1)


def _view(other_streams: dict[Library, Any], name: str, array: Array) -> Array:
    if not arrays.is_on_gpu(array) or array.__dlpack_device__()[1] != runtime.getDevice():
        raise InvalidTensorError(f"{name}: expected an array on the same GPU as the input")
    if library := library_of(type(array)):
        view = library.view(name, array)
        if library in other_streams:
            other_streams[library].synchronize()
        return view
    try:
        return cupy.from_dlpack(array)
    except (TypeError, ValueError, BufferError) as error:
        raise InvalidTensorError(f"{name}: expected a dense array of floats: {error}") from None

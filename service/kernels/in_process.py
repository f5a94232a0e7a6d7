"""Sends a call to a CPU or a GPU back end, depending on where its arrays are."""

from collections.abc import Sequence
from contextlib import ExitStack
from operator import attrgetter
from types import ModuleType

import numpy as np

from service.errors import InvalidTensorError
from service.kernels.backend import dense_plan
from service.kernels.cuda import driver
from service.kernels.registry import CPU_BACKENDS, choose
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.data_types import ALL_TYPES
from service.spec.layouts import Layout
from service.spec.parameters import Parameters

_geometry = attrgetter("dtype", "shape", "strides")
_interop_by_name: dict[str, ModuleType] = {}


def compute(
    inputs: Sequence[Array],
    out: Array | None,
    parameters: Parameters,
    layout: Layout,
    backend_name: str = "auto",
) -> Array:
    """Compute outside autograd. Two inputs mean the gradient."""
    x = inputs[0]
    if arrays.is_on_gpu(x):
        return load_interop(backend_name, x).compute(inputs, out, parameters, layout)
    if (result := _run_directly(inputs, out, parameters, layout, backend_name)) is not None:
        return result
    backend = choose(backend_name, CPU_BACKENDS).backend
    *sources, result = arrays.operands(inputs, out, layout, arrays.host_view, ALL_TYPES)
    sources = sources if out is None else arrays.copy_if_overlapping(result, sources)
    backend.compute(parameters, sources, result)
    return arrays.to_callers_format(x, result, layout) if out is None else out


def _run_directly(
    inputs: Sequence[Array],
    out: Array | None,
    parameters: Parameters,
    layout: Layout,
    backend_name: str,
) -> Array | None:
    """The fast path, for dense NumPy arrays of one type, shape and strides. Otherwise None."""
    x = inputs[0]
    for each in inputs if out is None else (*inputs, out):
        if type(each) is not np.ndarray or not (each.flags.aligned and each.dtype.isnative):
            return None
        if each is not x and _geometry(each) != _geometry(x):
            return None
    plan = dense_plan(parameters, layout, _geometry(x), len(inputs) == 2)
    if plan is None:
        return None
    if out is None:
        out = np.empty_like(x)
    elif not out.flags.writeable or any(arrays.may_overlap(each, out) for each in inputs):
        return None
    sources = [each.ravel("K") for each in inputs]  # views, since the arrays are dense
    choose(backend_name, CPU_BACKENDS).backend.run(plan, sources, out.ravel("K"))
    return out


def load_interop(backend_name: str, array: Array) -> ModuleType:
    """Return `interop`, once the CUDA back end has passed its self-test on `array`'s GPU.

    Raises BackendUnavailableError with the reason if CUDA cannot run.
    """
    if backend_name in _interop_by_name:
        return _interop_by_name[backend_name]
    if backend_name in CPU_BACKENDS:
        raise InvalidTensorError(
            f"input: the {backend_name} back end needs host memory, found a GPU array"
        )
    with ExitStack() as stack:
        if driver.has_gpu():
            # The self-test waits for its work, and the caller may be capturing a CUDA graph.
            stack.enter_context(driver.outside_capture())
            stack.enter_context(driver.on_device(array.__dlpack_device__()[1]))
        choose(backend_name, ("cuda",))
    from service.kernels import interop

    _interop_by_name[backend_name] = interop
    return interop

"""Local Response Normalization in process. The server runs the same kernels."""

from collections.abc import Callable, Sequence
from typing import Unpack

from service.errors import InvalidTensorError
from service.kernels.backend import Backend
from service.kernels.registry import CPU_BACKENDS, BackendName, choose
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.layouts import Layout
from service.spec.parameters import Options, Parameters, from_arguments

__all__ = ["lrn", "lrn_grad"]


def lrn(
    x: Array,
    local_size: int,
    *,
    backend: BackendName = "auto",
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """Return x / (bias + alpha / local_size * sum of x^2 over the local region) ** beta.

    `x` is a 4-D float32 or float16 NumPy array, CuPy array or PyTorch tensor with any strides.
    The result is of the same kind, on the same device, and outside autograd. `out` may be `x`.

    The options and their defaults are alpha=0.0001, beta=0.75, bias=1, cross_channel=True,
    even_window="AHEAD", cross_channel_region="CHANNELS" and layout="NCHW".
    With backend="auto", the work is done where the data already is.
    """
    return _call([x], out, backend, *from_arguments(local_size, options))


def lrn_grad(
    x: Array,
    g: Array,
    local_size: int,
    *,
    backend: BackendName = "auto",
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """Return the gradient with respect to `x`, given the gradient `g` of `lrn`'s result."""
    return _call([x, g], out, backend, *from_arguments(local_size, options))


def _call(
    inputs: Sequence[Array], out: Array | None, name: str, parameters: Parameters, layout: Layout
) -> Array:
    def compute(backend: Backend, view: Callable[[str, Array], Array]) -> Array:
        *sources, result = arrays.operands(inputs, out, layout, view)
        backend.compute(parameters, sources, result)
        return arrays.returned_like(inputs[0], result, layout) if out is None else out

    if not arrays.is_on_gpu(inputs[0]):
        return compute(choose(name, CPU_BACKENDS).backend, arrays.host_view)
    if name in CPU_BACKENDS:
        raise InvalidTensorError(f"input: the {name} back end needs host memory, found a GPU array")
    backend = choose(name, ("cuda",)).backend
    from service.kernels.cuda import interop

    with interop.callers_stream(inputs[0]):
        if out is None and arrays.is_torch(inputs[0]):
            # PyTorch's allocator then knows the memory, and the streams that use it.
            out = interop.empty_like_tensor(inputs[0])
        return compute(backend, interop.device_view)

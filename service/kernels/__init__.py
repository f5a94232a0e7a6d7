"""Local Response Normalization in process. The server runs the same kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from service.kernels import calls
from service.kernels.registry import BackendName
from service.spec.arrays import Array
from service.spec.parameters import Options, from_arguments_cached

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

    `x` is a float32, float16 or bfloat16 NumPy array, CuPy array or PyTorch tensor with any
    strides. The result is of the same kind and on the same device. `out` may be `x`.
    The call is outside autograd; `service.torch` has the differentiable one.

    The options and their defaults are alpha=0.0001, beta=0.75, bias=1, cross_channel=True,
    even_window="AHEAD", cross_channel_region="CHANNELS" and layout="NCHW".
    With backend="auto", the work is done where the data already is.
    """
    return _call([x], out, backend, local_size, options)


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
    return _call([x, g], out, backend, local_size, options)


def _call(
    inputs: Sequence[Array],
    out: Array | None,
    backend: str,
    local_size: int,
    options: Mapping[str, Any],
) -> Array:
    if calls.pytorch_intercepts(inputs):
        from service.kernels.pytorch import traced

        return traced.call(inputs, out, backend, local_size, options)
    if calls.cuts_a_gradient(inputs, out):
        calls.warn_of_cut_gradient()
    return calls.compute(inputs, out, *from_arguments_cached(local_size, options), backend)

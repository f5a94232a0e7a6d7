"""Local Response Normalization in process. The server runs the same kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from service.kernels import in_process, pytorch
from service.kernels.registry import BackendName
from service.spec.arrays import Array, ArrayT
from service.spec.parameters import Options, from_arguments_cached

__all__ = ["lrn", "lrn_grad"]


def lrn(
    x: ArrayT,
    local_size: int,
    *,
    backend: BackendName = "auto",
    out: Array | None = None,
    **options: Unpack[Options],
) -> ArrayT:
    """Return x / (bias + alpha / local_size * sum of x^2 over the local region) ** beta.

    `x` is a float32, float16 or bfloat16 NumPy array, CuPy array or PyTorch tensor with any
    strides. The result is of the same kind and on the same device. `out` may be `x`.
    On PyTorch tensors the call is differentiable, and `out` refuses one that needs a gradient.

    The options and their defaults are alpha=0.0001, beta=0.75, bias=1, cross_channel=True,
    even_window="AHEAD", cross_channel_region="CHANNELS" and layout="NCHW".
    With backend="auto", the work is done where the data already is.

    >>> lrn(np.float32([1, 2, 3]), 3, alpha=3, beta=1, layout="C").round(3)
    array([0.167, 0.133, 0.214], dtype=float32)
    """
    result: ArrayT = _call([x], out, backend, local_size, options)
    return result


def lrn_grad(
    x: ArrayT,
    g: Array,
    local_size: int,
    *,
    backend: BackendName = "auto",
    out: Array | None = None,
    **options: Unpack[Options],
) -> ArrayT:
    """Return the gradient with respect to `x`, given the gradient `g` of `lrn`'s result.

    `g` has the type and shape of `x`. The other arguments are those of `lrn`.

    >>> lrn_grad(np.float32([2]), np.float32([1]), 1, alpha=1, beta=1, layout="C").round(3)
    array([-0.12], dtype=float32)
    """
    result: ArrayT = _call([x, g], out, backend, local_size, options)
    return result


def _call(
    inputs: Sequence[Array],
    out: Array | None,
    backend: str,
    local_size: int,
    options: Mapping[str, Any],
) -> Array:
    if pytorch.is_loaded():
        import torch

        # torch.compile follows NumPy code too.
        if isinstance(inputs[0], torch.Tensor) or torch.compiler.is_dynamo_compiling():
            import service.kernels.pytorch.tensors as tensors  # cheaper than a `from` import

            return tensors.call(inputs, out, backend, local_size, options)
    return in_process.compute(inputs, out, *from_arguments_cached(local_size, options), backend)

"""Computes Local Response Normalization in this process. The server runs the same kernels.

To read the code, start with `plan`, which reduces any layout and region to sums along dense axes.
`backend` says what a back end must do with a plan, and `registry` lists the three: `cuda/`,
`numba/` and `numpy_backend`. `in_process`, `interop` and `pytorch/` pass a caller's arrays to them.

Comments in this package write D for the base of the power: Bias + Alpha / LocalSize * the sum of
squares. In a layout such as NCDHW, D is the depth instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar, Unpack, overload

from service.kernels import in_process, pytorch
from service.kernels.registry import BackendName
from service.spec.arrays import Array
from service.spec.parameters import Options, from_arguments_cached

__all__ = ["lrn", "lrn_grad"]


class _Tensor(Protocol):  # a PyTorch tensor, with no import of PyTorch
    def data_ptr(self) -> int: ...


class _Strided(Protocol):  # a NumPy or CuPy array
    @property
    def strides(self) -> tuple[int, ...]: ...


class _Keywords(Options, total=False):
    backend: BackendName
    out: Array | None


# For these inputs the result has the input's type. Any other input gives a NumPy or CuPy array.
_SameType = TypeVar("_SameType", bound=_Tensor | _Strided)


@overload
def lrn(x: _SameType, local_size: int, **keywords: Unpack[_Keywords]) -> _SameType: ...
@overload
def lrn(x: Array, local_size: int, **keywords: Unpack[_Keywords]) -> Array: ...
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
    On PyTorch tensors the call is differentiable, but tensors that need a gradient cannot be used
    with `out`.

    The options and their defaults are alpha=0.0001, beta=0.75, bias=1, cross_channel=True,
    even_window="AHEAD", cross_channel_region="CHANNELS" and layout="NCHW".
    With backend="auto", the work is done where the data already is.

    >>> lrn(np.float32([1, 2, 3]), 3, alpha=3, beta=1, layout="C").round(3)
    array([0.167, 0.133, 0.214], dtype=float32)
    """
    return _call([x], out, backend, local_size, options)


@overload
def lrn_grad(
    x: _SameType, g: Array, local_size: int, **keywords: Unpack[_Keywords]
) -> _SameType: ...
@overload
def lrn_grad(x: Array, g: Array, local_size: int, **keywords: Unpack[_Keywords]) -> Array: ...
def lrn_grad(
    x: Array,
    g: Array,
    local_size: int,
    *,
    backend: BackendName = "auto",
    out: Array | None = None,
    **options: Unpack[Options],
) -> Array:
    """Return the gradient with respect to `x`, given the gradient `g` of `lrn`'s result.

    `g` has the type and shape of `x`. The other arguments are those of `lrn`.

    >>> lrn_grad(np.float32([2]), np.float32([1]), 1, alpha=1, beta=1, layout="C").round(3)
    array([-0.12], dtype=float32)
    """
    return _call([x, g], out, backend, local_size, options)


def _call(
    inputs: Sequence[Array],
    out: Array | None,
    backend: str,
    local_size: int,
    options: Mapping[str, Any],
) -> Array:
    if hasattr(inputs[0], "__torch_function__") or pytorch.is_loaded():
        import torch

        # torch.compile also traces NumPy code, so NumPy arrays come this way while it compiles.
        if isinstance(inputs[0], torch.Tensor) or torch.compiler.is_dynamo_compiling():
            import service.kernels.pytorch.tensors as tensors  # cheaper than a `from` import

            return tensors.call(inputs, out, backend, local_size, options)
    return in_process.compute(inputs, out, *from_arguments_cached(local_size, options), backend)

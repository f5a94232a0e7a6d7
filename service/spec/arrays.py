"""The arrays that users hold (NumPy, CuPy, PyTorch), seen as N, C, H, W views with no copy."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from service.errors import InvalidTensorError
from service.spec.data_types import DIRECTML_TYPES, DataType, check_data_type
from service.spec.layouts import NCHW, Layout, as_nchw, check_shape, from_nchw

# A NumPy or CuPy array, or at the public surface a PyTorch tensor. They share no static type.
Array: TypeAlias = Any

INPUT_NAMES = ("input", "input_gradient")
_DLPACK_CUDA = (2, 13)  # device memory and managed memory


def is_torch(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_on_gpu(array: Array) -> bool:
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return False
    return array.__dlpack_device__()[0] in _DLPACK_CUDA


def host_view(name: str, array: Array) -> Array:
    if is_on_gpu(array):
        raise InvalidTensorError(
            f"{name}: expected an array in host memory, found one on the GPU; "
            "copy it with .cpu() or .get(), or give GPU arrays only to service.kernels"
        )
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidTensorError(f"{name}: a mask would be ignored; pass .filled(0) instead")
    try:
        return array.detach().resolve_neg().numpy() if is_torch(array) else np.asarray(array)
    except (TypeError, ValueError) as error:
        raise InvalidTensorError(f"{name}: expected a float32 or float16 array: {error}") from None


def check_tensor(
    name: str,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    layout: Layout = NCHW,
    types: Collection[DataType] = DIRECTML_TYPES,
) -> None:
    check_data_type(name, dtype, types)
    check_shape(name, shape, layout)


def check_alike(name: str, array: Array, first: Array, model: str = "the input") -> None:
    if array.shape != first.shape or array.dtype.char != first.dtype.char:
        raise InvalidTensorError(
            f"{name}: expected {first.dtype.name} {first.shape} like {model}, "
            f"found {array.dtype.name} {array.shape}"
        )


def operands(
    given: Sequence[Array], out: Array | None, layout: Layout, view: Callable[[str, Array], Array]
) -> list[Array]:
    """Check a call's arrays, make `out` if need be, and return the inputs and `out` as NCHW."""
    inputs = list(map(view, INPUT_NAMES, given))
    first = inputs[0]
    check_tensor("input", first.dtype, first.shape, layout)
    for gradient in inputs[1:]:
        check_alike("input_gradient", gradient, first)
    if out is None:
        out = _empty_like(first)
    else:
        if not hasattr(out, "__dlpack__"):
            raise InvalidTensorError(f"out: expected an array, found {type(out).__name__}")
        out = view("out", out)
        check_alike("out", out, first)
        if not getattr(out.flags, "writeable", True):
            raise InvalidTensorError("out: expected a writable array, found a read-only one")
        if any(size > 1 and not step for size, step in zip(out.shape, out.strides, strict=True)):
            raise InvalidTensorError("out: expected distinct elements, found a broadcast array")
        inputs = [each.copy("K") if np.may_share_memory(each, out) else each for each in inputs]
    return [as_nchw(each, layout) for each in (*inputs, out)]


def _empty_like(array: Array) -> Array:
    order: Any = "C" if 0 in array.strides else "K"
    return np.empty_like(array, dtype=array.dtype.newbyteorder("="), order=order)


def returned_like(original: Array, result: Array, layout: Layout) -> Array:
    """An NCHW result in the caller's axis order, and as a tensor if they gave one."""
    result = from_nchw(result, layout)
    return sys.modules["torch"].from_dlpack(result) if is_torch(original) else result


def memory_order(array: Array) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest."""
    if array.flags.c_contiguous:
        return (0, 1, 2, 3)
    return tuple(sorted(range(4), key=lambda axis: -abs(array.strides[axis])))


def is_dense(array: Array) -> bool:
    """Whether a kernel or a socket can take the array's memory as it lies."""
    flags = array.flags
    return bool(flags.c_contiguous and getattr(flags, "aligned", True) and array.dtype.isnative)

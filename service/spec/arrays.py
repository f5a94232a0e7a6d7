"""Checks a caller's NumPy, CuPy or PyTorch arrays, and views them in N, C, H, W order."""

import mmap
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import InvalidTensorError
from .data_types import DIRECTML_TYPES, DataType, check_data_type, wrong_data_type
from .layouts import Layout, as_nchw, check_shape, depth_merges, depth_of, from_nchw

# This is a NumPy or CuPy array, or in public functions a PyTorch tensor. They share no static type.
Array: TypeAlias = Any

INPUT_NAMES = ("input", "input_gradient")
_DLPACK_CUDA = (2, 13)  # DLPack's codes for device memory and managed memory
_OVERLAP_WORK = 10_000  # this bounds NumPy's search for overlap, which can take very long


def is_torch(array: Array) -> bool:
    # `Tensor` is missing while another thread is still importing PyTorch.
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_on_gpu(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return False
    if is_torch(array):
        return bool(array.is_cuda)
    if is_cupy(array):
        return True
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA


def check_no_gradient(name: str, array: Array) -> None:
    """Refuse a PyTorch tensor whose gradient this call would lose, as PyTorch's `out=` does."""
    if not is_torch(array):
        return
    torch = sys.modules["torch"]
    needs_gradient = array.requires_grad and torch.is_grad_enabled()
    if needs_gradient or torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
        raise InvalidTensorError(
            f"{name}: this tensor needs a gradient, and none flows through the SDK or a call with "
            "out=; use service.torch.lrn, or else detach() or torch.no_grad()"
        )


def host_view(name: str, array: Array) -> Array:
    if is_on_gpu(array):
        raise InvalidTensorError(
            f"{name}: expected an array in host memory, found one on the GPU; "
            "copy it with .cpu() or .get(), or give GPU arrays only to service.kernels"
        )
    # Reading `np.ma` would import that module, and a fork during an import can hang the child.
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise InvalidTensorError(f"{name}: a mask would be ignored; pass .filled(0) instead")
    if is_torch(array) and array.is_nested:
        raise InvalidTensorError(f"{name}: expected a dense array of floats, found a nested one")
    if is_torch(array) and sys.modules["torch"].jit.is_tracing():
        raise InvalidTensorError(
            f"{name}: a trace would keep this call's result as a constant; use service.torch"
        )
    try:
        return _numpy_view(array.detach().resolve_neg()) if is_torch(array) else np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTensorError(f"{name}: expected a dense array of floats: {error}") from None


def _numpy_view(tensor: Array) -> Array:
    torch = sys.modules["torch"]
    # A resizable storage owns its memory. Record that now, because `numpy()` makes it unresizable.
    if (storage := tensor.untyped_storage()).resizable():
        storage.lrn_owns_memory = True
    if tensor.dtype is torch.bfloat16:  # PyTorch does not know NumPy's bfloat16
        return tensor.view(torch.int16).numpy().view(DataType.BFLOAT16.dtype)
    return tensor.numpy()


def check_alike(name: str, array: Array, first: Array) -> None:
    if array.shape != first.shape or array.dtype.type is not first.dtype.type:
        raise InvalidTensorError(
            f"{name}: expected {first.dtype.name} {first.shape} like the input, "
            f"found {array.dtype.name} {array.shape}"
        )


def operands(
    given: Sequence[Array],
    out: Array | None,
    layout: Layout,
    view: Callable[[str, Array], Array],
    types: Collection[DataType] = DIRECTML_TYPES,
) -> list[Array]:
    """Check a call's arrays, allocate `out` if it is None, and return them all as NCHW."""
    for name, each in (*zip(INPUT_NAMES, given, strict=False), ("out", out)):
        if is_torch(each):
            _check_torch(name, each, types)
    inputs = list(map(view, INPUT_NAMES, given))
    first = inputs[0]
    check_data_type("input", first.dtype, types)
    check_shape("input", first.shape, layout)
    for gradient in inputs[1:]:
        check_alike("input_gradient", gradient, first)
    if out is None:
        result = empty_like(first)
        if not depth_merges(result.shape, result.strides, layout):
            result = np.empty_like(result, order="C")
    else:
        result = _writable_view(out, first, view)
        if not depth_merges(result.shape, result.strides, layout):
            raise InvalidTensorError(
                f"out: expected D directly outside H in memory, found strides {result.strides}"
            )
        mark_changed(out)
    return [as_nchw(each, layout) for each in (*inputs, result)]


def _check_torch(name: str, tensor: Array, types: Collection[DataType]) -> None:
    check_no_gradient(name, tensor)
    # Refuse bfloat16 before viewing it: the view needs ml_dtypes, which the SDK does not install.
    if tensor.dtype is sys.modules["torch"].bfloat16 and DataType.BFLOAT16 not in types:
        raise wrong_data_type(name, "bfloat16", types, ".float()")


def empty_like(array: Array) -> Array:
    """A new dense array in the same memory order, or in C order if `array` is broadcast."""
    broadcast = any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
    order: Any = "C" if broadcast else "K"
    return np.empty_like(array, dtype=array.dtype.newbyteorder("="), order=order)


def _writable_view(out: Array, first: Array, view: Callable[[str, Array], Array]) -> Array:
    # Another library's array may be immutable, as JAX's is, or may hand out a copy.
    if not (isinstance(out, np.ndarray) or is_cupy(out) or is_torch(out)):
        raise InvalidTensorError(
            f"out: expected a NumPy, CuPy or PyTorch array, found {type(out).__name__}"
        )
    if is_torch(out) and out.is_neg():
        raise InvalidTensorError("out: expected a writable array, found a lazily negated one")
    result = view("out", out)
    check_alike("out", result, first)
    if not getattr(result.flags, "writeable", True):
        raise InvalidTensorError("out: expected a writable array, found a read-only one")
    try:
        if result.flags.c_contiguous or not overlaps_itself(result):
            return result
    except np.exceptions.TooHardError:
        pass
    raise InvalidTensorError(
        f"out: expected distinct elements, found strides {result.strides} that may overlap"
    )


def overlaps_itself(array: Array) -> bool:
    """Whether two elements share memory. Only the array's geometry is read.

    Raises numpy.exceptions.TooHardError if finding out would take too long.
    """
    anchor = np.empty(0, f"V{array.itemsize}")
    rest = np.lib.stride_tricks.as_strided(anchor, array.shape, array.strides, writeable=False)
    while True:
        # Take the first axis on which two colliding elements differ. They still collide if both
        # move along it until one is at index 0, so it is enough to compare index 0 with the rest.
        if np.shares_memory(rest[:1], rest[1:], max_work=_OVERLAP_WORK):  # type: ignore[arg-type]
            return True
        if rest.ndim == 1:
            return False
        rest = rest[0]


def may_overlap(one: Array, other: Array) -> bool:
    """Whether writing one array could change the other.

    The same memory can lie at two addresses, as when a file is mapped twice. So different addresses
    prove nothing, unless one of the arrays owns its memory or both are views of one mapping.
    """
    if isinstance(one, np.ndarray):
        base = _base_of(other)
        addresses_decide = (
            _owns_memory(base)
            or _owns_memory(_base_of(one))
            or (isinstance(base, mmap.mmap) and base is _base_of(one))
        )
        return not addresses_decide or np.may_share_memory(one, other)
    # CuPy's own test misses two views of memory that another library owns.
    (start, stop), (other_start, other_stop) = map(_device_bounds, (one, other))
    return start < other_stop and other_start < stop


def copy_if_overlapping(out: Array, inputs: Sequence[Array]) -> list[Array]:
    """The inputs, with a copy in place of each that writing `out` would change."""
    return [each.copy("K") if may_overlap(each, out) else each for each in inputs]


def _base_of(array: Array) -> Any:
    """The object that the array is a view of, through any number of other views."""
    while (base := getattr(array, "base", None)) is not None:
        array = base.obj if isinstance(base, memoryview) else base
    return array


def _owns_memory(base: Any) -> bool:
    """Whether NumPy or PyTorch allocated this object's memory, and for this process alone."""
    if isinstance(base, np.ndarray):
        return base.flags.owndata
    storage: Any = base.untyped_storage() if is_torch(base) else None
    return hasattr(storage, "lrn_owns_memory") and not storage.is_shared()


def _device_bounds(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def mark_changed(array: Array) -> None:
    """Tell autograd of a write, so that a backward pass that needs the old values fails."""
    if is_torch(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def to_callers_format(original: Array, result: Array, layout: Layout) -> Array:
    """Put a new NCHW host result in the caller's layout, as a tensor if `original` is one."""
    depth = depth_of(np.shape(original), layout) if "D" in layout else 1
    result = from_nchw(result, layout, depth)
    if not is_torch(original):
        return result
    torch = sys.modules["torch"]
    if original.dtype is torch.bfloat16:
        tensor = torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(result)
    tensor.untyped_storage().lrn_owns_memory = True  # the caller may pass it as `out` later
    return tensor


def memory_order(array: Array) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest."""
    return (0, 1, 2, 3) if array.flags.c_contiguous else order_of_strides(array.strides)


def order_of_strides(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(4), key=lambda axis: -abs(strides[axis])))


def is_dense(array: Array) -> bool:
    """Whether a kernel or a socket can use the array's memory without repacking it."""
    flags = array.flags
    return bool(flags.c_contiguous and getattr(flags, "aligned", True) and array.dtype.isnative)

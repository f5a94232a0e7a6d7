"""Sends a call with checked parameters to the back end for the memory that its arrays are in."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache

from service.errors import InvalidTensorError
from service.kernels.cuda import driver
from service.kernels.registry import CPU_BACKENDS, choose
from service.spec import arrays
from service.spec.arrays import Array
from service.spec.data_types import ALL_TYPES
from service.spec.layouts import Layout
from service.spec.parameters import Parameters


def compute(
    inputs: Sequence[Array],
    out: Array | None,
    parameters: Parameters,
    layout: Layout,
    backend_name: str = "auto",
) -> Array:
    """Two inputs mean the gradient."""
    if arrays.is_on_gpu(inputs[0]):
        return load_for_gpu_arrays(backend_name)(inputs, out, parameters, layout)
    backend = choose(backend_name, CPU_BACKENDS).backend
    *sources, result = arrays.operands(inputs, out, layout, arrays.host_view, ALL_TYPES)
    backend.compute(parameters, sources, result)
    return arrays.returned_like(inputs[0], result, layout) if out is None else out


@cache
def load_for_gpu_arrays(backend_name: str) -> Callable[..., Array]:
    """Raises BackendUnavailableError with the reason if CUDA cannot run."""
    if backend_name in CPU_BACKENDS:
        raise InvalidTensorError(
            f"input: the {backend_name} back end needs host memory, found a GPU array"
        )
    # The back end waits for its self-test, and the caller may be capturing a CUDA graph.
    with driver.outside_capture() if driver.has_gpu() else nullcontext():
        choose(backend_name, ("cuda",))
    from service.kernels.cuda import interop

    return interop.compute


def _torch_is_loaded() -> bool:
    return sys.modules.get("torch") is not None


# torch.compile follows the functions below, and fails on sys.modules if that holds a lazy module,
# as CuPy's are. This mark is `torch.compiler.assume_constant_result` without importing PyTorch.
_torch_is_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def pytorch_intercepts(inputs: Sequence[Array]) -> bool:
    """Whether a tracer, a transform or an unusual tensor rules out direct access to memory."""
    if not _torch_is_loaded():
        return False
    import torch

    if not isinstance(inputs[0], torch.Tensor):  # torch.compile follows NumPy code too
        return bool(torch.compiler.is_dynamo_compiling())
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return True
    for each in inputs:
        # A subclass such as DTensor carries out operators itself. Autograd passes some gradients
        # as "zero tensors", which have no memory at all.
        if isinstance(each, torch.Tensor) and (
            type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or each._is_zerotensor()
        ):
            return True
    return False


def cuts_a_gradient(inputs: Sequence[Array], out: Array | None) -> bool:
    for array in (*inputs, out):
        if getattr(array, "requires_grad", False) and _torch_is_loaded():
            import torch

            return bool(torch.is_grad_enabled())
    return False


@cache  # so that it warns once
def warn_of_cut_gradient() -> None:
    warnings.warn(
        "service.kernels is outside autograd, so no gradient flows through this call; "
        "use service.torch, or detach the tensor",
        stacklevel=4,
    )

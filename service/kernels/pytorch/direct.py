"""Runs the kernels on tensors' memory without PyTorch's dispatcher, and says when that is safe."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from service.errors import BackendUnavailableError, InvalidTensorError
from service.kernels import in_process, pytorch_internals, threads
from service.kernels.backend import dense_plan
from service.kernels.pytorch import composite
from service.kernels.registry import CPU_BACKENDS, choose
from service.spec.arrays import INPUT_NAMES, Array, host_view, mark_changed, to_callers_format
from service.spec.data_types import DataType
from service.spec.layouts import NCHW, Layout
from service.spec.parameters import Parameters

_DATA_TYPES = {getattr(torch, each.scalar_name): each for each in DataType}
KERNEL_TYPES = tuple(_DATA_TYPES)


def is_intercepted(tensors: Sequence[Any]) -> bool:
    """Whether a tracer, a transform or an unusual tensor rules out direct access to memory."""
    if (
        torch.compiler.is_compiling()  # first, so that torch.compile need not follow the rest
        or pytorch_internals.is_jit_tracing()
        or pytorch_internals.dispatch_mode_is_on()
        or pytorch_internals.transform_is_on()
    ):
        return True
    try:
        for each in tensors:
            # Autograd can pass an all-zero gradient that has no memory. Its address is 0.
            if isinstance(each, Tensor) and (
                type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__
                or not each.data_ptr()
                or pytorch_internals.has_tangent(each)
            ):
                return True
    except RuntimeError:  # some tensors, such as a batch of gradients, have no address
        return True
    return False


def compute_arrays(
    inputs: Sequence[Any], out: Any, parameters: Parameters, layout: Layout, backend: str
) -> Tensor:
    """Like `in_process.compute`, for a tensor x. It uses no more threads than PyTorch does."""
    x = inputs[0]
    if x.is_cuda:
        return in_process.load_interop(backend, x).compute(inputs, out, parameters, layout)
    # Pass NumPy views, because only they can take the fast path. A lazily negated `out` stays a
    # tensor, so that `in_process` refuses it.
    views, target = list(map(host_view, INPUT_NAMES, inputs)), out
    if isinstance(out, Tensor) and not out.is_neg():
        target = host_view("out", out)
        mark_changed(out)
    with threads.limit_threads(torch.get_num_threads()):
        result = in_process.compute(views, target, parameters, layout, backend)
    return to_callers_format(x, result, NCHW) if out is None else out


def compute(inputs: Sequence[Tensor], parameters: Parameters, backend: str = "auto") -> Tensor:
    """The operator on one tensor, or its gradient on two, of any rank, type and device.

    The result has the strides of `torch.empty_like(x)`, which is what tracers are told to expect.
    """
    x = inputs[0]
    interop = _cuda_interop_or_none(x) if x.is_cuda else None
    if interop and (result := interop.launch_directly(inputs, None, parameters, NCHW)) is not None:
        return result
    rank = x.dim()
    if rank != 4 and (rank < 3 or parameters.windowed_axes != (1,)):
        raise InvalidTensorError(f"input: expected 4 dimensions (N, C, H, W), found {rank}")
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    if x.dtype not in KERNEL_TYPES or not (interop or x.is_cpu):
        return out.copy_(composite.compute(inputs, parameters))
    strides = out.stride()
    operands = [*(_with_strides(each, strides) for each in inputs), out]
    if rank != 4:
        # Whatever the order of its axes, a dense tensor can be viewed as (outer, C, 1, inner).
        channels = x.shape[1]
        inner = strides[1] if channels > 1 else 1
        shape = (x.numel() // (channels * inner), channels, 1, inner)
        strides = (channels * inner, inner, inner, 1)
        operands = [each.as_strided(shape, strides) for each in operands]
    if interop:
        compute_arrays(operands[:-1], operands[-1], parameters, NCHW, backend)
        return out
    # The operands are alike and `out` is new, so the checks of `in_process` would only cost time.
    dtype = _DATA_TYPES[x.dtype].dtype
    geometry = dtype, operands[0].shape, tuple([step * dtype.itemsize for step in strides])
    plan = dense_plan(parameters, NCHW, geometry, len(inputs) == 2)
    if plan is None:  # Beta is 0
        return out.copy_(inputs[-1])
    *sources, result = [_flat_view(each, dtype) for each in operands]
    with threads.limit_threads(torch.get_num_threads()):
        choose(backend, CPU_BACKENDS).backend.run(plan, sources, result)
    return out


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return the tensor if a kernel can read its memory with these strides, and else a copy."""
    is_aligned = tensor.data_ptr() % tensor.itemsize == 0
    if tensor.stride() == strides and is_aligned and not tensor.is_neg():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _flat_view(tensor: Tensor, dtype: np.dtype[Any]) -> Array:
    """View a dense tensor's memory. `Tensor.numpy` would stop PyTorch from ever resizing it."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # so that the tensor lives as long as the view
    return np.frombuffer(memory, dtype)


def _cuda_interop_or_none(x: Tensor) -> Any:
    try:
        return in_process.load_interop("auto", x)
    except BackendUnavailableError as error:
        _warn_once(f"LRN uses PyTorch's slower operations, as {error}")
        return None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)

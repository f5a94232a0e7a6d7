"""All the private PyTorch names that this project reads.

They only make calls faster. If a PyTorch release lacks one, the code uses a slower, public API.
"""

import warnings
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, fallback: Any) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        message = f"LRN takes a slower way, as PyTorch {torch.__version__} has no {name}"
        warnings.warn(message, stacklevel=2)
        return fallback


def _assume_true() -> bool:
    return True


is_jit_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
# If either of these is true, the call goes through the registered operator.
dispatch_mode_is_on = _find("torch._C:_len_torch_dispatch_stack", _assume_true)
profiler_is_on = _find("torch.autograd:_profiler_enabled", _assume_true)
# If this is true, PyTorch's own operations compute the result.
transform_is_on = _find("torch._C:_are_functorch_transforms_active", _assume_true)
# In this context an operator skips its autograd kernel. Without it, PyTorch's operations are used.
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", None)
# Tracers use these subclasses. Any other subclass is computed by PyTorch's operations.
TRACED_TYPES = (
    _find("torch._subclasses.fake_tensor:FakeTensor", ()),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", ()),
)

_HAS_LEVEL = _find("torch.autograd.forward_ad:_current_level", None) is not None


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward mode is differentiating this tensor."""
    if _HAS_LEVEL and forward_ad._current_level < 0:
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def stream_getter() -> Callable[[int], int]:
    """Return a function that gives the handle of a GPU's current stream. CPU builds have none."""
    # The public function builds a Stream object, which is too slow to do for every launch.
    getter: Callable[[int], int] = _find(
        "torch._C:_cuda_getCurrentRawStream",
        lambda device: torch.cuda.current_stream(device).cuda_stream,
    )
    return getter

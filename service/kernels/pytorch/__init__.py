"""The kernels on PyTorch's tensors, for `service.torch` and `service.kernels`.

Start with `operators`, which picks the way that a call goes: `direct` to a kernel, through a
registered operator when a tracer is watching, or to PyTorch's own operations in `composite`.
"""

import sys


def is_loaded() -> bool:
    """Whether the program has imported PyTorch. Unlike this package's modules, it never does."""
    return sys.modules.get("torch") is not None


# torch.compile fails on sys.modules if that holds a lazy module, as CuPy's are. This mark is
# `torch.compiler.assume_constant_result`, which cannot be called without importing PyTorch.
# Only NumPy arrays in compiled code rely on it: a tensor is recognised before this is called.
is_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]

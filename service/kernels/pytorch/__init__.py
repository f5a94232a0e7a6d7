"""The kernels on PyTorch's tensors, for `service.torch` and `service.kernels`.

Start with `operators`, which sends each call one of three ways: straight to a kernel (`direct`),
through a registered operator if a tracer is active, or to PyTorch's own operations (`composite`).
"""

import sys


def is_loaded() -> bool:
    """Whether the program has imported PyTorch. Calling this does not import it."""
    return sys.modules.get("torch") is not None


# Keep torch.compile from tracing `is_loaded`, since it fails if sys.modules holds a lazy module, as
# it does with CuPy. `torch.compiler.assume_constant_result` sets the same attribute, but needs
# PyTorch to be imported. This matters only for NumPy arrays: tensors never reach `is_loaded`.
is_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]

"""Compiles each variant once. CuPy keeps the result on disk."""

from functools import cache
from typing import Any

import cupy

from service.kernels.cuda.variants import COMPILE_OPTIONS, Variant


@cache
def kernel(variant: Variant, name: str) -> Any:
    return cupy.RawKernel(variant.source(), name, options=COMPILE_OPTIONS)


def compile_variant(variant: Variant) -> None:
    """Compile now instead of at the first launch. A variant's kernels share one module."""
    kernel(variant, "short_windows" if variant.file == "general" else variant.file).compile()

"""Compiles each variant once. CuPy keeps the result on disk."""

from functools import cache
from typing import Any

import cupy

from service.kernels.cuda.variants import COMPILE_OPTIONS, Variant


@cache
def kernel(variant: Variant, name: str) -> Any:
    return cupy.RawKernel(variant.source(), name, options=COMPILE_OPTIONS)

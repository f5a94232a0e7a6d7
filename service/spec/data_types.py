"""The table of element types."""

from collections.abc import Collection
from enum import Enum
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import InvalidTensorError


class DataType(Enum):
    """An element type. Each member is named as in a descriptor's DataType field."""

    FLOAT32 = "numpy", "float32", 4, "FP32"
    FLOAT16 = "numpy", "float16", 2, "FP16"
    BFLOAT16 = "ml_dtypes", "bfloat16", 2, "BF16"

    __hash__ = object.__hash__  # every call hashes a type, and Enum's own method is slow

    def __init__(self, module: str, scalar_name: str, itemsize: int, protocol_name: str) -> None:
        self._module = module
        self.scalar_name = scalar_name  # NumPy and PyTorch use this name
        self.itemsize = itemsize
        self.protocol_name = protocol_name  # the Open Inference Protocol uses this one

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's type. It is lazy because ml_dtypes is slow to import, and not part of the SDK."""
        dtype: np.dtype[Any] = np.dtype(getattr(import_module(self._module), self.scalar_name))
        return dtype


ALL_TYPES = tuple(DataType)
# DirectML has no other types, so only these go in a descriptor or over HTTP.
DIRECTML_TYPES = (DataType.FLOAT32, DataType.FLOAT16)

BY_SCALAR_NAME = {each.scalar_name: each for each in DataType}


def data_type_of(dtype: np.dtype[Any]) -> DataType:
    """The type of a checked array's elements, in either byte order."""
    return BY_SCALAR_NAME[dtype.type.__name__]


def check_data_type(name: str, dtype: np.dtype[Any], allowed: Collection[DataType]) -> None:
    if BY_SCALAR_NAME.get(dtype.type.__name__) not in allowed:
        raise wrong_data_type(name, dtype.name, allowed, ".astype('float32')")


def wrong_data_type(
    name: str, found: str, allowed: Collection[DataType], conversion: str
) -> InvalidTensorError:
    expected = " or ".join(each.scalar_name for each in allowed)
    return InvalidTensorError(
        f"{name}: expected {expected}, found {found}; convert it with {conversion}"
    )

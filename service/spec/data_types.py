"""The table of element types."""

from collections.abc import Collection
from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np

from service.errors import InvalidTensorError


class DataType(Enum):
    """A member's name is the one that a descriptor uses."""

    FLOAT32 = np.float32, "FP32"
    FLOAT16 = np.float16, "FP16"
    BFLOAT16 = ml_dtypes.bfloat16, "BF16"

    def __init__(self, scalar: Any, protocol_name: str) -> None:
        self.dtype: np.dtype[Any] = np.dtype(scalar)
        self.itemsize: int = self.dtype.itemsize
        self.protocol_name = protocol_name  # in the Open Inference Protocol


ALL_TYPES = tuple(DataType)
# DirectML has no other types, so only these go in a descriptor or over HTTP.
DIRECTML_TYPES = (DataType.FLOAT32, DataType.FLOAT16)

_BY_SCALAR = {each.dtype.type: each for each in DataType}


def data_type_of(dtype: np.dtype[Any]) -> DataType:
    """The type of a checked array's elements, in either byte order."""
    return _BY_SCALAR[dtype.type]


def check_data_type(name: str, dtype: np.dtype[Any], allowed: Collection[DataType]) -> None:
    if _BY_SCALAR.get(dtype.type) not in allowed:
        expected = " or ".join(each.dtype.name for each in allowed)
        raise InvalidTensorError(
            f"{name}: expected {expected}, found {dtype.name}; convert it with .astype('float32')"
        )

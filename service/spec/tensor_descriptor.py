"""DML_BUFFER_TENSOR_DESC: its fields, its rules and its size arithmetic."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_pascal

from ..errors import safe_repr
from .arrays import Array, overlaps_itself
from .data_types import DataType
from .fields import with_canonical_keys
from .hints import folded
from .parameters import UINT_MAX, one_of, whole_number

DataTypeName = Literal["FLOAT32", "FLOAT16"]
Flag = Literal["NONE", "OWNED_BY_DML"]


def _enum(choices: Any, prefix: str, first: int) -> Callable[[Any], Any]:
    """Make a validator for an enum of directml.h. It takes a long name, short name or number."""
    by_name, by_number = one_of(choices, prefix), dict(enumerate(get_args(choices), first))
    return lambda value: by_name(
        by_number.get(value, value) if type(value) in (int, float) else value
    )


def _flags(value: Any) -> Any:
    rule = _enum(Flag, "DML_TENSOR_FLAG_", 0)
    flags = set(map(rule, value if isinstance(value, list) else [value]))
    return "OWNED_BY_DML" if "OWNED_BY_DML" in flags else "NONE"


def _four_numbers(value: Any, lowest: int) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) != 4:
        found = len(value) if isinstance(value, list | tuple) else safe_repr(value)
        raise ValueError(f"expected a list of exactly 4 numbers (N, C, H, W), found {found}")
    return tuple(whole_number(each, lowest, UINT_MAX) for each in value)


def _dimension_count(value: Any) -> int:
    if value != 4:
        raise ValueError(f"expected 4, found {safe_repr(value)}")
    return 4


def _up_to(highest: int) -> BeforeValidator:
    return BeforeValidator(lambda value: whole_number(value, 0, highest))


def unwrapped(document: Any, check_type: Callable[[Any], Any], beside: Sequence[str] = ()) -> Any:
    """Take the fields out of DxDispatch's {"Type": ..., "Desc": {fields}} or {"Type": ..., fields}.

    The keys listed in `beside` are allowed next to Type, and are ignored.
    """
    if not isinstance(document, dict):
        return document
    wrapper = {key: value for key, value in document.items() if folded(key) in ("type", "desc")}
    if not wrapper:
        return document
    parts = with_canonical_keys(wrapper, ("Type", "Desc"))
    try:
        if "Type" in parts:
            check_type(parts["Type"])
    except ValueError as error:
        raise ValueError(f"Type: {error}") from None
    if "Desc" in parts:
        return with_canonical_keys(document, ("Type", "Desc", *beside))["Desc"]
    ignored = {"type", *map(folded, beside)}
    return {key: value for key, value in document.items() if folded(key) not in ignored}


class DirectMLModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, extra="forbid", frozen=True)

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


class TensorDescriptor(DirectMLModel):
    """DML_BUFFER_TENSOR_DESC. Sizes and Strides are in N, C, H, W order; strides count elements."""

    data_type: Annotated[
        DataTypeName, BeforeValidator(_enum(DataTypeName, "DML_TENSOR_DATA_TYPE_", 1))
    ] = "FLOAT32"
    sizes: Annotated[
        tuple[Annotated[int, Field(ge=1, le=UINT_MAX)], ...],
        Field(min_length=4, max_length=4),
        BeforeValidator(lambda value: _four_numbers(value, 1)),
    ]
    strides: Annotated[
        Annotated[tuple[Annotated[int, Field(ge=0, le=UINT_MAX)], ...], Field(max_length=4)] | None,
        BeforeValidator(lambda value: None if value in (None, [], ()) else _four_numbers(value, 0)),
    ] = None
    dimension_count: Annotated[Literal[4], BeforeValidator(_dimension_count)] = 4
    total_tensor_size_in_bytes: Annotated[int, Field(ge=0), _up_to(2**64 - 1)] = 0
    flags: Annotated[Flag, BeforeValidator(_flags)] = "NONE"
    guaranteed_base_offset_alignment: Annotated[int, Field(ge=0), _up_to(UINT_MAX)] = 0

    @model_validator(mode="before")
    @classmethod
    def _normalise_fields(cls, document: Any) -> dict[str, Any]:
        return cls.spelled(document)

    @classmethod
    def spelled(cls, document: Any) -> dict[str, Any]:
        is_buffer = _enum(Literal["BUFFER"], "DML_TENSOR_TYPE_", 1)
        return with_canonical_keys(unwrapped(document, is_buffer), cls.names())

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        total, alignment = self.total_tensor_size_in_bytes, self.guaranteed_base_offset_alignment
        if 0 < total < self.extent:
            raise ValueError(
                f"TotalTensorSizeInBytes: expected at least the extent, {self.extent}, "
                f"found {total}"
            )
        if alignment & (alignment - 1) or 0 < alignment < self.dtype.itemsize:
            raise ValueError(
                "GuaranteedBaseOffsetAlignment: expected 0, or a power of two no smaller than "
                f"an element, found {alignment}"
            )
        if max(self.extent, self.packed_bytes) >= 2**62:
            raise ValueError("Sizes: expected a tensor that 62-bit addresses can hold")
        return self

    def check_for_directml(self) -> None:
        """Apply the rules that DirectML has and this service does not need."""
        if self.total_tensor_size_in_bytes % 4:
            raise ValueError(
                "DirectML needs a TotalTensorSizeInBytes that is a multiple of 4, "
                f"found {self.total_tensor_size_in_bytes}"
            )
        if (elements := max(self.length, self.packed_bytes) // self.dtype.itemsize) > UINT_MAX:
            raise ValueError(f"DirectML takes at most {UINT_MAX} elements, found {elements}")

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return DataType[self.data_type].dtype.newbyteorder("<")

    @cached_property
    def packed_bytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    @cached_property
    def byte_strides(self) -> tuple[int, ...]:
        strides = self.strides or [math.prod(self.sizes[axis + 1 :]) for axis in range(4)]
        return tuple(stride * self.dtype.itemsize for stride in strides)

    @cached_property
    def extent(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        steps = zip(self.sizes, self.byte_strides, strict=True)
        return sum((size - 1) * stride for size, stride in steps) + self.dtype.itemsize

    @cached_property
    def length(self) -> int:
        """The length in bytes of a reply that holds this tensor."""
        return self.total_tensor_size_in_bytes or self.extent

    @cached_property
    def accepted_lengths(self) -> list[int]:
        """The lengths that a request's bytes may have: exact, rounded up to 4, or declared."""
        return sorted({self.extent, (self.extent + 3) & -4, self.length})

    def view(self, memory: Array, offset: int = 0) -> Array:
        return np.ndarray(self.sizes, self.dtype, memory, offset, self.byte_strides)

    def shape_only_array(self, aligned: bool = True) -> Array:
        """An array with this geometry and no memory behind it: never read its elements."""
        anchor = np.ndarray(1, self.dtype, np.empty(2, self.dtype), offset=0 if aligned else 1)
        return np.lib.stride_tricks.as_strided(
            anchor, self.sizes, self.byte_strides, writeable=False
        )

    def overlaps_itself(self) -> bool:
        """Whether two elements share an address. Raises TooHardError if the check is too slow."""
        if self.strides is None or self.packed_bytes > self.extent:
            return self.strides is not None
        return overlaps_itself(self.shape_only_array())

"""DirectML's descriptors of the operator and of its gradient."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import numpy as np
from pydantic import BeforeValidator, Field, model_validator
from pydantic.alias_generators import to_snake

from ..errors import InvalidDescriptorError, LimitExceededError
from . import jsontext
from .arrays import INPUT_NAMES
from .data_types import DataType
from .fields import validated, with_canonical_keys
from .hints import folded
from .parameters import (
    UINT_MAX,
    CrossChannelRegion,
    EvenWindow,
    Parameters,
    check_region,
    checked,
    finite_float32,
    one_of,
    parse_bool,
    scalar_fields,
    window_size,
)
from .tensor_descriptor import DirectMLModel, TensorDescriptor, unwrapped

# DxDispatch allows these fields beside an operator's type and desc. They do not affect the result.
_DISPATCH_OPTIONS = ("bindings", "bindPoints", "executionFlags", "dmlCompileType")
_MAX_CACHED_BYTES = 2048
_compact_json = json.JSONEncoder(separators=(",", ":")).encode

Float = Annotated[float, BeforeValidator(finite_float32)]
RegionName = Annotated[CrossChannelRegion, BeforeValidator(one_of(CrossChannelRegion))]


def _optional_field(name: str, description: str) -> Any:
    return Field(Parameters._field_defaults[name], description=description)


class Descriptor(DirectMLModel):
    """What the two descriptors have in common."""

    operator: ClassVar[Any]  # a Literal of its DML_OPERATOR_TYPE
    tensor_names: ClassVar[tuple[str, ...]]  # the inputs, then the output

    input_tensor: TensorDescriptor
    cross_channel: Annotated[bool, BeforeValidator(parse_bool)] = _optional_field(
        "cross_channel", "True sums over channels. False sums a square over height and width."
    )
    local_size: Annotated[int, Field(ge=1, le=UINT_MAX), BeforeValidator(window_size)] = Field(
        description="The window's length along each summed axis."
    )
    alpha: Float = _optional_field("alpha", "Scales the sum of squares, which LocalSize divides.")
    beta: Float = _optional_field("beta", "The power to which the denominator is raised.")
    bias: Float = _optional_field("bias", "Added to the scaled sum, before the power.")
    even_window: Annotated[EvenWindow, BeforeValidator(one_of(EvenWindow))] = _optional_field(
        "even_window", "Where an even window's extra element goes."
    )
    cross_channel_region: RegionName = _optional_field(
        "cross_channel_region", "VOLUME sums a cube over channels, height and width."
    )

    @model_validator(mode="before")
    @classmethod
    def _normalise_fields(cls, document: Any) -> dict[str, Any]:
        is_this_operator = one_of(cls.operator, "DML_OPERATOR_")
        fields = with_canonical_keys(
            unwrapped(document, is_this_operator, _DISPATCH_OPTIONS), cls.names()
        )
        for name in cls.tensor_names[1:]:
            given = fields.pop(name, None)
            try:
                source = TensorDescriptor.model_validate(fields.get("InputTensor"))
            except ValueError:
                continue  # pydantic reports a bad InputTensor when it validates that field
            try:
                given = {} if given is None else TensorDescriptor.spelled(given)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            fields[name] = {"DataType": source.data_type, "Sizes": source.sizes} | given
        return fields

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_region(self.cross_channel, self.cross_channel_region)
        first = self.input_tensor
        for name, tensor in zip(self.tensor_names, self.tensors, strict=True):
            if tensor.data_type != first.data_type:
                raise ValueError(
                    f"{name}.DataType: expected {first.data_type} like InputTensor, "
                    f"found {tensor.data_type}"
                )
            if tensor.sizes != first.sizes:
                raise ValueError(
                    f"{name}.Sizes: expected {list(first.sizes)} like InputTensor, "
                    f"found {list(tensor.sizes)}"
                )
        place, strides = f"{self.tensor_names[-1]}.Strides", list(self.output.strides or ())
        try:
            if self.output.overlaps_itself():
                raise ValueError(f"{place}: under {strides} two elements share an address")
        except np.exceptions.TooHardError:
            raise LimitExceededError(
                f"{place}: {strides} interleave the axes too intricately to check for overlap"
            ) from None
        return self

    @classmethod
    def parse(cls, document: Any) -> Self:
        return validated(cls, document, "descriptor")

    @classmethod
    def from_json(cls, text: bytes, what: str = "descriptor") -> Self:
        """Parse JSON text. The result is cached, since callers repeat their descriptors."""
        parse = _parse_cached if len(text) <= _MAX_CACHED_BYTES else _parse_cached.__wrapped__
        return cast(Self, parse(cls, text, what))

    @classmethod
    def parse_cached(cls, document: Any) -> Self:
        """Parse a JSON value as `parse` does, but through the cache of `from_json`."""
        return cls.from_json(_compact_json(document).encode())

    @classmethod
    def from_scalars(
        cls,
        scalars: Mapping[str, Any],
        data_type: DataType,
        sizes: Sequence[int],
        all_strides: Sequence[Sequence[int] | None],
    ) -> Self:
        """Build a descriptor from scalar fields, and its tensors' type, sizes and strides."""
        fields = dict(scalars)
        for name, strides in zip(cls.tensor_names, all_strides, strict=True):
            fields[name] = {"DataType": data_type.name, "Sizes": sizes, "Strides": strides}
        return cls.parse_cached(fields)

    @cached_property
    def tensors(self) -> list[TensorDescriptor]:
        return [getattr(self, to_snake(name)) for name in self.tensor_names]

    @cached_property
    def inputs(self) -> dict[str, TensorDescriptor]:
        return dict(zip(INPUT_NAMES, self.tensors[:-1], strict=False))

    @cached_property
    def operands(self) -> dict[str, TensorDescriptor]:
        return self.inputs | {self.output_name(): self.output}

    @cached_property
    def output(self) -> TensorDescriptor:
        return self.tensors[-1]

    @classmethod
    def input_names(cls) -> tuple[str, ...]:
        return INPUT_NAMES[: len(cls.tensor_names) - 1]

    @classmethod
    @cache
    def output_name(cls) -> str:
        return to_snake(cls.tensor_names[-1]).removesuffix("_tensor")

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(*(getattr(self, name) for name in Parameters._fields))

    def normalised(self) -> dict[str, Any]:
        """The fields by their canonical names, with defaults filled in and the tensors first."""
        tensors = {
            name: {"DataType": tensor.data_type}
            | tensor.model_dump(mode="json", by_alias=True, exclude_defaults=True)
            for name, tensor in zip(self.tensor_names, self.tensors, strict=True)
        }
        return tensors | scalar_fields(self.parameters)

    @cached_property
    def as_json(self) -> bytes:
        """The normalised descriptor as JSON. Comparing it is quicker than comparing the fields."""
        return _compact_json(self.normalised()).encode()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Descriptor) and self.as_json == other.as_json

    def __hash__(self) -> int:
        return hash(self.as_json)

    def for_directml(self) -> dict[str, Any]:
        """Return only the fields that DirectML has. Raises if DirectML would refuse them."""
        if self.even_window == "BEHIND" and self.local_size % 2 == 0:
            raise InvalidDescriptorError(
                "EvenWindow: DirectML puts an even window's extra element AHEAD, found BEHIND"
            )
        if self.cross_channel_region == "VOLUME" and self.local_size > 1:
            raise InvalidDescriptorError("CrossChannelRegion: DirectML has no VOLUME")
        for name, tensor in zip(self.tensor_names, self.tensors, strict=True):
            checked(name, tensor.check_for_directml)
        fields = self.normalised()
        del fields["EvenWindow"], fields["CrossChannelRegion"]
        return fields

    def summary(self) -> dict[str, Any]:
        """The normalised descriptor, and the byte lengths that it implies."""
        return {
            "descriptor": self.normalised(),
            **{f"{name}_bytes": tensor.length for name, tensor in self.operands.items()},
            "accepted_bytes": {name: each.accepted_lengths for name, each in self.inputs.items()},
        }


class LrnDescriptor(Descriptor):
    """DML_LOCAL_RESPONSE_NORMALIZATION_OPERATOR_DESC."""

    operator = Literal["LOCAL_RESPONSE_NORMALIZATION"]
    tensor_names = ("InputTensor", "OutputTensor")

    output_tensor: TensorDescriptor | None = None


class LrnGradDescriptor(Descriptor):
    """DML_LOCAL_RESPONSE_NORMALIZATION_GRAD_OPERATOR_DESC."""

    operator = Literal["LOCAL_RESPONSE_NORMALIZATION_GRAD"]
    tensor_names = ("InputTensor", "InputGradientTensor", "OutputGradientTensor")

    input_gradient_tensor: TensorDescriptor | None = None
    output_gradient_tensor: TensorDescriptor | None = None


@lru_cache(maxsize=256)
def _parse_cached(kind: type[Descriptor], text: bytes, what: str) -> Descriptor:
    return kind.parse(jsontext.parse_bytes(text, what))


def parse_either(document: Any) -> Descriptor:
    """Parse a forward or a gradient descriptor. Its type or its tensors' names tell which it is."""
    return (LrnGradDescriptor if _is_gradient(document) else LrnDescriptor).parse(document)


def _is_gradient(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    fields = {folded(key): value for key, value in document.items()}
    return (
        str(fields.get("type")).upper().endswith("_GRAD")
        or any(name.endswith("gradienttensor") for name in fields)
        or _is_gradient(fields.get("desc"))
    )

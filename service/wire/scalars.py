"""LRN's parameters in .npy and /v2 requests, whose tensors carry their own shape and type."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

from .. import presets
from ..errors import InvalidDescriptorError
from ..spec.data_types import DataType
from ..spec.descriptor import Descriptor
from ..spec.fields import with_canonical_keys
from ..spec.hints import folded
from ..spec.jsontext import check_size, unique_keys
from ..spec.layouts import NCHW, Layout, in_nchw_order, parse_layout
from ..spec.parameters import SCALAR_NAMES, checked, scalar

NAMES = (*SCALAR_NAMES, "Layout", "Preset")


def parse_query(query: bytes) -> dict[str, Any]:
    check_size(len(query), "query")
    # Keep "+" as it is, for numbers such as 1e+3. No value contains a space.
    pairs = parse_qsl(query.decode("latin-1").replace("+", "%2B"), keep_blank_values=True)
    return unique_keys([(name, scalar(text)) for name, text in pairs])


class Scalars(NamedTuple):
    fields: dict[str, Any]  # the descriptor's scalar fields, still unchecked
    layout: Layout

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Read either the descriptor's scalar fields, or `Preset` and its framework's arguments."""
        ours = given
        if "preset" in map(folded, given):
            ours = {key: given[key] for key in given if folded(key) in ("preset", "layout")}
        fields = checked("parameters", with_canonical_keys, ours, NAMES)
        if "Preset" in fields:
            arguments = {key: given[key] for key in given if key not in ours}
            try:
                translated = presets.from_name(
                    fields.pop("Preset"), arguments, fields.get("Layout")
                )
            except TypeError as error:
                raise InvalidDescriptorError(f"Preset: {error}") from None
            fields = with_canonical_keys(translated, NAMES) | fields
        layout = checked("Layout", parse_layout, fields.pop("Layout", NCHW))
        return cls(fields, layout)

    def descriptor(
        self,
        kind: type[Descriptor],
        data_type: DataType,
        shape: Sequence[int],
        fortran_order: Sequence[bool],
    ) -> Descriptor:
        """Build a descriptor for dense tensors of `shape`. The output is always in C order."""
        sizes = in_nchw_order(shape, self.layout, missing=1)
        strides = [self._strides(shape, fortran) for fortran in (*fortran_order, False)]
        return kind.from_scalars(self.fields, data_type, sizes, strides)

    def _strides(self, shape: Sequence[int], fortran: bool) -> Sequence[int] | None:
        if self.layout == NCHW and not fortran:
            return None
        inner = (shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape)))
        return in_nchw_order(list(map(math.prod, inner)), self.layout, missing=0)

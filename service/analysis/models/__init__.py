"""Finds the LRN layers of model files. Each format's module has a function `layers(path)`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Layer(NamedTuple):
    name: str
    arguments: Mapping[str, Any]  # for the preset of the model's framework
    input: str  # the tensors' names in the model
    output: str
    sizes: Sequence[int | None]  # N, C, H and W, with None where the file does not fix one
    data_type: str = "FLOAT32"
    overrides: Mapping[str, Any] = {}  # options of the operator that the preset cannot express


def distinct_names(names: Sequence[str]) -> list[str]:
    """Make the names distinct: a repeat gets its position appended, as in norm#3."""
    given, result = set(names), dict[str, None]()
    for position, name in enumerate(names, 1):
        if name in result:
            while name in given or name in result:
                name += f"#{position}"
        result[name] = None
    return list(result)

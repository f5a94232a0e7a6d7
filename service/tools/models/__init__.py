"""Finds the LRN layers of model files. Each format's module has a function `layers(path)`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from service.errors import MalformedRequestError


class Layer(NamedTuple):
    name: str
    arguments: Mapping[str, Any]  # for the preset of the model's framework
    input: str  # the tensors' names in the model
    output: str
    sizes: Sequence[int | None]  # N, C, H and W, with None where the file does not fix one
    data_type: str = "FLOAT32"
    overrides: Mapping[str, Any] = {}  # options of the operator that the preset cannot express
    flaw: str = ""  # why it is not an LRN, for a chain that only looks like one


class OtherFormatError(MalformedRequestError):
    """The file is not in the format that its reader expects."""


def distinct_names(names: Sequence[str]) -> list[str]:
    """Make the names distinct: a repeat gets its position appended, as in norm#3."""
    given, result = set(names), dict[str, None]()
    for position, name in enumerate(names, 1):
        if name in result:
            while name in given or name in result:
                name += f"#{position}"
        result[name] = None
    return list(result)

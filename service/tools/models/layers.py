"""What the readers of every model format return, and how a user picks a layer by its name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from service.errors import InvalidDescriptorError, MalformedRequestError, safe_repr
from service.tools.messages import join_with_and

T = TypeVar("T")

MAX_NAMES_LISTED = 100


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


def select_layers(path: Path, by_name: dict[str, T], only: str | None) -> dict[str, T]:
    """Return the entry that `only` names, or all of them if it is None."""
    if only is None:
        return by_name
    if only not in by_name:
        known = f"one of {list_names(by_name)}" if by_name else "a layer: no LRN was found"
        raise InvalidDescriptorError(f"{path}: {safe_repr(only)} is not {known}")
    return {only: by_name[only]}


def list_names(names: dict[str, Any]) -> str:
    return join_with_and([safe_repr(name, 200) for name in names], MAX_NAMES_LISTED)

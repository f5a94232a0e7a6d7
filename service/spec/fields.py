"""Helps pydantic validate documents whose field names may be spelled in several ways."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import InvalidDescriptorError, safe_repr
from .hints import folded, hint

Model = TypeVar("Model", bound=BaseModel)

_MAX_REPORTED = 3
# Requests with a .npy body and the /v2 routes accept these names, so callers try them here too.
NOT_IN_DESCRIPTORS = {
    "layout": "a descriptor has no Layout: keep Sizes in N, C, H, W order, and give every tensor "
    "Strides, which for NHWC bytes are [H*W*C, 1, W*C, C]; or send a .npy file with ?Layout=",
    "preset": "a descriptor has no Preset: give DirectML's own fields, as service.presets "
    "works them out; or send a .npy file with ?Preset=",
}


def with_canonical_keys(document: Any, names: Collection[str]) -> dict[str, Any]:
    """Copy a JSON object, renaming each key to its match in `names`. Case and "_" are ignored."""
    if not isinstance(document, Mapping):
        raise ValueError(f"expected a JSON object, found {_kind(document)}")
    if all(map(names.__contains__, document)):
        return dict(document)
    known = {folded(name): name for name in names}
    spellings: dict[str, str] = {}
    for key in document:
        name = known.get(folded(key))
        if name is None:
            advice = NOT_IN_DESCRIPTORS.get(folded(key)) or hint(key, names)
            raise ValueError(f"unknown field {safe_repr(key)}; {advice}")
        if name in spellings:
            raise ValueError(
                f"{name} is given twice, as {safe_repr(spellings[name])} and {safe_repr(key)}"
            )
        spellings[name] = key
    return {name: document[key] for name, key in spellings.items()}


def _kind(value: Any) -> str:
    kinds = {str: "a string", list: "an array", bool: "a boolean", type(None): "null"}
    return kinds.get(type(value), "a number")


def validated(model: type[Model], document: Any, what: str, nested: bool = False) -> Model:
    """Validate a document, without repeating it in the error message.

    `what` names the document in errors. If `nested` is true, it also prefixes each field's path.
    """
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = []
        for each in error.errors(include_input=False, include_url=False)[:_MAX_REPORTED]:
            path = [safe_repr(part).strip("'") for part in each["loc"]]  # a key is user text
            place = ".".join([what, *path] if nested else path) or what
            message = "required, but missing" if each["type"] == "missing" else each["msg"]
            problems.append(f"{place}: {message.removeprefix('Value error, ')}")
        raise InvalidDescriptorError("; ".join(problems)) from None

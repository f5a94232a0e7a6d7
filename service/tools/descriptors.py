"""Reads the LRN operators of a descriptor file, a model, or what `lrn check` printed."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import rapidjson

from service import presets
from service.errors import InvalidDescriptorError, LimitExceededError, LrnError, safe_repr
from service.spec import jsontext
from service.spec.data_types import DIRECTML_TYPES
from service.spec.descriptor import Descriptor, parse_either
from service.spec.hints import folded
from service.spec.parameters import UINT_MAX, checked, from_arguments, scalar_fields, whole_number
from service.tools.messages import prefixing_errors
from service.tools.models.layers import (
    MAX_NAMES_LISTED,
    Layer,
    OtherFormatError,
    distinct_names,
    list_names,
    select_layers,
)
from service.tools.models.reading import FORMATS, Format, explaining_formats, read_layers

# The limit is high because a DxDispatch model may hold its tensors' values.
_MAX_JSON_BYTES = 256 << 20
# A JSON file may have any name. With one of these suffixes, a parse error is reported as bad JSON.
# With any other, the file is reported as being in another format.
_JSON_SUFFIXES = (".json", ".jsonc", ".txt", "")
# What `lrn check` prints beside a layer's descriptor.
_LAYER_FIELDS = ("input", "output", "model_data_type", "known_sizes")
_FORMATS_READ = "descriptors in JSON, ONNX models named .onnx, and Caffe's text named .prototxt"


class Operator(NamedTuple):
    descriptor: Descriptor
    # For a layer of an ONNX or Caffe model, the _LAYER_FIELDS that it has.
    layer: dict[str, Any] | None = None
    # False if the model leaves some size open. The descriptor's sizes are then all 1.
    sized: bool = True
    channels: int | None = None  # the channel count of a model's layer, if the model fixes it


def read_operators(path: Path, only: str | None) -> tuple[str | None, dict[str, Operator]]:
    """Return the file's section and its operators by name, or just the one that `only` names.

    The section is "dispatchables" or "layers", or None for a file that is one descriptor.
    """
    with explaining_formats(path, _FORMATS_READ):
        if model_format := FORMATS.get(path.suffix.lower()):
            document = {"layers": _model_layers(path, model_format, only)}
        else:
            document = _read_json(path)
    for section in ("dispatchables", "layers"):
        if (entries := _field(document, section)) is not None:
            break
    else:
        if only is not None:
            raise InvalidDescriptorError(f"{path}: --layer needs a model, found one descriptor")
        with prefixing_errors(path):
            return None, {"": _parse_operator(document)}

    kind = section.removesuffix("s")
    found = {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if _field(entry, "descriptor")
        or "LOCAL_RESPONSE_NORM" in str(_field(entry, "type")).upper()
    }
    if not found:
        raise InvalidDescriptorError(f"{path}: no {kind} is a local response normalization")
    by_name = {}
    for name, entry in select_layers(path, found, only).items():
        with prefixing_errors(f"{path}: {kind} {safe_repr(name)}"):
            by_name[name] = _parse_layer(entry) if kind == "layer" else _parse_operator(entry)
    return section, by_name


def read_operator(path: Path, name: str | None = None) -> Operator:
    _, found = read_operators(path, name)
    first, *others = found.values()
    if others:
        raise InvalidDescriptorError(f"{path}: choose one of {list_names(found)} with --layer")
    return first


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:  # it may be a pipe, whose size is not known
        data = file.read(_MAX_JSON_BYTES + 1)
    try:
        if len(data) > _MAX_JSON_BYTES:
            raise LimitExceededError(f"{path}: expected at most {_MAX_JSON_BYTES} bytes of JSON")
        # Only LF ends a comment in RapidJSON, or counts as a line in an error message.
        text = re.sub(r"\r\n?", "\n", jsontext.decode_text(data, str(path)))
        return jsontext.parse_text(text, str(path), _loads_with_comments)
    except InvalidDescriptorError as error:  # a repeated key
        raise InvalidDescriptorError(f"{path}: {error.detail}") from None
    except LrnError:
        if path.suffix.lower() in _JSON_SUFFIXES:
            raise
        raise OtherFormatError(f"{path}: it is not JSON") from None


class _PairsDecoder(rapidjson.Decoder):
    """Collects each object as a list of pairs, so that a repeated key can be detected."""

    def start_object(self) -> Any:
        return []

    def end_object(self, pairs: Any) -> Any:
        return jsontext.unique_keys(pairs)


def _loads_with_comments(text: str) -> Any:
    """Parse JSON with the comments and trailing commas that DxDispatch allows."""
    data = text.encode(errors="replace")
    try:
        return _PairsDecoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(data)
    except LrnError:
        raise
    except ValueError as error:
        # Users need a line number, but RapidJSON gives only a byte offset, inside its message.
        if found := re.fullmatch(r"Parse error at offset (\d+): (.*?)\.?", str(error)):
            cause, position = found[2], len(data[: int(found[1])].decode(errors="ignore"))
        else:  # from Python 3.13 on, the error for an integer with too many digits has no offset
            number = re.search(r"\d{640}", text)  # 640 is the lowest digit limit that Python allows
            cause, position = str(error), number.start() if number else 0
        raise json.JSONDecodeError(cause, text, position) from None


def _field(document: Any, name: str) -> Any:
    fields = document.items() if isinstance(document, dict) else ()
    return next((value for key, value in fields if folded(key) == name), None)


def _parse_operator(entry: Any) -> Operator:
    """Parse a descriptor, either bare or as `lrn check` prints it with its byte lengths."""
    keys = [key for key in entry if not key.endswith("_bytes")] if isinstance(entry, dict) else []
    return Operator(parse_either(entry["descriptor"] if keys == ["descriptor"] else entry))


def _parse_layer(entry: dict[str, Any]) -> Operator:
    fields = _field(entry, "descriptor")
    details = {name: entry[name] for name in _LAYER_FIELDS if name in entry}
    tensor = _field(fields, "inputtensor")
    if not isinstance(tensor, dict) or _field(tensor, "sizes") is not None:
        descriptor = parse_either(fields)
        return Operator(descriptor, details, channels=descriptor.input_tensor.sizes[1])
    descriptor = parse_either(fields | {"InputTensor": tensor | {"Sizes": [1, 1, 1, 1]}})
    match details.get("known_sizes"):
        case None | [_, None, _, _]:
            channels = None
        case [_, given, _, _]:
            channels = checked("known_sizes", whole_number, given, 1, UINT_MAX)
        case other:
            raise InvalidDescriptorError(f"known_sizes: expected four, found {safe_repr(other)}")
    return Operator(descriptor, details, sized=False, channels=channels)


def _model_layers(path: Path, model_format: Format, only: str | None) -> dict[str, Any]:
    """The model's layers, as `lrn check` prints them."""
    found = read_layers(path, model_format)
    layers = dict(zip(distinct_names([each.name for each in found]), found, strict=True))
    layers = select_layers(path, layers, only)
    if all(each.flaw for each in layers.values()):
        reasons = [
            f"; {safe_repr(name, 200)} looks like one, but {each.flaw}"
            for name, each in layers.items()
        ]
        raise InvalidDescriptorError(
            f"{path}: no LRN was found{''.join(reasons[:MAX_NAMES_LISTED])}"
        )
    entries = {}
    for name, layer in layers.items():
        if not layer.flaw:
            with prefixing_errors(f"{path}: layer {safe_repr(name)}"):
                entries[name] = _layer_entry(model_format.framework, layer)
    return entries


def _layer_entry(framework: str, layer: Layer) -> dict[str, Any]:
    try:
        options: dict[str, Any] = {**presets.from_name(framework, layer.arguments)}
    except TypeError as error:
        raise InvalidDescriptorError(str(error)) from None
    parameters, _ = from_arguments(options.pop("local_size"), {**options, **layer.overrides})
    entry: dict[str, Any] = {"input": layer.input, "output": layer.output}
    tensor = {"DataType": layer.data_type, "Sizes": layer.sizes if all(layer.sizes) else None}
    if layer.data_type not in (each.name for each in DIRECTML_TYPES):
        entry["model_data_type"], tensor["DataType"] = layer.data_type, "FLOAT32"
    if any(layer.sizes) and not all(layer.sizes):
        entry["known_sizes"] = layer.sizes
    return entry | {"descriptor": {"InputTensor": tensor} | scalar_fields(parameters)}

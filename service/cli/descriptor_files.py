"""Reads the LRN operators of a descriptor file, a model, or what `lrn check` printed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from service import presets
from service.analysis.models import Layer
from service.cli.files import check_limit, parsing, regular_file_size
from service.errors import InvalidDescriptorError, LimitExceededError, LrnError, safe_repr
from service.spec import jsontext
from service.spec.data_types import DIRECTML_TYPES
from service.spec.descriptor import Descriptor, parse_either
from service.spec.hints import folded
from service.spec.parameters import from_arguments, scalar_fields

# DxDispatch model files may hold their tensors' values.
_MAX_JSON_BYTES = 256 << 20
# By suffix: the name of the preset and of the reader's module, and the largest file.
_MODEL_FORMATS = {".onnx": ("onnx", 2 << 30), ".prototxt": ("caffe", 4 << 20)}
# What `lrn check` prints beside a layer's descriptor.
_LAYER_FIELDS = ("input", "output", "model_data_type")


class Operator(NamedTuple):
    descriptor: Descriptor
    # For a layer of an ONNX or Caffe model, the _LAYER_FIELDS that it has.
    layer: dict[str, Any] | None = None
    # False if the model does not fix the sizes. The descriptor then has 1 for each.
    sized: bool = True


class Operators(NamedTuple):
    section: str | None  # "dispatchables" or "layers"; None for a file that is one descriptor
    by_name: dict[str, Operator]


def read_operators(path: Path, only: str | None = None) -> Operators:
    """All of the file's operators, or `only` the one with that name."""
    is_model = path.suffix.lower() in _MODEL_FORMATS
    document = {"layers": _model_layers(path)} if is_model else _read_json(path)
    for section in ("dispatchables", "layers"):
        if (entries := _field(document, section)) is not None:
            break
    else:
        if only is not None:
            raise InvalidDescriptorError(f"{path}: --layer needs a model, found one descriptor")
        with naming(path):
            return Operators(None, {"": Operator(parse_either(_without_summary(document)))})

    kind = section.removesuffix("s")
    found = {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if _field(entry, "descriptor")
        or "LOCAL_RESPONSE_NORM" in str(_field(entry, "type")).upper()
    }
    if not found:
        raise InvalidDescriptorError(f"{path}: no {kind} is a local response normalization")
    if only is not None and only not in found:
        raise InvalidDescriptorError(f"{path}: {safe_repr(only)} is not one of {_listed(found)}")
    by_name = {}
    for name in found if only is None else [only]:
        with naming(f"{path}: {kind} {safe_repr(name)}"):
            entry = found[name]
            by_name[name] = (
                _layer(entry)
                if kind == "layer"
                else Operator(parse_either(_without_summary(entry)))
            )
    return Operators(section, by_name)


def read_operator(path: Path, name: str | None = None) -> Operator:
    first, *others = (found := read_operators(path, name).by_name).values()
    if others:
        raise InvalidDescriptorError(f"{path}: choose one of {_listed(found)} with --layer")
    return first


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put the place in front of any error's message."""
    try:
        yield
    except LrnError as error:
        raise type(error)(f"{place}: {error.detail}") from None


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:  # it may be a pipe, whose size is not known
        data = file.read(_MAX_JSON_BYTES + 1)
    if len(data) > _MAX_JSON_BYTES:
        raise LimitExceededError(f"{path}: expected at most {_MAX_JSON_BYTES} bytes of JSON")
    try:
        return jsontext.parse_text(jsontext.decode_text(data, str(path)), str(path), comments=True)
    except LrnError as error:
        if path.suffix.lower() in (".json", ""):
            raise
        advice = f"a model's name must end in {' or '.join(_MODEL_FORMATS)}"
        raise type(error)(f"{error.detail}; {advice}") from None


def _field(document: Any, name: str) -> Any:
    fields = document.items() if isinstance(document, dict) else ()
    return next((value for key, value in fields if folded(key) == name), None)


def _listed(names: dict[str, Any]) -> str:
    return ", ".join(safe_repr(name, 200) for name in names)


def _without_summary(entry: Any) -> Any:
    """The descriptor, if the entry is what `lrn check` prints for one."""
    keys = [key for key in entry if not key.endswith("_bytes")] if isinstance(entry, dict) else []
    return entry["descriptor"] if keys == ["descriptor"] else entry


def _layer(entry: dict[str, Any]) -> Operator:
    fields = _field(entry, "descriptor")
    details = {name: entry[name] for name in _LAYER_FIELDS if name in entry}
    tensor = _field(fields, "inputtensor")
    if not isinstance(tensor, dict) or _field(tensor, "sizes") is not None:
        return Operator(parse_either(fields), details)
    fields = fields | {"InputTensor": tensor | {"Sizes": [1, 1, 1, 1]}}
    return Operator(parse_either(fields), details, sized=False)


def _model_layers(path: Path) -> dict[str, Any]:
    framework, limit = _MODEL_FORMATS[path.suffix.lower()]
    check_limit(path, regular_file_size(path), limit)
    reader = import_module(f"service.analysis.models.{framework}")
    with parsing(path, f"a {path.suffix} model"):
        layers: list[Layer] = list(reader.layers(path))
    entries: dict[str, Any] = {}
    for number, layer in enumerate(layers, 1):
        name = f"{layer.name}#{number}" if layer.name in entries else layer.name
        with naming(f"{path}: layer {safe_repr(name)}"):
            entries[name] = _entry(framework, layer)
    return entries


def _entry(framework: str, layer: Layer) -> dict[str, Any]:
    try:
        options: dict[str, Any] = dict(presets.from_name(framework, layer.arguments))
    except TypeError as error:
        raise InvalidDescriptorError(str(error)) from None
    parameters, _ = from_arguments(options.pop("local_size"), options)
    entry: dict[str, Any] = {"input": layer.input, "output": layer.output}
    tensor = {"DataType": layer.data_type, "Sizes": layer.sizes}
    if layer.data_type not in (each.name for each in DIRECTML_TYPES):
        entry["model_data_type"], tensor["DataType"] = layer.data_type, "FLOAT32"
    return entry | {"descriptor": {"InputTensor": tensor} | scalar_fields(parameters)}

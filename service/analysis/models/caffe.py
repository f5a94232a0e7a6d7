"""The LRN layers of a Caffe .prototxt file, in the `layer` syntax and the older `layers`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import (  # type: ignore[import-untyped]
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    text_format,
)

from service.analysis.models import Layer

Shape = list[int]

_LAYER = {
    "name": "string",
    "bottom": "repeated string",
    "top": "repeated string",
    "input_param": "Input",
    "convolution_param": "Window",
    "pooling_param": "Window",
    "concat_param": "Concat",
    "lrn_param": "Lrn",
}
# The fields that are needed here, and their types. The parser passes over all others.
_SCHEMA = {
    "Net": {
        "input": "repeated string",
        "input_dim": "repeated int32",
        "input_shape": "repeated Shape",
        "layer": "repeated Layer",
        "layers": "repeated OldLayer",
    },
    "Layer": _LAYER | {"type": "string"},
    "OldLayer": _LAYER | {"type": "Word", "layer": "Layer"},
    "Shape": {"dim": "repeated int32"},
    "Input": {"shape": "repeated Shape"},
    "Window": {"num_output": "uint32", "global_pooling": "bool", "ceil_mode": "bool"}
    | {"round_mode": "Word"}
    | dict.fromkeys(["kernel_size", "pad", "stride", "dilation"], "repeated uint32")
    | {f"{name}_{axis}": "uint32" for name in ("kernel", "pad", "stride") for axis in "hw"},
    "Concat": {"axis": "int32", "concat_dim": "uint32"},
    "Lrn": dict.fromkeys(["alpha", "beta", "k"], "double")
    | {"local_size": "uint32", "norm_region": "Region", "engine": "Word"},
}
_REGIONS = ["ACROSS_CHANNELS", "WITHIN_CHANNEL"]
_KEEPS_SHAPE = {"lrn", "relu", "prelu", "elu", "sigmoid", "tanh", "absval", "power", "dropout"}
_KEEPS_SHAPE |= {"batchnorm", "scale", "bias", "eltwise", "split"}


def layers(path: Path) -> Iterator[Layer]:
    net = _parse(path.read_text(json.detect_encoding(path.read_bytes()), "replace"))
    dims = net.get("input_dim", [])
    given = _dims(net.get("input_shape", [])) or [
        dims[at : at + 4] for at in range(0, len(dims), 4)
    ]
    shapes: dict[str, Shape | None] = dict(zip(net.get("input", []), given, strict=False))
    for layer in net.get("layer", []) + net.get("layers", []):
        if "layer" in layer:
            raise ValueError("it has Caffe's first syntax; convert it with upgrade_net_proto_text")
        kind, bottoms, tops = layer.get("type", "").lower(), layer.get("bottom"), layer.get("top")
        inputs = [shapes.get(name) for name in bottoms or []]
        known = [each for each in inputs if each and len(each) == 4 and min(each) > 0]
        shape = _output_shape(kind, layer, known) if inputs and known == inputs else None
        shapes |= dict.fromkeys(tops or [], shape)
        if kind == "input" and (given := _dims(layer.get("input_param", {}).get("shape", []))):
            shapes |= zip(tops or [], given * len(tops or []), strict=False)
        if kind == "lrn":
            arguments = layer.get("lrn_param", {})
            arguments.pop("engine", None)
            top = (tops or [""])[0]
            yield Layer(layer.get("name") or top, arguments, (bottoms or [""])[0], top, shape)


def _dims(shapes: list[dict[str, Any]]) -> list[Shape]:
    return [each.get("dim", []) for each in shapes]


def _parse(text: str) -> dict[str, Any]:
    # Forks of Caffe add enum values, so every upper-case word in the file is made one.
    words = {"DEFAULT", *re.findall(r"\b[A-Z][A-Z0-9_]*\b", text, re.ASCII)} - {*_REGIONS}
    classes = _message_classes({"Word": sorted(words), "Region": _REGIONS})
    try:
        net = text_format.Parse(text, classes["Net"](), allow_unknown_field=True)
        _refuse_unknown_lrn_fields(text)
    except text_format.ParseError as error:
        raise ValueError(re.sub(r"^(\d+):(\d+) :", r"line \1, column \2:", str(error))) from None
    result: dict[str, Any] = json_format.MessageToDict(net, preserving_proto_field_name=True)
    return result


def _refuse_unknown_lrn_fields(text: str) -> None:
    """The parser would pass over a misspelt field too, and its default would be used."""
    tokens, inside, previous = text_format.Tokenizer(text.split("\n")), False, ""
    while not tokens.AtEnd():
        if inside and tokens.token == ":" and previous not in (*_SCHEMA["Lrn"], "lrn_param"):
            raise tokens.ParseErrorPreviousToken(f"lrn_param has no field {previous}")
        previous = tokens.token
        inside = previous == "lrn_param" or (inside and previous not in ("}", ">"))
        tokens.NextToken()


def _message_classes(enums: dict[str, list[str]]) -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    for name, values in enums.items():
        file.enum_type.add(
            name=name, value=[{"name": v, "number": n} for n, v in enumerate(values)]
        )
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, declared) in enumerate(fields.items(), 1):
            label, _, kind = declared.rpartition(" ")
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            label = f"LABEL_{label.upper() or 'OPTIONAL'}"
            message.field.add(name=field, number=number, label=label, **typed)
    classes: dict[str, Any] = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return classes


def _output_shape(kind: str, layer: dict[str, Any], inputs: list[Shape]) -> Shape | None:
    """None for the kinds of layer that are not followed. They seldom come before an LRN."""
    batch, channels, *plane = first = inputs[0]
    options = layer.get(f"{kind}_param", {})
    if kind in _KEEPS_SHAPE:
        return first
    if kind == "concat":
        axis = options.get("concat_dim", options.get("axis", 1)) % 4
        return [*first[:axis], sum(each[axis] for each in inputs), *first[axis + 1 :]]
    if kind not in ("convolution", "pooling"):
        return None
    plane = [_positions(options, at, length, kind == "pooling") for at, length in enumerate(plane)]
    return [batch, options.get("num_output", channels), *plane]


def _positions(options: dict[str, Any], axis: int, length: int, pooling: bool) -> int:
    """How many places a convolution's or a pooling's window takes along H (0) or W (1)."""

    def option(name: str, default: int) -> int:
        both = options.get("kernel_size" if name == "kernel" else name, [default])
        return int(options.get(f"{name}_{'hw'[axis]}", both[axis % len(both)]))

    if options.get("global_pooling"):
        return 1
    pad, stride = option("pad", 0), option("stride", 1) or 1
    room = length + 2 * pad - option("dilation", 1) * (option("kernel", 1) - 1) - 1
    if not pooling or options.get("round_mode") == "FLOOR" or not options.get("ceil_mode", True):
        return room // stride + 1
    # Pooling rounds up, but a last window must not start in the padding.
    count = -(-room // stride) + 1
    return count - (pad > 0 and (count - 1) * stride >= length + pad)

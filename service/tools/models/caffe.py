"""The LRN layers of a Caffe .prototxt file, in any of its three syntaxes."""

import json
import re
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    text_format,
)

from service.tools.models.layers import Layer, OtherFormatError

Shape = list[int | None]  # N, C, H and W, with None for a size that is not known
_UNKNOWN: Shape = [None] * 4

_LAYER = {
    "name": "string",
    "type": "string",
    "bottom": "repeated string",
    "top": "repeated string",
    "input_param": "Input",
    "convolution_param": "Window",
    "pooling_param": "Window",
    "concat_param": "Concat",
    "lrn_param": "Lrn",
}
# The fields that are needed here, and their types. The parser skips all other fields.
_SCHEMA = {
    "Net": {
        "input": "repeated string",
        "input_dim": "repeated int32",
        "input_shape": "repeated Shape",
        "layer": "repeated Layer",
        "layers": "repeated OldLayer",
    },
    "Layer": _LAYER,
    "OldLayer": _LAYER | {"layer": "OldestLayer"},
    "OldestLayer": dict.fromkeys(["name", "type"], "string")
    | dict.fromkeys(["num_output", "kernelsize", "concat_dim", "local_size"], "uint32")
    | dict.fromkeys(["pad", "stride"], "repeated uint32")
    | dict.fromkeys(["alpha", "beta", "k"], "double"),
    "Shape": {"dim": "repeated int32"},
    "Input": {"shape": "repeated Shape"},
    "Window": {"num_output": "uint32", "global_pooling": "bool", "ceil_mode": "bool"}
    | {"round_mode": "string"}
    | dict.fromkeys(["kernel_size", "pad", "stride", "dilation"], "repeated uint32")
    | {f"{name}_{axis}": "uint32" for name in ("kernel", "pad", "stride") for axis in "hw"},
    "Concat": {"axis": "int32", "concat_dim": "uint32"},
    "Lrn": dict.fromkeys(["alpha", "beta", "k"], "double")
    | {"local_size": "uint32", "norm_region": "Region", "engine": "string"},
}
_MAX_LINE = 250_000  # the parser copies the line for each field that it skips
_REGIONS = ["ACROSS_CHANNELS", "WITHIN_CHANNEL"]
_KEEPS_SHAPE = {"lrn", "relu", "prelu", "elu", "sigmoid", "tanh", "absval", "power", "dropout"}
_KEEPS_SHAPE |= {"batchnorm", "scale", "bias", "eltwise", "split"}
# Forks of Caffe add values to these enums, so they are quoted and read as strings.
# The pattern also matches strings and comments, so that their contents are left alone.
_ENUM = re.compile(r"""(["'])(?:\\.|(?!\1).)*+\1?|#.*|\b((?:type|engine|round_mode)\s*:\s*)(\w+)""")
# An enum's value may also be written as its number in caffe.proto.
_CUDNN, _FLOOR = ("CUDNN", "2"), ("FLOOR", "1")
_KINDS = {"3": "concat", "4": "convolution", "6": "dropout", "15": "lrn", "17": "pooling"}
_KINDS |= {"18": "relu", "19": "sigmoid", "22": "split", "23": "tanh", "25": "eltwise"}
_KINDS |= {"26": "power", "35": "absval", "conv": "convolution", "pool": "pooling"}


def layers(path: Path) -> list[Layer]:
    text = path.read_text(json.detect_encoding(path.read_bytes()), "replace")
    if "\0" in text:
        raise OtherFormatError(f"{path}: it is not text")
    return list(_layers(_parse(text)))


def _layers(net: dict[str, Any]) -> Iterator[Layer]:
    dims = net.get("input_dim", [])
    given = net.get("input_shape") or [{"dim": dims[at : at + 4]} for at in range(0, len(dims), 4)]
    shapes = dict(zip(net.get("input", []), map(_declared_shape, given), strict=False))
    for layer in map(_upgraded, net.get("layer", []) + net.get("layers", [])):
        kind, bottoms, tops = layer["type"], layer.get("bottom", [""]), layer.get("top", [""])
        shape = _output_shape(layer, [shapes.get(name, _UNKNOWN) for name in bottoms])
        shape = [size if size and 0 < size < 2**32 else None for size in shape]
        given = layer.get("input_param", {}).get("shape", []) if kind == "input" else []
        shapes |= zip(tops, cycle([*map(_declared_shape, given)] or [shape]), strict=False)
        if kind == "lrn":
            arguments = layer.get("lrn_param", {})
            # Caffe's own engine ignores k within a channel. Its cuDNN engine does not.
            uses_k = arguments.pop("engine", None) in _CUDNN and "k" in arguments
            overrides = {"bias": arguments["k"]} if uses_k else {}
            name = layer.get("name") or tops[0]
            yield Layer(name, arguments, bottoms[0], tops[0], shape, overrides=overrides)


def _declared_shape(shape: dict[str, Any]) -> Shape:
    dims = shape.get("dim", [])
    return [size if size > 0 else None for size in dims] if len(dims) == 4 else _UNKNOWN


def _upgraded(layer: dict[str, Any]) -> dict[str, Any]:
    """Convert a layer from any syntax to the newest one, with its type in lower case."""
    oldest = layer.get("layer", {})
    kind = (layer | oldest).get("type", "").lower()
    kind = _KINDS.get(kind, kind)
    if oldest:
        options = oldest | {"kernel_size": [oldest.get("kernelsize", 1)]}
        if kind == "lrn":
            options = {name: value for name, value in oldest.items() if name in _SCHEMA["Lrn"]}
        layer = layer | {"name": oldest.get("name"), f"{kind}_param": options}
    return layer | {"type": kind}


def _parse(text: str) -> dict[str, Any]:
    if re.search(r"^[< \t]*ir_version *:", text, re.MULTILINE):
        raise ValueError("it is an ONNX model as text; save it in binary form, named .onnx")
    if max(map(len, text.split("\n"))) > _MAX_LINE:
        raise ValueError(f"a line has more than {_MAX_LINE} characters")
    text = _ENUM.sub(lambda found: f'{found[2]}"{found[3]}"' if found[2] else found[0], text)
    try:
        net = text_format.Parse(text, _net_class()(), allow_unknown_field=True)
        _refuse_unknown_lrn_fields(text)
    except text_format.ParseError as error:
        raise ValueError(re.sub(r"^(\d+):(\d+) :", r"line \1, column \2:", str(error))) from None
    result: dict[str, Any] = json_format.MessageToDict(net, preserving_proto_field_name=True)
    return result


def _refuse_unknown_lrn_fields(text: str) -> None:
    """Refuse a misspelt field of lrn_param, which the parser would skip in favour of a default."""
    tokens, inside, previous = text_format.Tokenizer(text.split("\n")), False, ""
    while not tokens.AtEnd():
        if inside and tokens.token == ":" and previous not in (*_SCHEMA["Lrn"], "lrn_param"):
            message: Any = f"lrn_param has no field {previous}"  # the library's stubs mistype it
            raise tokens.ParseErrorPreviousToken(message)
        previous = tokens.token
        inside = previous == "lrn_param" or (inside and previous not in ("}", ">"))
        tokens.NextToken()


def _net_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    file.enum_type.add(
        name="Region", value=[{"name": v, "number": n} for n, v in enumerate(_REGIONS)]
    )
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, declared) in enumerate(fields.items(), 1):
            label, _, kind = declared.rpartition(" ")
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            label = f"LABEL_{label.upper() or 'OPTIONAL'}"
            message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["Net"]


def _output_shape(layer: dict[str, Any], inputs: list[Shape]) -> Shape:
    """The sizes of a layer's output. They are known only for types that often precede an LRN."""
    batch, channels, *plane = first = inputs[0]
    kind = layer["type"]
    options = layer.get(f"{kind}_param", {})
    if kind in _KEEPS_SHAPE:
        return first
    if kind == "concat":
        axis = options.get("concat_dim", options.get("axis", 1)) % 4
        parts = [each[axis] or 0 for each in inputs]
        return [*first[:axis], sum(parts) if all(parts) else None, *first[axis + 1 :]]
    if kind not in ("convolution", "pooling", "padding"):
        return _UNKNOWN
    plane = [
        n and _output_length(options, axis, n, kind == "pooling") for axis, n in enumerate(plane)
    ]
    return [batch, options.get("num_output") if kind == "convolution" else channels, *plane]


def _output_length(options: dict[str, Any], axis: int, length: int, pooling: bool) -> int:
    """The length of a convolution's or a pooling's output along H (axis 0) or W (axis 1)."""

    def option(name: str, default: int) -> int:
        both = options.get("kernel_size" if name == "kernel" else name, [default])
        return int(options.get(f"{name}_{'hw'[axis]}", both[axis % len(both)]))

    if options.get("global_pooling"):
        return 1
    pad, stride = option("pad", 0), option("stride", 1) or 1
    room = length + 2 * pad - option("dilation", 1) * (option("kernel", 1) - 1) - 1
    if not pooling or options.get("round_mode") in _FLOOR or not options.get("ceil_mode", True):
        return room // stride + 1
    # Pooling rounds up, but a last window must not start in the padding.
    count = -(-room // stride) + 1
    return count - (pad > 0 and (count - 1) * stride >= length + pad)

"""Check a descriptor file, or list the LRN layers of a model.

A model is an .onnx file, a Caffe .prototxt or a DxDispatch .json. Each descriptor is printed
normalised, and what is printed can be given to --descriptor.
"""

import argparse
from pathlib import Path
from typing import Any

from service.cli.terminal import print_json
from service.errors import InvalidDescriptorError, safe_repr
from service.tools.descriptors import Operator, read_operators
from service.tools.messages import prefixing_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a descriptor in JSON, or a model")
    parser.add_argument("--layer", metavar="NAME", help="only this layer of a model")
    parser.add_argument(
        "--directml",
        action="store_true",
        help="print only DirectML's own fields, and refuse what DirectML cannot take",
    )


def execute(arguments: argparse.Namespace) -> int:
    section, operators = read_operators(arguments.file, arguments.layer)
    entries = {}
    for name, operator in operators.items():
        with prefixing_errors(
            f"{arguments.file}: {safe_repr(name)}" if section else arguments.file
        ):
            entries[name] = _entry(operator, arguments.directml)
    print_json({section: entries} if section else entries[""])
    return 0


def _entry(operator: Operator, directml: bool) -> dict[str, Any]:
    descriptor, layer = operator.descriptor, operator.layer
    entry: dict[str, Any]
    if directml:
        if data_type := (layer or {}).get("model_data_type"):
            raise InvalidDescriptorError(
                f"DirectML takes FLOAT32 or FLOAT16, and the model has {safe_repr(data_type)}"
            )
        entry = {"descriptor": descriptor.for_directml()}
    elif layer is None:
        entry = descriptor.summary()
    else:
        entry = layer | {"descriptor": descriptor.normalised()}
    for name in () if operator.sized else descriptor.tensor_names:
        del entry["descriptor"][name]["Sizes"]
    return entry

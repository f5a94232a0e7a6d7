"""Check a descriptor file, or every LRN operator of a DxDispatch model file.

Prints each one normalised, with the byte lengths that it implies.
"""

import argparse
from pathlib import Path
from typing import Any

from service.cli.files import read_json
from service.cli.terminal import print_json
from service.errors import InvalidDescriptorError, LrnError, safe_repr
from service.spec.descriptor import Descriptor, parse_either
from service.spec.hints import folded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a JSON file")


def execute(arguments: argparse.Namespace) -> int:
    found = read_descriptors(arguments.file)
    summaries = {name: descriptor.summary() for name, descriptor in found.items()}
    print_json(summaries.get(None) or {"dispatchables": summaries})
    return 0


def read_descriptors(path: Path) -> dict[str | None, Descriptor]:
    """A model's LRN operators by name, or a bare descriptor under None."""
    document = read_json(path)
    dispatchables = _field(document, "dispatchables")
    if dispatchables is None:
        return {None: _parse(str(path), document)}
    operators: dict[str | None, Descriptor] = {
        name: _parse(f"{path}: dispatchable {safe_repr(name)}", each)
        for name, each in (dispatchables.items() if isinstance(dispatchables, dict) else ())
        if "LOCAL_RESPONSE_NORM" in str(_field(each, "type")).upper()
    }
    if not operators:
        raise InvalidDescriptorError(f"{path}: no dispatchable is a local response normalization")
    return operators


def _field(document: Any, name: str) -> Any:
    fields = document.items() if isinstance(document, dict) else ()
    return next((value for key, value in fields if folded(key) == name), None)


def _parse(place: str, document: Any) -> Descriptor:
    try:
        return parse_either(document)
    except LrnError as error:
        raise type(error)(f"{place}: {error.detail}") from None

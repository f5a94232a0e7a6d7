"""The weights that an ONNX model keeps in files of their own."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import Message
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo

from service.errors import safe_repr
from service.tools.models.onnx import load

_ALIGNMENT = 1 << 16  # runtimes can memory-map a tensor if its offset is a multiple of this


class Weights:
    """The external tensors of the model that was read from `path`, by the file that holds them."""

    def __init__(self, model: ModelProto, path: Path) -> None:
        self._path = path
        self.files: dict[Path, list[TensorProto]] = {}
        for tensor in _external_tensors(model):
            file = path.parent / ExternalDataInfo(tensor).location
            self.files.setdefault(file.resolve(), []).append(tensor)

    def check(self) -> None:
        """Raise ValueError unless each tensor lies within a file in the model's folder."""
        # In a download cache, the model and its weights may both be links into another folder.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        for file, tensors in self.files.items():
            name = safe_repr(ExternalDataInfo(tensors[0]).location)
            if not any(map(file.is_relative_to, folders)):
                raise ValueError(f"its weights {name} lie outside its folder")
            if not file.is_file():
                raise ValueError(f"its weights {name} are missing")
            spans = [ExternalDataInfo(each) for each in tensors]
            if any((each.offset or 0) + (each.length or 0) > file.stat().st_size for each in spans):
                raise ValueError(f"its weights {name} are cut short")

    def copy_to(self, target: BinaryIO, location: str) -> None:
        """Join the files into one, and make the model refer to that by the name `location`."""
        for file, tensors in self.files.items():
            target.write(bytes(-target.tell() % _ALIGNMENT))
            start = target.tell()
            with file.open("rb") as source:
                shutil.copyfileobj(source, target)
            for tensor in tensors:
                span = ExternalDataInfo(tensor)
                offset = start + (span.offset or 0)
                length = target.tell() - offset if span.length is None else span.length
                del tensor.external_data[:]
                for key, value in (("location", location), ("offset", offset), ("length", length)):
                    tensor.external_data.add(key=key, value=str(value))


def files_of(path: Path) -> list[Path]:
    """The files that hold the weights of the model at this path."""
    return list(Weights(load(path), path).files)


def _external_tensors(message: Message) -> Iterator[TensorProto]:
    """Yield the external tensors of initializers, attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.name not in ("input", "output", "value_info"):
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(each)

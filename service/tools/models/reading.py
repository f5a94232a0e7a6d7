"""Opens ONNX and Caffe models, within limits on their size and on the cost of reading them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, TypeVar

from service.errors import MalformedRequestError
from service.tools.files.bounded import Limits, read_bounded
from service.tools.files.opening import check_limit, map_file
from service.tools.models.layers import Layer, OtherFormatError

T = TypeVar("T")

# The time and memory allowed for reading the smallest model. A larger model gets more of both.
_BASE_SECONDS = 20
_BASE_BYTES = 1 << 30


class Format(NamedTuple):
    framework: str  # the name of its preset, and of its reader's module
    title: str
    max_bytes: int


ONNX = Format("onnx", "an ONNX model", 2 << 30)
_CAFFE = Format("caffe", "a Caffe model", 4 << 20)
FORMATS = {".onnx": ONNX, ".prototxt": _CAFFE, ".pt": _CAFFE}


@contextmanager
def explaining_formats(path: Path, formats: str) -> Iterator[None]:
    """If the block finds the file in another format, say which ones this command reads."""
    try:
        yield
    except OtherFormatError:
        raise MalformedRequestError(
            f"{path}: it is damaged or in another format. This command reads {formats}. "
            "docs/rewrite.md shows how to convert a model to ONNX"
        ) from None


def read_model(path: Path, model_format: Format, read: Callable[[], T]) -> T:
    """Call a function that reads the model, in a child process with limits."""
    size = len(map_file(path))
    check_limit(path, size, model_format.max_bytes, f" in {model_format.title}")
    limits = Limits(_BASE_SECONDS + size // 1000, _BASE_BYTES + 8 * size)
    return read_bounded(path, model_format.title, limits, read)


def read_layers(path: Path, model_format: Format) -> list[Layer]:
    reader = import_module(f"service.tools.models.{model_format.framework}")
    layers: Callable[[Path], list[Layer]] = reader.layers
    return read_model(path, model_format, partial(layers, path))


def weights_files(model: Path) -> list[Path]:
    """The other files that hold a model's weights. Only an ONNX model names them."""
    if FORMATS.get(model.suffix.lower()) != ONNX:
        return []
    from service.tools.models import weights  # it needs the extra `tools`

    return read_model(model, ONNX, partial(weights.files_of, model))

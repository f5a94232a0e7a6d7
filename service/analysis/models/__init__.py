"""Finds the LRN layers of model files. Each format's module has a function `layers(path)`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Layer(NamedTuple):
    name: str
    arguments: Mapping[str, Any]  # for the preset of the model's framework
    input: str  # the tensors' names in the model
    output: str
    sizes: Sequence[int] | None  # N, C, H and W, if the file fixes them all
    data_type: str = "FLOAT32"

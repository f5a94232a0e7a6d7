"""The LRN layers of an ONNX model, as nodes or as chains, in its subgraphs and functions too."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, NodeProto, TensorProto

from service.errors import LimitExceededError
from service.tools.models import probes
from service.tools.models.chains import Chain, Finder
from service.tools.models.graphs import Reader, Scope
from service.tools.models.layers import Layer, OtherFormatError, distinct_names
from service.tools.models.nodes import Shape, attributes, op_type


class LrnMatch(NamedTuple):
    """An LRN in a model. If `flaw` is set, it is a chain that only looks like an LRN."""

    scope: Scope
    position: int  # of the node that gives the result
    input: str
    arguments: dict[str, Any]  # an LRN node's attributes, or what they would be for the chain
    overrides: dict[str, Any]  # options that the onnx preset cannot express
    chain: Chain | None = None
    flaw: str = ""

    @property
    def node(self) -> NodeProto:
        return self.scope.nodes[self.position]

    def outer_name(self, name: str) -> str:
        return self.scope.outer_names.get(name, name)


def load(path: Path) -> ModelProto:
    """Load a model, without its external weights."""
    with suppress(DecodeError):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.HasField("graph"):
            return model
    raise OtherFormatError(f"{path}: it is not an ONNX model")


def serialized(model: ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise LimitExceededError(
            "the new model would pass ONNX's limit of 2 GiB; keep its weights in external files"
        ) from None


def layers(path: Path) -> list[Layer]:
    matches = find(Reader(load(path), path.parent))
    return [_as_layer(name, found) for name, found in matches.items()]


def _as_layer(name: str, found: LrnMatch) -> Layer:
    dtype, shape = found.scope.type(found.input)
    type_name = {0: "UNKNOWN", 1: "FLOAT32"}.get(dtype) or TensorProto.DataType.Name(dtype)
    arguments = found.arguments
    if not found.chain:
        arguments = {key: _as_written(value) for key, value in arguments.items()}
    x, y = map(found.outer_name, (found.input, found.node.output[0]))
    return Layer(name, arguments, x, y, _sizes(shape), type_name, found.overrides, found.flaw)


def find(reader: Reader) -> dict[str, LrnMatch]:
    """Return the model's layers in order, each named after its last node or else its output."""
    layers = list(_in_scope(reader.main))
    names = [each.node.name or each.outer_name(each.node.output[0]) for each in layers]
    # Protocol buffers give bytes for a string that is damaged.
    for name, each in zip(names, layers, strict=True):
        if any(isinstance(text, bytes) for text in (name, each.input, each.node.output[0])):
            raise ValueError("an LRN node has a name that is not UTF-8")
    return dict(zip(distinct_names(names), layers, strict=True))


def _in_scope(scope: Scope) -> Iterator[LrnMatch]:
    chains = {chain.nodes[-1]: chain for chain in Finder(scope).chains()}
    for at, node in enumerate(scope.nodes):
        if op_type(node) == "LRN":
            yield LrnMatch(scope, at, node.input[0], attributes(node), {})
        elif at in chains:
            yield _match_of_chain(scope, chains[at])
        for inner in scope.inner.get(at, []):
            yield from _in_scope(inner)


def _match_of_chain(scope: Scope, chain: Chain) -> LrnMatch:
    found = LrnMatch(scope, chain.nodes[-1], chain.input, {}, {}, chain)
    try:
        parameters = probes.confirm(scope, chain)
    except probes.UnconfirmedError as error:
        return found._replace(flaw=str(error))
    scope.update_type(found.node.output[0], scope.type(chain.input))
    # The coefficients are products of rounded constants, such as 5 times 0.0001 / 5.
    tolerance = 1e-15 if scope.type(chain.input).dtype == TensorProto.DOUBLE else 4e-7
    alpha, beta, bias = (_shortest(value, tolerance) for value in parameters[1:4])
    arguments = {"size": parameters.local_size, "alpha": alpha, "beta": beta, "bias": bias}
    overrides = {"even_window": parameters.even_window, "cross_channel": parameters.cross_channel}
    return found._replace(arguments=arguments, overrides=overrides)


def _shortest(value: float, tolerance: float) -> float:
    """The number with the fewest digits that is this close to the value."""
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next((each for each in rounded if math.isclose(each, value, rel_tol=tolerance)), value)


def _as_written(value: Any) -> Any:
    """Shorten a float32 attribute, so that 0.0001 does not print as 9.999999747378752e-05."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _sizes(shape: Shape | None) -> list[int | None]:
    if shape is None or len(shape) < 2:
        return [None] * 4
    batch, channels, *rest = (size if isinstance(size, int) else 0 for size in shape)
    # ONNX takes any number of axes after C. None of them is summed over, so they can be merged.
    return [size or None for size in (batch, channels, math.prod(rest[:-1]), math.prod(rest[-1:]))]

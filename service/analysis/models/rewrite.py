"""Rewrites the LRN layers of an ONNX model, each only if its new form has been tried."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from onnx import TensorProto

from service import presets
from service.analysis.models import forms, probes
from service.analysis.models.chains import FLOAT_TYPES, HALF_TYPES
from service.analysis.models.editor import Editor
from service.analysis.models.graphs import Node, Reader, Scope, operator
from service.analysis.models.onnx import Found
from service.analysis.models.probes import UnconfirmedError
from service.errors import LrnError
from service.spec.parameters import Parameters, from_arguments

_MIN_OPSET = 7  # before it, operators broadcast only on request
# The operator's own bounds: 1 ulp in the 16-bit types.
_BOUNDS = {TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7}
_FLOAT_BOUND = 1e-5


class LayerResult(NamedTuple):
    error: float | None = None  # the largest relative error, if the layer was rewritten
    reason: str | None = None  # why the layer was left as it is


def rewrite(reader: Reader, layers: Mapping[str, Found], to: str) -> dict[str, LayerResult]:
    """Change the reader's model, so that these layers have the form `to`."""
    editor, outcomes = Editor(reader), {}
    for name, found in layers.items():
        try:
            nodes, error = _replacement(found, to)
        except UnconfirmedError as reason:
            outcomes[name] = LayerResult(reason=str(reason))
        else:
            outcomes[name] = LayerResult(error)
            editor.replace(found, nodes)
    editor.apply()
    return outcomes


def _replacement(found: Found, to: str) -> tuple[list[Node], float]:
    scope, chain = found.scope, found.chain
    dtype, shape = scope.type(found.input)
    if found.flaw:
        raise UnconfirmedError(found.flaw)
    try:
        options: dict[str, Any] = {**presets.from_name("onnx", found.arguments), **found.overrides}
    except (TypeError, LrnError) as error:
        raise UnconfirmedError(str(error)) from None
    parameters, _ = from_arguments(options.pop("local_size"), options)
    if not chain and to == "lrn" and parameters.bias % 1 == 0:
        raise UnconfirmedError("it is an LRN node already")
    if chain and to == "portable" and _is_portable(scope, chain.nodes):
        raise UnconfirmedError("it is portable already")
    if chain and chain.shared:
        raise UnconfirmedError("its inner values are used elsewhere")
    if scope.opset < _MIN_OPSET:
        raise UnconfirmedError(f"its opset is below {_MIN_OPSET}; try onnx.version_converter")
    if dtype not in FLOAT_TYPES:
        raise UnconfirmedError("it is not known to compute in a float type")
    if shape is not None and len(shape) < 2:
        raise UnconfirmedError("its input has no channels")
    channels = shape[1] if shape and isinstance(shape[1], int) else None
    place = forms.Place(scope.opset, dtype, len(shape) if shape else None, channels)
    return _tried(to, parameters, place)


def _is_portable(scope: Scope, positions: Sequence[int]) -> bool:
    nodes = [scope.nodes[at] for at in positions]
    return not any(
        operator(node) in ("AveragePool", "If")
        or (operator(node) != "Cast" and scope.type(node.output[0]).dtype in HALF_TYPES)
        for node in nodes
    )


@lru_cache(maxsize=1024)
def _tried(to: str, parameters: Parameters, place: forms.Place) -> tuple[list[Node], float]:
    """The layer's new nodes, and their error on seeded data."""
    channels = parameters.local_size + 2
    shape = [2, min(place.channels or channels, channels), 3, *[1] * 64][: place.rank or 4]
    try:
        nodes = forms.FORMS[to](parameters, place)
        error = probes.layer_error(nodes, forms.INPUT, place.dtype, shape, place.opset, parameters)
    except UnconfirmedError:
        raise
    except Exception as failure:  # the reference implementation raises all sorts of things
        raise UnconfirmedError(f"its new form could not be run: {failure}") from None
    if not error <= _BOUNDS.get(place.dtype, _FLOAT_BOUND):
        raise UnconfirmedError(f"its new form would be off by {error:.1e} on seeded data")
    return nodes, error

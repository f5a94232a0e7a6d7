"""Rewrites the LRN layers of an ONNX model. Each layer's new form must first pass a trial run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, version_converter

from service import presets
from service.errors import InvalidDescriptorError, LrnError
from service.spec.parameters import Parameters, from_arguments
from service.tools.models import forms, probes
from service.tools.models.editor import Editor
from service.tools.models.forms import NodeContext
from service.tools.models.graphs import Reader, check_calls, opset_of
from service.tools.models.nodes import FLOAT_TYPES, attributes
from service.tools.models.onnx import LrnMatch
from service.tools.models.probes import UnconfirmedError

_MIN_OPSET = 7  # in older opsets, operators broadcast only if an attribute asks for it
# The relative error that a new layer may have. In the 16-bit types, it is 1 ulp.
_BOUNDS: dict[int, float] = {TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7}
_FLOAT_BOUND = 1e-5


class LayerResult(NamedTuple):
    error: float | None = None  # the largest relative error, if the layer was rewritten
    reason: str | None = None  # why the layer was left as it is
    is_unfinished: bool = False  # whether it is an LRN that could not be given the requested form
    parameters: Parameters | None = None  # if it was rewritten


def with_opset(model: ModelProto, opset: int) -> ModelProto:
    """Convert the model to another opset."""
    if opset == opset_of(model):
        return model
    check_calls(model)
    try:
        # The converter drops functions, so inline them. It drops sparse initializers too.
        converted = version_converter.convert_version(_inlined(model), opset)
    except Exception as error:  # the converter raises all sorts of things
        reason = str(error).strip().rpartition("failed: ")[2].partition("\n")[0][:200]
        raise InvalidDescriptorError(f"it cannot be converted to opset {opset}: {reason}") from None
    if not converted.graph.sparse_initializer:
        converted.graph.sparse_initializer.extend(model.graph.sparse_initializer)
    return converted


def _inlined(model: ModelProto) -> ModelProto:
    """Inline the model's functions. `onnx.inliner` would lose the defaults of their attributes."""
    if not model.functions:
        return model
    from onnx_ir import from_proto, to_proto  # it loads SymPy, which is slow
    from onnx_ir.passes.common import InlinePass

    return to_proto(InlinePass()(from_proto(model)).model)


def rewrite(
    reader: Reader, layers: Mapping[str, LrnMatch], to: str, nudge: int = 0
) -> dict[str, LayerResult]:
    """Change the reader's model, so that these layers have the form `to`.

    A `nudge` of 1 or -1 moves each new layer's result up or down by the operator's bound on its
    error. That shows how much the rest of the model magnifies rounding.
    """
    editor = Editor(reader)
    results = {}
    for name, layer in layers.items():
        try:
            results[name] = _rewrite_layer(editor, layer, to, nudge)
        except UnconfirmedError as reason:
            has_the_form = to == "lrn" and not layer.chain
            results[name] = LayerResult(reason=str(reason), is_unfinished=not has_the_form)
    editor.apply()
    return results


def _rewrite_layer(editor: Editor, layer: LrnMatch, to: str, nudge: int) -> LayerResult:
    if layer.flaw:
        return LayerResult(reason=layer.flaw)
    parameters, chain = _parameters(layer), layer.chain
    if not chain and to == "lrn" and forms.is_int32(parameters.bias):
        return LayerResult(reason="it is an LRN node already")
    if not parameters.cross_channel:
        raise UnconfirmedError("it is within a channel, and both forms are across channels")
    context = _context(layer)
    if not chain and to == "lrn":  # only the node's bias changes, so its rank need not be known
        context = context._replace(rank=context.rank or 4)
    nodes, error = _checked_form(to, parameters, context)
    old_nodes = [layer.scope.nodes[at] for at in chain.nodes] if chain else []
    if _structure(old_nodes, layer.input) == _structure(nodes, forms.INPUT):
        return LayerResult(reason="it is portable already")
    if chain and chain.shared:
        raise UnconfirmedError("its inner values are used elsewhere")
    if nudge:
        nodes = forms.scaled(nodes, context, 1 + nudge * _BOUNDS.get(context.dtype, _FLOAT_BOUND))
    editor.replace(layer, nodes)
    return LayerResult(error, parameters=parameters)


def _parameters(layer: LrnMatch) -> Parameters:
    try:
        options: dict[str, Any] = {**presets.from_name("onnx", layer.arguments), **layer.overrides}
    except (TypeError, LrnError) as error:
        raise UnconfirmedError(str(error)) from None
    return from_arguments(options.pop("local_size"), options)[0]


def _context(layer: LrnMatch) -> NodeContext:
    scope = layer.scope
    dtype, shape = scope.type(layer.input)
    if scope.opset < _MIN_OPSET:
        raise UnconfirmedError(f"its opset is below {_MIN_OPSET}; add --opset 13")
    if not dtype:
        before = scope.producer(layer.input)
        cause = f", which comes from {before.domain}.{before.op_type}" if before else ""
        raise UnconfirmedError(
            f"the model does not state the type of its input{cause}; "
            "rewrite the model before a runtime optimises it"
        )
    if dtype not in FLOAT_TYPES:
        raise UnconfirmedError("it does not compute in a float type")
    if shape is not None and len(shape) < 2:
        raise UnconfirmedError("its input has no channels")
    channels = shape[1] if shape and isinstance(shape[1], int) else None
    return NodeContext(scope.opset, dtype, len(shape) if shape else None, channels)


def _structure(nodes: Iterable[NodeProto], x: str) -> Counter[tuple[Any, ...]]:
    """Describe what the nodes do to x, ignoring their names, their order and their constants."""
    depths, steps = {x: 0}, Counter[tuple[Any, ...]]()
    for node in nodes:
        if inputs := sorted(depths[name] for name in node.input if name in depths):
            depths[node.output[0]] = inputs[-1] + 1
            steps[node.op_type, attributes(node).get("mode"), *inputs] += 1
    return steps


@lru_cache(maxsize=1024)
def _checked_form(
    to: str, parameters: Parameters, context: NodeContext
) -> tuple[list[NodeProto], float]:
    """Build a layer's new nodes, check them on seeded data, and return them with their error."""
    opset, dtype, rank, channels = context
    enough = parameters.local_size + 2
    shape = [2, min(channels or enough, enough), 3, *[1] * 64][: rank or 4]
    try:
        nodes = forms.FORMS[to](parameters, context)
        error = probes.layer_error(nodes, forms.INPUT, dtype, shape, opset, parameters)
    except UnconfirmedError:
        raise
    except Exception as failure:  # the reference implementation raises all sorts of things
        raise UnconfirmedError(f"its new form could not be run: {failure}") from None
    if not error <= _BOUNDS.get(dtype, _FLOAT_BOUND):
        raise UnconfirmedError(f"its new form would be off by {error:.1e} on seeded data")
    return nodes, error

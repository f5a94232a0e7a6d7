"""Runs a rewrite from start to finish: reads the model, changes it, verifies it and writes it."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from service.errors import LrnError
from service.spec.arrays import Array
from service.tools.files.outputs import check_output, replacing
from service.tools.files.tensors import read_named
from service.tools.messages import UsageError, prefixing_errors
from service.tools.models import onnx as onnx_models
from service.tools.models import verify
from service.tools.models.graphs import Reader
from service.tools.models.layers import select_layers
from service.tools.models.reading import ONNX, explaining_formats, read_model, weights_files
from service.tools.models.rewrite import LayerResult, rewrite, with_opset
from service.tools.models.weights import Weights


class Request(NamedTuple):
    model: Path
    output: str
    to: str
    layer: str | None
    opset: int | None
    verify: bool
    inputs: str | None  # a tensor file to verify with
    rtol: float | None


class Outcome(NamedTuple):
    layers: dict[str, LayerResult]
    verdict: verify.Verdict | None  # the output was written unless this has a failure


class _RejectedError(Exception):
    """The new model failed its verification, so it must not replace the output."""


def rewrite_file(request: Request) -> Outcome:
    path, output = request.model, request.output
    in_place = check_output(output) == path.resolve()
    with explaining_formats(path, "only ONNX models"):
        layers, data = _rewritten(request)
    model = onnx.load_from_string(data)
    weights = Weights(model, path)
    # A model that is rewritten in place keeps its weight files.
    paths = [_weights_path(output), output] if weights.files and not in_place else [output]
    inputs = _inputs(request, model, layers) if request.verify else None
    verdict = None
    with (
        suppress(_RejectedError),
        replacing(*paths, keep=[*weights.files], sources=[path, *weights.files]) as files,
    ):
        folder = path.parent
        if len(files) > 1:
            weights.copy_to(files[0], Path(paths[0]).name)
            files[0].flush()
            data, folder = onnx_models.serialized(model), Path(files[0].name).parent
        if inputs is not None:
            old, new = verify.Runnable(path, path.parent), verify.Runnable(data, folder)
            verdict = verify.verify(old, new, inputs, request.rtol, partial(_nudged, request))
            if verdict.failure:
                raise _RejectedError
        files[-1].write(data)
    return Outcome(layers, verdict)


def _rewritten(request: Request, nudge: int = 0) -> tuple[dict[str, LayerResult], bytes]:
    return read_model(request.model, ONNX, partial(_rewrite_in_child, request, nudge))


def _rewrite_in_child(request: Request, nudge: int) -> tuple[dict[str, LayerResult], bytes]:
    path = request.model
    model = onnx_models.load(path)
    Weights(model, path).check()
    if request.opset:
        with prefixing_errors(path):
            model = with_opset(model, request.opset)
    reader = Reader(model, path.parent)
    layers = select_layers(path, onnx_models.find(reader), request.layer)
    results = rewrite(reader, layers, request.to, nudge)
    return results, onnx_models.serialized(model)


def _nudged(request: Request, direction: int) -> verify.Runnable:
    _, data = _rewritten(request, direction)
    return verify.Runnable(data, request.model.parent)


def _inputs(
    request: Request, model: onnx.ModelProto, layers: dict[str, LayerResult]
) -> dict[str, Array]:
    types = verify.input_types(model)
    if request.inputs:
        return verify.checked_inputs(types, read_named(request.inputs, list(types)))
    rewritten = [each.parameters for each in layers.values() if each.parameters]
    return verify.seeded_inputs(types, rewritten)


def _weights_path(output: str) -> str:
    """Return the path for the output's weights. Refuse to replace another model's file."""
    path = Path(f"{output}.data")
    with suppress(LrnError, OSError):
        if not path.exists() or path.resolve() in weights_files(Path(output)):
            return str(path)
    raise UsageError(f"--output: its weights would replace {path}, which may be another model's")

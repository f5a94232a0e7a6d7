"""Runs a model before and after a rewrite in ONNX Runtime, and compares the outputs."""

import math
import os
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper

from service.errors import InvalidTensorError, safe_repr
from service.spec.arrays import Array
from service.spec.parameters import Parameters
from service.tools.models.nodes import Shape, Type

# Always allow this much difference, because the runtime may pick other convolution kernels for the
# new graph, and those round differently.
_LEAST_BOUND = 1e-4
_NUDGE_MARGIN = 4  # the bound is this multiple of how far a nudge to the new layers moves an output
# The sizes of seeded inputs, where the model does not fix them.
_IMAGE_SIDE, _VOLUME_SIDE = 224, 32


class Runnable(NamedTuple):
    model: Path | bytes
    folder: Path  # where its external weights are


class OutputResult(NamedTuple):
    """Both figures are relative to the largest magnitude in the old model's output."""

    difference: float
    bound: float


class Verdict(NamedTuple):
    outputs: Mapping[str, OutputResult] = {}
    seconds: tuple[float, float] | None = None  # for one run of the old model, and of the new one
    failure: str | None = None  # why the new model must not be used
    doubt: str | None = None  # why the comparison proves nothing


class _Run(NamedTuple):
    outputs: dict[str, Any]
    seconds: float


class _CannotRunError(Exception):
    pass


def input_types(model: ModelProto) -> dict[str, Type]:
    """The inputs that a caller must give."""
    defaults = {each.name for each in model.graph.initializer}
    types = {each.name: Type.of(each.type) for each in model.graph.input}
    types = {name: each for name, each in types.items() if name not in defaults}
    for name, each in types.items():
        if not each.dtype:
            raise InvalidTensorError(f"--verify: the input {safe_repr(name)} is not a tensor")
    return types


def checked_inputs(types: Mapping[str, Type], arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Check the user's arrays against the model's inputs, and give them the model's types."""
    inputs = {}
    for name, (data_type, shape) in types.items():
        array, dtype = arrays[name], helper.tensor_dtype_to_np_dtype(data_type)
        place = f"--verify: the input {safe_repr(name)}"
        if shape is not None and (
            len(shape) != array.ndim or _resolved(shape, array.shape) != array.shape
        ):
            shown = ", ".join(str(size or "?") for size in shape)
            raise InvalidTensorError(f"{place} has the shape ({shown}), found {array.shape}")
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, order="C") if array.dtype.kind not in "cSUMm" else None
        # Floats may be rounded, but no value may be lost in any other way.
        if converted is None or not (
            np.array_equal(np.isfinite(converted), np.isfinite(array))
            and ("float" in dtype.name or np.array_equal(converted, array))
        ):
            raise InvalidTensorError(f"{place} is {dtype}, which cannot hold these {array.dtype}")
        inputs[name] = converted
    return inputs


def seeded_inputs(types: Mapping[str, Type], layers: Iterable[Parameters]) -> dict[str, Array]:
    """Make inputs that are about large enough for the layers' windows to matter."""
    balances = [math.sqrt(abs(each.bias / each.alpha)) for each in layers if each.alpha]
    scale = min(max([1.0, *balances]), 100)
    rng = np.random.default_rng(0)
    inputs: dict[str, Array] = {}
    for name, (data_type, shape) in types.items():
        if shape is None:
            raise InvalidTensorError(
                f"--verify: the model does not state the shape of {safe_repr(name)}, so give INPUTS"
            )
        side = _IMAGE_SIDE if len(shape) <= 4 else _VOLUME_SIDE
        sizes = _resolved(shape, [1] + [side] * len(shape))
        dtype = helper.tensor_dtype_to_np_dtype(data_type)
        if "float" in dtype.name:
            inputs[name] = rng.uniform(0, 2 * scale, sizes).astype(dtype)
        elif dtype in (np.uint8, np.int8):  # pixels
            inputs[name] = rng.integers(0, 256, sizes).astype(dtype)
        else:  # conditions, counts and indices
            inputs[name] = np.ones(sizes, dtype)
    return inputs


def _resolved(shape: Shape, free_sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape, with one of `free_sizes` on each axis that it does not fix."""
    pairs = zip(shape, free_sizes, strict=False)
    return tuple(size if isinstance(size, int) else free for size, free in pairs)


def verify(
    old: Runnable,
    new: Runnable,
    inputs: Mapping[str, Array],
    rtol: float | None,
    nudged: Callable[[int], Runnable],
) -> Verdict:
    """Compare the two models on the inputs.

    How much difference rounding can cause depends on the model: in a quantized one, it can move a
    value to the next step. So unless `rtol` is given, the bound is measured by running `nudged(1)`
    and `nudged(-1)`. In those models, each new layer is off by the largest error that it may have.
    """
    try:
        before = _run(old, inputs)
    except _CannotRunError as error:
        return Verdict(doubt=f"ONNX Runtime cannot run the old model: {error}")
    try:
        after = _run(new, inputs)
        differences = _differences(before, after)
        bounds = dict.fromkeys(differences, _LEAST_BOUND if rtol is None else rtol)
        if rtol is None and max(differences.values(), default=0) > _LEAST_BOUND:
            for direction in (1, -1):
                for name, moved in _differences(after, _run(nudged(direction), inputs)).items():
                    if math.isfinite(moved):
                        bounds[name] = max(bounds[name], _NUDGE_MARGIN * moved)
    except _CannotRunError as error:
        return Verdict(failure=f"ONNX Runtime cannot run the new model: {error}")
    outputs = {name: OutputResult(differences[name], bounds[name]) for name in differences}
    verdict = Verdict(outputs, (before.seconds, after.seconds))
    if any(each.difference > each.bound for each in outputs.values()):
        return verdict._replace(failure="the outputs differ by more than their bounds")
    if not any(_largest(_flattened(each)) for each in before.outputs.values()):
        return verdict._replace(doubt="the outputs hold only zeros, infinities and NaN")
    return verdict


def _run(runnable: Runnable, inputs: Mapping[str, Array]) -> _Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this when it is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too, so they need not be logged
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(runnable.folder)
    )
    try:
        session = onnxruntime.InferenceSession(runnable.model, options, ["CPUExecutionProvider"])
        values = session.run(None, inputs)  # this run is not timed, since it allocates
        seconds = min(timeit.repeat(lambda: session.run(None, inputs), repeat=3, number=1))
    except Exception as error:  # its errors have no common class
        raise _CannotRunError(" ".join(str(error).split())[-300:]) from None
    names = [each.name for each in session.get_outputs()]
    return _Run(dict(zip(names, values, strict=True)), seconds)


def _differences(old: _Run, new: _Run) -> dict[str, float]:
    return {name: _difference(value, new.outputs[name]) for name, value in old.outputs.items()}


def _difference(old: Any, new: Any) -> float:
    """The largest difference, relative to the largest old value. NaN matches only NaN."""
    before, after = _flattened(old), _flattened(new)
    if before.shape != after.shape or getattr(old, "shape", ()) != getattr(new, "shape", ()):
        return math.inf
    changed = (before != after) & ~(np.isnan(before) & np.isnan(after))
    if not changed.any():
        return 0.0
    gap, scale = float(np.abs(after[changed] - before[changed]).max()), _largest(before)
    return gap / scale if scale and math.isfinite(gap) else math.inf


def _flattened(value: Any) -> Array:
    """All the numbers of an output, which may also be a sequence or a map."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.zeros(0), *map(_flattened, parts)])
    array = np.asarray(value).ravel()
    if array.dtype.kind in "OU":  # labels, of which only equality matters
        return np.array([hash(each) for each in array], np.float64)
    return array.astype(np.float64)


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))

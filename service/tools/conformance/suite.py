"""A conformance suite for any implementation of DirectML's operator and its gradient."""

import io
import json
import zlib
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple, get_args

import numpy as np

from service.spec.arrays import Array
from service.spec.data_types import DIRECTML_TYPES, DataType
from service.spec.descriptor import Descriptor, LrnDescriptor, LrnGradDescriptor
from service.spec.parameters import Parameters, scalar_fields
from service.spec.tensor_descriptor import TensorDescriptor
from service.tools.compare import reference
from service.tools.conformance import case_list

DESCRIPTOR_FILE = "descriptor.json"
OUTPUT_FILES = ("output.npy", "output.bin")

# Turns normal random values, with a deviation of 3, into an input. `half` is true for FLOAT16.
Values = Callable[[Array, bool], Array]


def _after_relu(x: Array, half: bool) -> Array:
    return np.maximum(20 * x, 0)


def _outliers(x: Array, half: bool) -> Array:
    """Add two huge values. A running sum loses the digits of the values that follow them."""
    x[:, 1, 1, 1] = x[:, -3, 2, 0] = 6e4 if half else 1e9
    return x


def _huge(x: Array, half: bool) -> Array:
    """Scale the values until their squares overflow the type. The results still fit."""
    return (x + np.sign(x)) * (500 if half else 2e19)


def _tiny(x: Array, half: bool) -> Array:
    """Scale the values until their squares underflow the type. The results still fit."""
    return (x + 2 * np.sign(x)) * (1e-4 if half else 1e-25)


def _magnitudes(x: Array, half: bool) -> Array:
    """Scale the columns from tiny to large. An approximate pow is often good in one range only."""
    return x * np.geomspace(1e-3, 1e3, x.shape[3])


def _one_nan(x: Array, half: bool) -> Array:
    x[0, 2, 1, 1] = np.nan
    return x


class Recipe(NamedTuple):
    parameters: Parameters
    # Keep element counts even, or DxDispatch would write FLOAT16's padding into output.npy.
    shape: tuple[int, ...] = (2, 13, 5, 7)
    values: Values | None = None
    # The strides of the input, the input gradient and the output. None means packed N, C, H, W.
    strides: tuple[tuple[int, ...] | None, ...] = (None, None, None)


def _strong(size: int, **changes: Any) -> Parameters:
    """Parameters under which a wrong window shows. With the usual Alpha of 0.0001 it may not."""
    return Parameters(size, alpha=2.5, beta=0.75, bias=1.5)._replace(**changes)


def _spatial(size: int, **changes: Any) -> Parameters:
    return _strong(size, cross_channel=False, **changes)


def _strided(parameters: Parameters, *strides: tuple[int, ...] | None) -> Recipe:
    return Recipe(parameters, (2, 7, 5, 6), strides=strides)


# Strides for the shape in `_strided`. The padded ones leave a gap after every axis, and the last of
# them also leaves gaps between columns.
_NHWC, _WHCN = (210, 1, 42, 7), (1, 2, 14, 70)
_PADDED = ((320, 44, 8, 1), (290, 1, 56, 9), (500, 70, 13, 2))
_PLANES = (2, 3, 9, 11)
_LONG = 65538  # too long for a 16-bit counter, and for the y or z axis of a GPU's grid
_BETAS = (0, 0.25, 0.5, 0.6, 1, 1.5, 2)
_RECIPES = {
    # Windows. Kernels have unrolled code for each small size, and fixed buffers for the rest.
    **{f"channels-size{size}": Recipe(_strong(size)) for size in (1, 2, 3, 4, 5, 7, 9, 11)},
    **{f"channels-size{size}": Recipe(_strong(size), (2, 37, 3, 3)) for size in (15, 16)},
    "channels-size259": Recipe(_strong(259), (1, 300, 1, 2)),
    "channels-fewer-than-window": Recipe(_strong(9), (2, 3, 5, 7)),
    "channels-one": Recipe(_strong(5), (2, 1, 5, 7)),
    "channels-pixel": Recipe(_strong(5), (2, 21, 1, 1)),
    **{f"spatial-size{size}": Recipe(_spatial(size), _PLANES) for size in (1, 2, 3, 4, 5, 7, 9)},
    "spatial-size35": Recipe(_spatial(35), (1, 1, 38, 41)),
    "spatial-smaller-than-window": Recipe(_spatial(7), (2, 3, 2, 3)),
    # Each axis in turn is longer than a launch or a tile. An even window needs an asymmetric halo.
    "channels-many": Recipe(_strong(5), (2, 1031, 1, 3)),
    "channels-large-plane": Recipe(_strong(5), (2, 5, 17, 63)),
    "channels-large-batch": Recipe(_strong(3), (_LONG, 1, 1, 1)),
    "channels-large-depth": Recipe(_strong(8), (1, _LONG, 1, 1)),
    "channels-large-height": Recipe(_strong(5), (1, 1, _LONG, 1)),
    "channels-large-width": Recipe(_strong(3), (1, 2, 1, _LONG)),
    "spatial-wide": Recipe(_spatial(3), (1, 1, 2, 4127)),
    "spatial-large-plane": Recipe(_spatial(3), (1, 2, 67, 131)),
    "spatial-large-batch": Recipe(_spatial(3), (_LONG, 1, 1, 1)),
    "spatial-large-depth": Recipe(_spatial(3), (1, _LONG, 1, 1)),
    "spatial-large-height": Recipe(_spatial(8), (1, 1, _LONG, 1)),
    "spatial-large-width": Recipe(_spatial(6), (1, 1, 1, _LONG)),
    # Sizes that fill whole vectors and tiles, and sizes that fill only the narrower vectors.
    "channels-round": Recipe(_strong(5), (2, 64, 4, 16)),
    "channels-round-depth": Recipe(_strong(3), (1, 256, 1, 16)),
    "channels-round-plane": Recipe(_strong(5), (1, 8, 8, 128)),
    "channels-round-by4": Recipe(_strong(3), (12, 12, 3, 12)),
    "channels-round-by8": Recipe(_strong(4), (8, 24, 1, 24)),
    "spatial-round": Recipe(_spatial(3), (1, 2, 32, 128)),
    "spatial-round-tile": Recipe(_spatial(5), (1, 4, 32, 32)),
    "spatial-round-by4": Recipe(_spatial(5), (3, 4, 12, 12)),
    "spatial-round-by8": Recipe(_spatial(4), (1, 3, 24, 24)),
    # Parameter values that kernels have fast paths for, and values that a narrow type would round.
    **{f"channels-beta{beta}": Recipe(_strong(5, beta=beta)) for beta in _BETAS},
    **{f"spatial-beta{beta}": Recipe(_spatial(3, beta=beta), _PLANES) for beta in (0.5, 1)},
    "channels-beta8.3": Recipe(Parameters(6, 0.031, 8.3, 0.7)),
    "spatial-beta8.3": Recipe(Parameters(3, 0.011, 8.3, 0.7, cross_channel=False), _PLANES),
    "channels-alpha0": Recipe(_strong(5, alpha=0)),
    "channels-bias0": Recipe(_strong(5, bias=0)),
    "channels-bias700.3": Recipe(Parameters(5, 300.7, 0.745, 700.3)),
    "channels-negative": Recipe(Parameters(5, -0.002, -1.5, 2)),
    # Values.
    "channels-alexnet": Recipe(Parameters(5), (1, 96, 7, 7), _after_relu),
    "spatial-relu": Recipe(Parameters(3, cross_channel=False), _PLANES, _after_relu),
    "channels-magnitudes": Recipe(_strong(5, bias=1e-5), (2, 7, 1, 40), _magnitudes),
    "channels-outliers": Recipe(_strong(5), (2, 24, 3, 3), _outliers),
    "spatial-outliers": Recipe(_spatial(3), _PLANES, _outliers),
    "channels-overflow": Recipe(Parameters(5), values=_huge),
    "spatial-overflow": Recipe(Parameters(3, cross_channel=False), _PLANES, _huge),
    "channels-underflow": Recipe(_strong(5, beta=0.5, bias=0), values=_tiny),
    "spatial-underflow": Recipe(_spatial(3, beta=0.5, bias=0), _PLANES, _tiny),
    "channels-nan": Recipe(_strong(3), values=_one_nan),
    "spatial-nan": Recipe(_spatial(3), _PLANES, _one_nan),
    # Strides.
    "strided-nhwc": _strided(_strong(5), _NHWC, _NHWC, _NHWC),
    "strided-nhwc-spatial": _strided(_spatial(3), _NHWC, _NHWC, _NHWC),
    "strided-nhwc-round": Recipe(_strong(5), (2, 64, 2, 4), strides=((512, 1, 256, 64),) * 3),
    "strided-padded": _strided(_strong(5), *_PADDED),
    "strided-padded-spatial": _strided(_spatial(3), *_PADDED),
    "strided-batch": _strided(_strong(4), (240, 30, 6, 1), (270, 30, 6, 1), (300, 30, 6, 1)),
    "strided-input": _strided(_strong(3), _WHCN, _NHWC, None),
    "strided-output": _strided(_strong(3), None, None, _NHWC),
    "strided-broadcast": _strided(_strong(3), (0, 6, 0, 1), (30, 0, 6, 1), None),
}
_DIRECTIONS: dict[str, type[Descriptor]] = {"forward": LrnDescriptor, "gradient": LrnGradDescriptor}
CASES = {
    f"{direction}-{data_type.name.lower()}-{label}": (kind, data_type, recipe)
    for (direction, kind), data_type, (label, recipe) in product(
        _DIRECTIONS.items(), DIRECTML_TYPES, _RECIPES.items()
    )
}


def suite(names: Iterable[str], seed: int) -> dict[str, bytes]:
    """Return every file of a suite of these `CASES`, by its relative path."""
    files, descriptors = {}, {}
    for name in names:
        kind, data_type, recipe = CASES[name]
        descriptor = descriptors[name] = _descriptor(kind, data_type, recipe)
        files[f"{name}/{DESCRIPTOR_FILE}"] = _json(descriptor.for_directml())
        # Seeded by name, so that adding a case changes no other.
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        x, g = generator.standard_normal((2, *recipe.shape))
        x = recipe.values(3 * x, data_type is DataType.FLOAT16) if recipe.values else 3 * x
        if recipe.values is _after_relu:  # pooling leaves zeros in the gradient too
            g = np.maximum(g, 0)
        inputs = []
        for (stem, tensor), values in zip(descriptor.inputs.items(), (x, g), strict=False):
            inputs.append(_add_tensor(files, f"{name}/{stem}", tensor, values))
        expected, _ = reference.evaluate(inputs, descriptor.parameters)
        _add_tensor(files, f"{name}/expected", descriptor.output, expected)
    files[case_list.LIST_FILE] = case_list.table(descriptors)
    return files | {"dxdispatch.json": _json(_dxdispatch_model(descriptors))}


def has_strides(descriptor: Descriptor) -> bool:
    return any(tensor.strides for tensor in descriptor.tensors)


def _descriptor(kind: type[Descriptor], data_type: DataType, recipe: Recipe) -> Descriptor:
    *inputs, output = kind.tensor_names
    fields = scalar_fields(recipe.parameters)
    for name, strides in [*zip(inputs, recipe.strides, strict=False), (output, recipe.strides[-1])]:
        fields[name] = {"DataType": data_type.name, "Sizes": recipe.shape, "Strides": strides}
        if strides:
            # Never less than a packed tensor, so a kernel that ignores strides does not crash.
            tensor = TensorDescriptor.model_validate(fields[name])
            length = max(tensor.accepted_lengths[-1], tensor.packed_bytes)
            fields[name]["TotalTensorSizeInBytes"] = length
    return kind.parse(fields)


def _add_tensor(
    files: dict[str, bytes], stem: str, tensor: TensorDescriptor, values: Array
) -> Array:
    """Add the tensor as raw bytes and as a packed .npy file. Return the values as stored."""
    # NaN in the gaps shows up in the result of a kernel that reads them.
    buffer = np.full(tensor.length // tensor.dtype.itemsize, np.nan, tensor.dtype)
    view = tensor.view(buffer)
    first = tuple(slice(None if stride else 1) for stride in view.strides)
    view[first] = values[first]  # a stride of 0 repeats the first value
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(view))
    files |= {f"{stem}.npy": file.getvalue(), f"{stem}.bin": buffer.tobytes()}
    return view


def _dxdispatch_model(descriptors: dict[str, Descriptor]) -> dict[str, Any]:
    """Build a model that runs every case, and writes its output under the current directory."""
    resources: dict[str, Any] = {}
    dispatchables, commands = {}, []
    for name, descriptor in descriptors.items():
        suffix = "bin" if has_strides(descriptor) else "npy"
        *sources, target = (f"{name}/{each}.{suffix}" for each in (*descriptor.inputs, "output"))
        output, sizes = descriptor.output, descriptor.output.sizes
        initial: dict[str, Any] = {path: {"sourcePath": path} for path in sources}
        initial[target] = {"valueCount": output.length // output.dtype.itemsize, "value": 0}
        for path, values in initial.items():
            resources[path] = {"initialValuesDataType": output.data_type, "initialValues": values}
        operator = f"DML_OPERATOR_{get_args(descriptor.operator)[0]}"
        dispatchables[name] = {"type": operator, "desc": descriptor.for_directml()}
        bindings = dict(zip(descriptor.tensor_names, [*sources, target], strict=True))
        commands += [
            {"type": "dispatch", "dispatchable": name, "bindings": bindings},
            {"type": "writeFile", "resource": target, "targetPath": target, "dimensions": sizes},
        ]
    return {"resources": resources, "dispatchables": dispatchables, "commands": commands}


def _json(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"

"""A conformance suite for any implementation of DirectML's operator and its gradient."""

import io
import json
import math
import zlib
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple, get_args

import numpy as np

from service.analysis import reference
from service.spec.arrays import Array
from service.spec.data_types import DIRECTML_TYPES, DataType
from service.spec.descriptor import Descriptor, LrnDescriptor, LrnGradDescriptor
from service.spec.parameters import Parameters, scalar_fields

DESCRIPTOR_FILE, EXPECTED_FILE, OUTPUT_FILE = "descriptor.json", "expected.npy", "output.npy"

# Each of these changes values that are about 3 in size. `half` is true for FLOAT16.
Values = Callable[[Array, bool], Array]


def _as_drawn(x: Array, half: bool) -> Array:
    return x


def _after_relu(x: Array, half: bool) -> Array:
    return np.maximum(20 * x, 0)


def _outliers(x: Array, half: bool) -> Array:
    """A running sum that has held one of these has lost the digits of its neighbours."""
    x[:, 1, 1, 1] = x[:, -3, 2, 0] = 6e4 if half else 1e9
    return x


def _huge(x: Array, half: bool) -> Array:
    """The squares overflow the type, and the results do not."""
    return (x + np.sign(x)) * (500 if half else 2e19)


def _tiny(x: Array, half: bool) -> Array:
    """The squares underflow the type, and the results do not."""
    return (x + 2 * np.sign(x)) * (1e-4 if half else 1e-25)


def _one_nan(x: Array, half: bool) -> Array:
    x[0, 2, 1, 1] = np.nan
    return x


class Recipe(NamedTuple):
    parameters: Parameters
    # Every element count is even: DxDispatch would write FLOAT16's padding into output.npy.
    shape: tuple[int, ...] = (2, 13, 5, 7)
    values: Values = _as_drawn


def _strong(size: int, **changes: Any) -> Parameters:
    """With the usual alpha of 0.0001, a wrong window hardly changes the result."""
    return Parameters(size, alpha=2.5, beta=0.75, bias=1.5)._replace(**changes)


def _spatial(size: int) -> Parameters:
    return _strong(size, cross_channel=False)


_PLANES = (2, 3, 9, 11)
_RECIPES = {
    **{f"channels-size{size}": Recipe(_strong(size)) for size in (1, 2, 3, 4, 5)},
    "channels-size15": Recipe(_strong(15), (2, 37, 3, 3)),
    "channels-fewer-than-window": Recipe(_strong(9), (2, 3, 5, 7)),
    "channels-one": Recipe(_strong(5), (2, 1, 5, 7)),
    "channels-many": Recipe(_strong(5), (2, 1031, 1, 3)),
    "channels-large-plane": Recipe(_strong(3), (2, 5, 33, 35)),
    "channels-alexnet": Recipe(Parameters(5), (1, 96, 7, 7), _after_relu),
    **{f"channels-beta{beta}": Recipe(_strong(5, beta=beta)) for beta in (0.5, 0.6, 1)},
    "channels-bias0": Recipe(_strong(5, bias=0)),
    "channels-outliers": Recipe(_strong(5), (2, 24, 3, 3), _outliers),
    "channels-overflow": Recipe(Parameters(5), values=_huge),
    "channels-underflow": Recipe(_strong(5, beta=0.5, bias=0), values=_tiny),
    "channels-nan": Recipe(_strong(3), values=_one_nan),
    **{f"spatial-size{size}": Recipe(_spatial(size), _PLANES) for size in (2, 3, 4, 5)},
    "spatial-smaller-than-window": Recipe(_spatial(7), (2, 3, 2, 3)),
    "spatial-large-plane": Recipe(_spatial(3), (1, 2, 67, 131)),
    "spatial-outliers": Recipe(_spatial(3), _PLANES, _outliers),
    "spatial-overflow": Recipe(Parameters(3, cross_channel=False), _PLANES, _huge),
}


def suite(seed: int) -> dict[str, bytes]:
    """Every file of the suite, by its path."""
    files, descriptors = {}, {}
    for name, descriptor, inputs in _cases(seed):
        descriptors[name] = descriptor
        files[f"{name}/{DESCRIPTOR_FILE}"] = _json(descriptor.for_directml())
        for input_name, array in zip(descriptor.inputs, inputs, strict=True):
            files[f"{name}/{input_name}.npy"] = _npy(array)
        expected, _ = reference.evaluate(inputs, descriptor.parameters)
        files[f"{name}/{EXPECTED_FILE}"] = _npy(expected.astype(inputs[0].dtype))
    return files | {"dxdispatch.json": _json(_dxdispatch_model(descriptors))}


def _cases(seed: int) -> Iterator[tuple[str, Descriptor, list[Array]]]:
    kinds: dict[str, type[Descriptor]] = {"forward": LrnDescriptor, "gradient": LrnGradDescriptor}
    for (direction, kind), data_type, (label, recipe) in product(
        kinds.items(), DIRECTML_TYPES, _RECIPES.items()
    ):
        name = f"{direction}-{data_type.name.lower()}-{label}"
        # Seeded by name, so that adding a case changes no other.
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        x, g = generator.standard_normal((2, *recipe.shape))
        arrays = [recipe.values(3 * x, data_type is DataType.FLOAT16), g]
        descriptor = kind.from_scalars(scalar_fields(recipe.parameters), data_type, recipe.shape)
        inputs = [each.astype(data_type.dtype) for each in arrays[: len(descriptor.inputs)]]
        yield name, descriptor, inputs


def _dxdispatch_model(descriptors: dict[str, Descriptor]) -> dict[str, Any]:
    """Runs every case, and writes its output relative to the current directory."""
    resources: dict[str, Any] = {}
    dispatchables, commands = {}, []
    for name, descriptor in descriptors.items():
        *sources, target = (f"{name}/{each}.npy" for each in (*descriptor.inputs, "output"))
        output = descriptor.output
        resources |= {path: {"initialValues": {"sourcePath": path}} for path in sources}
        resources[target] = {
            "initialValuesDataType": output.data_type,
            "initialValues": {"valueCount": math.prod(output.sizes), "value": 0},
        }
        operator = f"DML_OPERATOR_{get_args(descriptor.operator)[0]}"
        dispatchables[name] = {"type": operator, "desc": descriptor.for_directml()}
        bindings = dict(zip(descriptor.tensor_names, [*sources, target], strict=True))
        commands += [
            {"type": "dispatch", "dispatchable": name, "bindings": bindings},
            {
                "type": "writeFile",
                "resource": target,
                "targetPath": target,
                "dimensions": output.sizes,
            },
        ]
    return {"resources": resources, "dispatchables": dispatchables, "commands": commands}


def _json(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(array))
    return file.getvalue()

"""Known answers: worked by hand, and from other projects where their vectors are at hand."""

import json

import numpy as np
import pytest
from pydantic.alias_generators import to_snake

from benchmarks import peers
from service.kernels import lrn
from tests import oracle
from tests.samples import STRONG, photograph_activations, tensor
from tests.servers import ROOT

VECTORS = [
    pytest.param(vector, id=vector["name"])
    for path in sorted((ROOT.parent / "shared" / "vectors").glob("*.jsonl"))
    for vector in map(json.loads, path.read_text().splitlines())
]


@pytest.mark.parametrize("vector", VECTORS)
def test_outside_vectors(backend, vector):
    dtype = vector.get("data_type", "FLOAT32").lower()
    x, expected = (
        np.array(vector[key], float).reshape(vector["sizes"]) for key in ("input", "output")
    )
    arguments = {to_snake(name): value for name, value in vector["parameters"].items()}
    oracle.assert_close(lrn(x.astype(dtype), backend=backend, **arguments), expected)
    np.testing.assert_allclose(oracle.lrn(x, **arguments), expected, rtol=vector.get("rtol", 1e-7))


@pytest.mark.parametrize(
    ("shape", "size", "options", "sums"),
    [
        ((1, 4, 1, 1), 3, {}, [5, 14, 29, 25]),
        ((1, 4, 1, 1), 2, {}, [5, 13, 25, 16]),
        ((1, 4, 1, 1), 2, {"even_window": "BEHIND"}, [1, 5, 13, 25]),
        ((1, 4, 1, 1), 4, {}, [14, 30, 29, 25]),
        ((1, 4, 1, 1), 99, {}, [30, 30, 30, 30]),
        ((2, 2, 1, 1), 3, {}, [5, 5, 25, 25]),
        ((1, 1, 2, 2), 2, {"cross_channel": False}, [30, 20, 25, 16]),
        ((1, 2, 1, 2), 3, {"cross_channel": False}, [5, 5, 25, 25]),
        ((1, 2, 1, 2), 2, {"cross_channel_region": "VOLUME"}, [30, 20, 25, 16]),
    ],
)
def test_windows_and_divisor_worked_by_hand(backend, shape, size, options, sums):
    x = np.array([1, 2, 3, 4], np.float32).reshape(shape)
    expected = x / (1 + np.reshape(sums, shape) / size)
    oracle.assert_close(lrn(x, size, alpha=1, beta=1, backend=backend, **options), expected)
    np.testing.assert_allclose(oracle.lrn(x, size, alpha=1, beta=1, **options), expected)


@pytest.mark.parametrize("size", [1, 3, 5, 9])
def test_onnx_runtime_agrees(backend, size):
    pytest.importorskip("onnxruntime")
    # Its running sum loses accuracy that ours does not, so the bound here is its own.
    for x, options in ((tensor((2, 12, 7, 9), scale=1), STRONG), (photograph_activations(1), {})):
        expected = peers.onnx_runtime(size, **{"alpha": 1e-4, "beta": 0.75} | options)(x)
        np.testing.assert_allclose(lrn(x, size, backend=backend, **options), expected, rtol=2e-5)

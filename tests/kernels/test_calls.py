"""The in-process functions as a caller meets them."""

import multiprocessing
import subprocess
import sys
import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from service import Client, errors
from service.kernels import lrn, lrn_grad, registry
from service.kernels.backend import dense_plan
from service.kernels.numpy_backend import NumpyBackend
from service.spec.data_types import DataType
from service.spec.parameters import Parameters
from tests import oracle
from tests.samples import DTYPES, REGIONS, STRONG, channels_last, tensor

X = tensor((3, 6, 12, 13))


class Immutable:
    """Like a JAX array, it shares its memory and expects no one to write there."""

    def __array__(self, dtype=None, copy=None):
        return X.copy()

    def __dlpack__(self, **options):
        return X.__dlpack__(**options)


def test_in_place_and_overlapping_output(backend):
    x = X.copy()
    assert lrn(x, 3, out=x, backend=backend, **STRONG) is x
    oracle.check(x, X, 3, **STRONG)
    x = X.copy()
    oracle.check(lrn(x[:2], 3, out=x[1:], backend=backend, **STRONG), X[:2], 3, **STRONG)


def test_big_endian_unaligned_and_read_only_input(backend):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (X.astype(">f4"), unaligned):
        oracle.check(lrn(x, 3, backend=backend, **STRONG), X, 3, **STRONG)


def test_nhwc_arrays_and_channels_last_memory(backend):
    result = lrn(
        np.ascontiguousarray(X.transpose(0, 2, 3, 1)), 3, layout="NHWC", backend=backend, **STRONG
    )
    assert result.flags.c_contiguous
    oracle.check(result.transpose(0, 3, 1, 2), X, 3, **STRONG)
    assert lrn(channels_last(X), 3, backend=backend).strides == channels_last(X).strides


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": X.astype(np.float64)}, errors.InvalidTensorError, "astype"),
        ({"x": X[0]}, errors.InvalidTensorError, "4 dimensions"),
        ({"x": X[:0]}, errors.InvalidTensorError, "at least 1"),
        ({"x": np.ma.masked_less(X, 0)}, errors.InvalidTensorError, "mask"),
        ({"x": [[1], [1, 2]]}, errors.InvalidTensorError, "input"),
        ({"out": X[:1]}, errors.InvalidTensorError, "out"),
        ({"out": X.tolist()}, errors.InvalidTensorError, "out"),
        ({"out": np.broadcast_to(X[:1], X.shape)}, errors.InvalidTensorError, "read-only"),
        ({"out": Immutable()}, errors.InvalidTensorError, "found Immutable"),
        ({"out": as_strided(X.copy(), strides=(3744, 624, 48, 4))}, ValueError, "overlap"),
        ({"out": as_strided(X.copy(), strides=(3744, 624, 52, 2))}, ValueError, "overlap"),
        ({"out": as_strided(X.copy(), strides=(0, 624, 52, 4))}, ValueError, "overlap"),
        ({"alpha": [1]}, errors.InvalidDescriptorError, "alpha"),
        ({"local_size": 0}, errors.InvalidDescriptorError, "local_size"),
        ({"local_size": True}, errors.InvalidDescriptorError, "local_size"),
        ({"alpha": 1e39}, errors.InvalidDescriptorError, "alpha"),
        ({"beta": np.nan}, errors.InvalidDescriptorError, "beta"),
        ({"cross_channel": "false"}, errors.InvalidDescriptorError, "cross_channel"),
        (
            {"cross_channel": False, "cross_channel_region": "VOLUME"},
            errors.InvalidDescriptorError,
            "VOLUME",
        ),
        ({"backend": "gpu"}, errors.BackendUnavailableError, "expected one of"),
        ({"Alpha": 1}, TypeError, "nearest known one is alpha"),
        ({"k": 2}, TypeError, "preset pytorch"),
        ({"axis": 1}, TypeError, "the known ones are local_size, "),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        lrn(**{"x": X, "local_size": 3} | arguments)


def test_an_output_whose_strides_interleave_is_taken():
    x = X[:1, :3, :2, :1]
    out = as_strided(np.zeros(8, np.float32), x.shape, (0, 8, 12, 0))
    oracle.check(lrn(x, 3, out=out, **STRONG), x, 3, **STRONG)


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_dense_arrays_in_any_order_of_their_axes(region):
    options = {"backend": "numpy"} | STRONG | region
    for order in permutations(range(4)):
        for x in (X[:2, :3, :4, :5].copy().transpose(order), X[:1, :, :1].copy().transpose(order)):
            out = np.full_like(x, np.nan)
            oracle.check(lrn(x, 3, **options), x, 3, **STRONG, **region)
            lrn_grad(x, x, 3, out=out, **options)
            oracle.check(out, x, 3, x, **STRONG, **region)


def test_remembered_arguments_do_not_admit_equal_ones_of_another_type():
    lrn(X, 1, alpha=1)
    for size, alpha in ((True, 1), (1, True)):
        with pytest.raises(errors.InvalidDescriptorError):
            lrn(X, size, alpha=alpha)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_with_any_strides(dtype):
    x, g = X.astype(dtype)[:, ::-1], channels_last(X.astype(dtype))
    oracle.check(lrn(x, 3, backend="numpy", **STRONG), x, 3, **STRONG)
    oracle.check(lrn_grad(x, g, 3, backend="numpy", **STRONG), x, 3, g, **STRONG)


def test_bfloat16_is_neither_float16_nor_for_the_sdk():
    x = X.astype(DataType.BFLOAT16.dtype)
    with pytest.raises(errors.InvalidTensorError, match="expected bfloat16"):
        lrn(x, 3, out=X.astype(np.float16))
    with Client() as client, pytest.raises(errors.InvalidTensorError, match="found bfloat16"):
        client.lrn(x, 3)


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_the_cheap_call_plans_as_the_full_one_does(region):
    parameters, full = Parameters(4, **region), NumpyBackend()

    def plan_for(x, parameters=parameters):
        return dense_plan(parameters, "NCHW", (x.dtype, x.shape, x.strides), False)

    for order in permutations(range(4)):
        for x in (X.transpose(order), X[0, None].transpose(order)):
            assert plan_for(x) == full.plan_and_scratch_bytes(parameters, [x, x])[0]
    for x in (X[:, ::2], X[:, :3], X[::-1], X[:0], X[0], np.broadcast_to(X[:1], X.shape)):
        assert plan_for(x) is None
    assert plan_for(X, parameters._replace(beta=0)) is None


def test_the_gradient_needs_matching_tensors():
    with pytest.raises(errors.InvalidTensorError, match="input_gradient"):
        lrn_grad(X, X.astype(np.float16), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numpy", "numba"])
@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("size", [5, 101])
@pytest.mark.parametrize("inputs", [1, 2])
def test_scratch_is_as_forecast_and_does_not_grow_with_the_batch(name, region, size, inputs):
    backend, parameters = registry.choose(name).backend, Parameters(size, **region)
    forecasts = []
    for batch in (16, 48):
        x = channels_last(tensor((batch, 96, 30, 30)))
        operands = [*[x] * inputs, np.empty(x.shape, x.dtype)]
        backend.compute(parameters, [each[:1] for each in operands[:-1]], operands[-1][:1])
        tracemalloc.start()
        backend.compute(parameters, operands[:-1], operands[-1])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        forecasts.append(backend.plan_and_scratch_bytes(parameters, operands)[1])
        assert peak <= forecasts[-1] + (1 << 20)
    assert forecasts[0] == forecasts[1]


def test_a_back_end_with_wrong_results_is_passed_over(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "run", lambda self, plan, inputs, out: out.fill(1))
    assert "self-test" in registry._load("numpy")


def test_numpy_serves_when_nothing_else_is_installed():
    script = (
        "import sys; sys.modules.update(numba=None, llvmlite=None, cupy=None)\n"
        "from service.kernels.registry import choose\n"
        "backend, reasons = choose('auto'); print(backend.name, reasons)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith("numpy")
    assert "extra fast" in printed
    assert "extra cuda12" in printed


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_threads_work_in_a_forked_child():
    x = tensor((8, 96, 55, 55))
    expected = lrn(x, 5, backend="numba")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(lrn(x, 5, backend="numba"), expected),
        daemon=True,
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0

"""The in-process functions as a caller meets them."""

import multiprocessing
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from service import errors
from service.kernels import lrn, lrn_grad, registry
from service.kernels.numpy_backend import NumpyBackend
from service.spec.parameters import Parameters
from tests import oracle
from tests.samples import REGIONS, STRONG, channels_last, tensor

X = tensor((3, 6, 12, 13))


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


def test_the_gradient_needs_matching_tensors():
    with pytest.raises(errors.InvalidTensorError, match="input_gradient"):
        lrn_grad(X, X.astype(np.float16), 3)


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
        forecasts.append(backend.forecast(parameters, operands)[1])
        assert peak <= forecasts[-1] + (1 << 20)
    assert forecasts[0] == forecasts[1]


def test_a_back_end_with_wrong_results_is_passed_over(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "run", lambda self, plan, inputs, out: out.fill(1))
    assert "self-test" in registry._load.__wrapped__("numpy")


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

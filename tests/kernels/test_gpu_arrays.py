"""Arrays that are already on the GPU."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from service import Client, errors, presets
from service.kernels import lrn, lrn_grad
from service.kernels.cuda import driver
from service.kernels.registry import choose
from tests import oracle
from tests.samples import DTYPES, REGIONS, STRONG, channels_last, tensor

pytestmark = pytest.mark.gpu

FUSED_AND_GENERAL = [5, 41]  # sizes: one kernel, and several with scratch memory
X = tensor((4, 64, 9, 10))


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1, 4, 8])
@pytest.mark.parametrize("shape", [(3, 21, 15, 15), (2, 16, 6, 70), (2, 5, 3, 131)])
def test_cupy_views_at_any_alignment_write_nothing_else(cupy, region, dtype, offset, shape):
    x = tensor(shape, dtype)
    for order in ((0, 1, 2, 3), (0, 2, 3, 1)):
        source, target = (cupy.full(x.size + 64, 7, dtype) for _ in range(2))
        view, out = (
            each[offset : offset + x.size]
            .reshape([shape[axis] for axis in order])
            .transpose(*map(int, np.argsort(order)))
            for each in (source, target)
        )
        view[...] = cupy.asarray(x)
        assert lrn(view, 5, out=out, **STRONG, **region) is out
        oracle.check(out.get(), x, 5, **STRONG, **region)
        oracle.check(
            lrn_grad(view, view, 5, out=out, **STRONG, **region).get(), x, 5, x, **STRONG, **region
        )
        assert (target[:offset] == 7).all()
        assert (target[offset + x.size :] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_and_in_place_cupy_arrays(cupy, dtype):
    x = tensor((3, 12, 9, 10), dtype)
    device = cupy.asarray(x)
    result = lrn(device[:, ::2, ::-1], 3, **STRONG)
    assert isinstance(result, cupy.ndarray)
    oracle.check(result.get(), x[:, ::2, ::-1], 3, **STRONG)
    for view in (lambda a: a.transpose(3, 1, 0, 2), lambda a: a[0].transpose(2, 0, 1)[None]):
        oracle.check(lrn(view(device), 3, **STRONG).get(), view(x), 3, **STRONG)
    assert lrn(device, 3, beta=0).get().tobytes() == x.tobytes()
    oracle.check(lrn(device, 3, out=device, **STRONG).get(), x, 3, **STRONG)


def test_host_and_device_do_not_mix(cupy):
    x = tensor((1, 3, 2, 2))
    for call in (
        lambda: lrn(cupy.asarray(x), 3, backend="numpy"),
        lambda: lrn(cupy.asarray(x), 3, out=x),
        lambda: lrn_grad(x, cupy.asarray(x), 3),
        lambda: Client().lrn(cupy.asarray(x), 3),
    ):
        with pytest.raises(errors.InvalidTensorError, match="GPU"):
            call()


@pytest.mark.parametrize("size", FUSED_AND_GENERAL)
@pytest.mark.parametrize("side_stream", [False, True])
def test_pytorch_tensors_pass_in_stream_order_with_no_copy(cupy, torch, side_stream, size):
    x = channels_last(tensor((4, 64, 30, 30)))
    source = torch.from_numpy(x).cuda()
    late = torch.zeros_like(source)
    lrn(late, size, **STRONG)  # compiled now, so that the call below does not outlast the delay
    torch.cuda.synchronize()
    pool = cupy.cuda.MemoryPool()
    with (
        torch.cuda.stream(torch.cuda.Stream() if side_stream else None),
        cupy.cuda.using_allocator(pool.malloc),
    ):
        torch.cuda._sleep(500_000_000)
        late.copy_(source)
        result = lrn(late, size, **STRONG)
        assert not torch.cuda.current_stream().query()  # the call did not wait
        doubled = (2 * result).cpu()
    assert pool.total_bytes() == 0
    assert result.is_cuda
    assert result.stride() == source.stride()
    oracle.check(doubled.numpy() / 2, x, size, **STRONG)


def test_pytorch_tensors_pass_when_cupy_uses_per_thread_streams(torch):
    test = f"{__file__}::test_pytorch_tensors_pass_in_stream_order_with_no_copy"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:benchmark", test],
        env=os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"},
        capture_output=True,
        text=True,
    )
    assert "4 passed" in done.stdout, done.stdout


def keep_busy(cupy):
    """Holds up the current stream for about a quarter of a second."""
    source = """extern "C" __global__ void spin() {
        for (long long start = clock64(); clock64() - start < 500000000;) {}
    }"""
    cupy.RawKernel(source, "spin")((1,), (1,), ())


class Foreign:
    """Another library's array, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_another_librarys_input_is_read_before_the_call_returns(cupy):
    x = cupy.asarray(X)
    lrn(x, 5, **STRONG)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        keep_busy(cupy)
        result = lrn(Foreign(x), 5, **STRONG)
    x.fill(0)  # as its library may, once the caller lets go of it
    stream.synchronize()
    oracle.check(result.get(), X, 5, **STRONG)


@pytest.mark.filterwarnings("ignore")
def test_jax_arrays_are_read_and_never_written(cupy, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.asarray(X) + 0
    with pytest.raises(errors.InvalidTensorError, match="out: expected a NumPy, CuPy or PyTorch"):
        lrn(x, 5, out=x)
    for dtype in DTYPES:
        values = X.astype(dtype)
        oracle.check(lrn(jnp.asarray(values), 5, **STRONG).get(), values, 5, **STRONG)
    with cupy.cuda.Stream(non_blocking=True):
        keep_busy(cupy)
        result = lrn(x, 5, **STRONG)
        x.delete()
        for reusing in [jnp.asarray(X + 1) for _ in range(8)]:
            reusing.block_until_ready()
        oracle.check(result.get(), X, 5, **STRONG)


def test_cupy_and_pytorch_mix_in_one_call_across_streams(cupy, torch):
    x, g = torch.from_numpy(X).cuda(), cupy.zeros_like(cupy.asarray(X))
    source, out = cupy.asarray(X), cupy.zeros_like(g)
    lrn_grad(x, g, 5, **STRONG)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(cupy)
        g[...] = source
        oracle.check(lrn_grad(x, g, 5, out=out, **STRONG).get(), X, 5, X, **STRONG)


def test_cupy_arrays_that_overlap_are_copied_or_refused(cupy):
    x = cupy.asarray(X)
    oracle.check(lrn(x[:-1], 5, out=x[1:], **STRONG).get(), X[:-1], 5, **STRONG)
    x = cupy.asarray(X)
    oracle.check(lrn(x[2::-1], 5, out=x[:3], **STRONG).get(), X[2::-1], 5, **STRONG)
    sliding = cupy.lib.stride_tricks.as_strided(x, X.shape, (*X.strides[:2], 4, 4))
    with pytest.raises(errors.InvalidTensorError, match="overlap"):
        lrn(sliding, 5, out=sliding)


@pytest.mark.parametrize("size", FUSED_AND_GENERAL)
def test_a_cupy_graph_captures_the_call_and_owns_its_scratch(cupy, size):
    x, out = cupy.zeros(X.shape, X.dtype), cupy.zeros(X.shape, X.dtype)
    lrn_grad(x, x, size, out=out, **STRONG)
    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            lrn_grad(x, x, size, out=out, **STRONG)
            graph = stream.end_capture()
        assert pool.total_bytes() == 0
        for values in (X, 2 * X):
            x.set(values)
            graph.launch()
            oracle.check(out.get(), values, size, values, **STRONG)


@pytest.mark.parametrize("size", FUSED_AND_GENERAL)
def test_a_pytorch_graph_captures_the_call_and_outlives_a_health_check(torch, size):
    x, graph = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    backend = choose("cuda").backend
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as other_thread:
        y = lrn(x, size, **STRONG)
        backend.check_health()
        other_thread.submit(backend.check_health).result()
        gradient = lrn_grad(x, x, size, **STRONG)
    for values in (X, 2 * X):
        x.copy_(torch.from_numpy(values))
        graph.replay()
        oracle.check(y.cpu().numpy(), values, size, **STRONG)
        oracle.check(gradient.cpu().numpy(), values, size, values, **STRONG)


def test_the_first_call_of_a_process_may_be_captured(torch):
    script = (
        "import torch; from service.kernels import lrn\n"
        "x, graph = torch.rand(2, 64, 4, 5, device='cuda'), torch.cuda.CUDAGraph()\n"
        "with torch.cuda.graph(graph): y = lrn(x, 41, alpha=1)\n"
        "graph.replay()\n"
        "torch.testing.assert_close(y, torch.nn.functional.local_response_norm(x, 41, 1))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_threads_on_their_own_streams_outlast_the_caches(torch):
    from service.kernels.cuda import libraries

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(100):
                libraries._stream_at.cache_clear()  # which must not destroy PyTorch's streams
                options = STRONG | {"alpha": 1 + 100 * thread + step}
                result = lrn(torch.from_numpy(X[:1]).cuda(), 5, **options)
                oracle.check(result.cpu().numpy(), X[:1], 5, **options)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_threads_that_share_a_launch_get_their_own_results(torch):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.from_numpy(tensor(X.shape, seed=seed)).cuda()
            results = torch.stack([lrn(x, 5, **STRONG) for _ in range(500)])
            assert (results == results[0]).all()
            oracle.check(results[0].cpu().numpy(), x.cpu().numpy(), 5, **STRONG)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def current_context():
    context = ctypes.c_void_p()
    assert driver.library().cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.parametrize("size", FUSED_AND_GENERAL)
@pytest.mark.parametrize("another_context", [False, True])
def test_a_call_leaves_its_threads_context_as_it_was(torch, size, another_context):
    """A second context stands in for another GPU. A thread with none must not get one."""
    x = torch.from_numpy(X).cuda()
    out = torch.zeros_like(x)
    options = STRONG | {"alpha": 7 + another_context}  # so that the launch is prepared there

    def work():
        other = ctypes.c_void_p()
        if another_context:
            assert driver.library().cuCtxCreate_v2(ctypes.byref(other), 0, 0) == 0
        lrn(x, size, out=out, **options)
        assert current_context() == other.value
        if another_context:
            driver.library().cuCtxDestroy_v2(other)

    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(work).result()
    oracle.check(out.cpu().numpy(), X, size, **options)


def test_a_volume_in_cupy(cupy):
    x = cupy.asarray(X.reshape(4, 64, 3, 3, 10))
    for view in (x, x.transpose(0, 1, 3, 2, 4)):
        result = lrn(view, 5, layout="NCDHW", **STRONG)
        assert result.shape == view.shape
        oracle.check(result.get().reshape(X.shape), view.get().reshape(X.shape), 5, **STRONG)


def test_a_tensor_on_the_second_gpu_makes_no_context_on_the_first(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = (
        "import torch; from service.kernels import lrn\n"
        "x = torch.rand(2, 64, 4, 5, device='cuda:1')\n"
        "lrn(x, 5), lrn(x, 41), lrn(x[:, ::2], 5)\n"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_tensor_on_another_gpu_is_computed_there(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = (torch.from_numpy(X).cuda(device) for device in (0, 1))
    for x in (first, second):
        result = lrn(x, 5, **STRONG)
        assert result.device == x.device
        oracle.check(result.cpu().numpy(), X, 5, **STRONG)
    with pytest.raises(errors.InvalidTensorError, match="same GPU"):
        lrn_grad(first, second, 5)


@pytest.mark.parametrize("size", [1, 2, 4, 5, 16])
def test_the_cudnn_preset_and_gradient_match_cudnn(torch, size):
    from benchmarks.cudnn import CudnnLrn

    x, g = (torch.from_numpy(tensor((2, 20, 9, 9), seed=seed, scale=1)).cuda() for seed in (0, 1))
    arguments = presets.cudnn(size, alpha=1.5)
    with closing(CudnnLrn(x, size, 1.5, 0.75, 2)) as layer:
        y = layer.forward(x, torch.empty_like(x))
        torch.testing.assert_close(lrn(x, **arguments), y)
        if size % 2:
            torch.testing.assert_close(
                lrn_grad(x, g, **arguments), layer.backward(x, y, g, torch.empty_like(x))
            )


def test_the_benchmarks_cudnn_layer_trains_as_pytorchs_does(torch):
    from benchmarks.cudnn import CudnnLayer

    x = torch.from_numpy(channels_last(X)).cuda().requires_grad_()
    layers = (CudnnLayer(5, 1.5, 0.75, 2), torch.nn.LocalResponseNorm(5, 1.5, 0.75, 2))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in layers))


@pytest.mark.parametrize(
    ("image", "size", "options"),
    [
        ((96, 55, 55), 5, {}),
        ((96, 56, 56), 5, {}),
        ((96, 55, 55), 5, {"cross_channel": False}),
        ((8, 200, 201), 3, {"cross_channel": False}),
        ((55, 55, 96), 5, {"layout": "NHWC"}),
        ((55, 55, 99), 5, {"layout": "NHWC"}),
        ((96, 55, 55), 25, {"cross_channel_region": "VOLUME"}),
    ],
)
def test_more_than_two_to_the_32_elements(cupy, image, size, options):
    if cupy.cuda.runtime.memGetInfo()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    three = cupy.asarray(tensor((3, *image), np.float16))
    x = cupy.empty((2**32 // three.size + 2, *three.shape), np.float16)
    x[...] = three
    out = cupy.zeros_like(x)
    for function, count in ((lrn, 1), (lrn_grad, 2)):
        expected = function(*[three] * count, size, **STRONG, **options)
        function(
            *[x.reshape(-1, *image)] * count, size, out=out.reshape(-1, *image), **STRONG, **options
        )
        for at in (0, len(x) // 2, len(x) // 2 + 1, len(x) - 1):
            np.testing.assert_allclose(out[at].get(), expected.get(), rtol=1e-3, atol=1e-6)

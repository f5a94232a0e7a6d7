"""Arrays that are already on the GPU."""

from contextlib import closing

import numpy as np
import pytest

from service import Client, errors, presets
from service.kernels import lrn, lrn_grad
from tests import oracle
from tests.samples import REGIONS, STRONG, channels_last, tensor

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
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


def test_strided_and_in_place_cupy_arrays(cupy):
    x = tensor((3, 12, 9, 10))
    device = cupy.asarray(x)
    result = lrn(device[:, ::2, ::-1], 3, **STRONG)
    assert isinstance(result, cupy.ndarray)
    oracle.check(result.get(), x[:, ::2, ::-1], 3, **STRONG)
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


@pytest.mark.parametrize("side_stream", [False, True])
def test_pytorch_tensors_pass_in_stream_order_with_no_copy(cupy, torch, side_stream):
    x = channels_last(tensor((4, 16, 30, 30)))
    source = torch.from_numpy(x).cuda()
    late = torch.zeros_like(source)
    lrn(late, 5)  # compiled now, so that the call below does not outlast the delay
    torch.cuda.synchronize()
    pool = cupy.cuda.MemoryPool()
    with (
        torch.cuda.stream(torch.cuda.Stream() if side_stream else None),
        cupy.cuda.using_allocator(pool.malloc),
    ):
        torch.cuda._sleep(500_000_000)
        late.copy_(source)
        result = lrn(late.requires_grad_(), 5, **STRONG)
        doubled = (2 * result).cpu()
    assert pool.total_bytes() == 0
    assert result.is_cuda
    assert result.stride() == source.stride()
    oracle.check(doubled.numpy() / 2, x, 5, **STRONG)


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

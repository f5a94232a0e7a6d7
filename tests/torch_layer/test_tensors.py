"""PyTorch tensors in `service.kernels` and the SDK."""

import asyncio
import doctest
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from service import AsyncClient, Client, errors, kernels, presets
from service.kernels import lrn, lrn_grad, registry, threads
from service.kernels.numpy_backend import NumpyBackend
from tests import oracle
from tests.samples import STRONG
from tests.torch_layer.helpers import (
    as_numpy,
    assert_same_function,
    on_each_device,
    ours,
    quiet_pytorch,
    result_and_gradient,
    tensor,
    torch,
)

SHAPE = (4, 16, 6, 7)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_tensor_of_any_type_and_strides_gives_a_tensor(device, dtype):
    x = tensor(SHAPE, device, dtype)
    for view in (x, x.permute(0, 3, 1, 2), x[:, ::2], x[:1].expand(SHAPE), torch._neg_view(x)):
        g = tensor(view.shape, device, dtype, seed=1)
        y, gradient = lrn(view, 5, **STRONG), lrn_grad(view, g, 5, **STRONG)
        assert (y.dtype, y.device) == (gradient.dtype, gradient.device) == (dtype, x.device)
        oracle.check(as_numpy(y), as_numpy(view), 5, **STRONG)
        oracle.check(as_numpy(gradient), as_numpy(view), 5, as_numpy(g), **STRONG)


@on_each_device
@pytest.mark.parametrize("in_place", [True, False])
def test_autograd_learns_that_out_was_written(device, in_place):
    x, weight = tensor(SHAPE, device), torch.ones((), device=device, requires_grad=True)
    loss = (weight * x).sum()
    lrn(x if in_place else x.clone(), 3, alpha=1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_learns_of_the_sdks_writes_too(small_server):
    x = tensor(SHAPE)
    loss = (torch.ones((), requires_grad=True) * x).sum()
    with Client(small_server.url) as client:
        client.lrn(x, 3, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@quiet_pytorch
def test_a_call_that_a_trace_cannot_record_is_refused():
    x = tensor(SHAPE)
    values = as_numpy(x)
    with Client() as client:
        for call in (lambda x: client.lrn(x, 3), lambda x: lrn(values, 3, out=x.clone())):
            with pytest.raises(errors.InvalidTensorError, match="as a constant"):
                torch.jit.trace(call, x)


@on_each_device
def test_views_of_one_tensor_may_overlap(device):
    original = tensor((64, 96, 27, 27), device)
    expected = lrn(original[:-1], 5, **STRONG)
    x = original.clone()
    assert torch.equal(lrn(x[:-1], 5, out=x[1:], **STRONG), expected)
    expected = lrn_grad(original[1:], original[1:], 5, **STRONG)
    g = original.clone()
    assert torch.equal(lrn_grad(original[1:], g[1:], 5, out=g[:-1], **STRONG), expected)


@on_each_device
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_bad_tensors_name_the_cause(device):
    x = tensor(SHAPE, device)
    learned = x.clone().requires_grad_()
    for arguments, words in [
        ({"x": x.double()}, "float64"),
        ({"x": x.to_sparse()}, "dense"),
        ({"x": torch.nested.nested_tensor(list(x))}, "nested"),
        ({"x": x[0]}, "CHW for one image"),
        ({"x": x[:0]}, "at least 1"),
        ({"x": learned.double()}, "float64"),
        ({"x": learned[0]}, "CHW for one image"),
        ({"x": learned[:0]}, "at least 1"),
        ({"out": x.to_sparse()}, "out: expected a dense"),
        ({"out": x.bfloat16()}, "out: expected float32"),
        ({"out": x.clone().as_strided(SHAPE, (672, 42, 1, 1))}, "overlap"),
        ({"out": torch._neg_view(x.clone())}, "writable"),
    ]:
        with pytest.raises(errors.InvalidTensorError, match=words):
            lrn(**{"x": x, "local_size": 3} | arguments)


@on_each_device
@pytest.mark.parametrize("options", [STRONG, STRONG | {"cross_channel": False, "layout": "NHWC"}])
def test_the_calls_are_differentiable(device, options):
    x, g = (tensor(SHAPE, device, seed=seed) for seed in (0, 1))
    y, gradient = result_and_gradient(lambda x: lrn(x, 4, **options), x, g)
    assert torch.equal(y, lrn(x, 4, **options))
    assert torch.equal(gradient, lrn_grad(x, g, 4, **options))


@on_each_device
@pytest.mark.parametrize("beta", [0.75, 0])
@pytest.mark.parametrize(
    "arguments",
    [lambda x: (x, x.detach().cos()), lambda x: (x.detach().cos(), x), lambda x: (x, x * x)],
    ids=["x", "g", "both"],
)
def test_the_gradient_has_pytorchs_derivatives(device, arguments, beta):
    def theirs(x, g):
        layer = partial(torch.nn.functional.local_response_norm, size=4, alpha=2, beta=beta)
        return torch.func.vjp(layer, x)[1](g)[0]

    def ours(x, g):
        return lrn_grad(x, g, **presets.pytorch(4, 2, beta))

    def derivatives(function):
        x = tensor((2, 6, 3, 2), device).requires_grad_()
        y = function(*arguments(x)) * x.sin()
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(derivatives(ours), derivatives(theirs), rtol=1e-4, atol=1e-4)


@on_each_device
def test_a_volume_with_any_strides(device):
    x = tensor((2, 6, 3, 4, 5), device)
    theirs = partial(torch.nn.functional.local_response_norm, size=3, alpha=2)
    ours = partial(lrn, local_size=3, alpha=2, layout="NCDHW")
    for view in (x, x.transpose(2, 3)):
        assert_same_function(ours, lambda x: theirs(x.contiguous()), view)
        expected = theirs(view.contiguous())
        torch.testing.assert_close(ours(view), expected)
        torch.testing.assert_close(ours(view, out=torch.empty_like(expected)), expected)


@on_each_device
def test_a_differentiable_gradient_keeps_the_kernels_range(device):
    x = (tensor(SHAPE, device) * 1e25).requires_grad_()  # its squares overflow float32
    values = as_numpy(x)
    oracle.check(as_numpy(lrn_grad(x, x, 5, **STRONG)), values, 5, values, **STRONG)


def test_a_differentiable_call_uses_the_back_end_that_it_names(monkeypatch):
    monkeypatch.undo()  # so that "auto" would mean Numba
    registry.choose("numpy")
    run, gradients = NumpyBackend.run, []
    monkeypatch.setattr(NumpyBackend, "run", lambda *a: gradients.append(a[1].gradient) or run(*a))
    x = tensor(SHAPE).requires_grad_()
    lrn(x, 3, backend="numpy").sum().backward()
    assert gradients == [False, True]
    with pytest.raises(errors.BackendUnavailableError, match="expected one of"):
        lrn(x, 3, backend="gpu")


@on_each_device
def test_out_refuses_a_tensor_that_needs_a_gradient(device):
    plain = tensor(SHAPE, device)
    learned = plain.clone().requires_grad_() * 1
    for call, name in [
        (lambda: lrn(learned, 3, out=learned), "input"),
        (lambda: lrn(plain, 3, out=learned), "out"),
        (lambda: lrn_grad(plain, learned, 3, out=plain.clone()), "input_gradient"),
        (lambda: torch.func.grad(lambda x: lrn(x, 3, out=x.detach()).sum())(plain), "input"),
    ]:
        with pytest.raises(errors.InvalidTensorError, match=f"^{name}: .*needs a gradient"):
            call()
    assert torch.equal(learned, plain)
    with torch.no_grad():
        assert torch.equal(lrn(learned, 3, out=learned), lrn(plain, 3))


@quiet_pytorch
def test_out_carries_a_derivative_that_it_cannot_see():
    def with_out(x):
        return lrn(x, 3, out=torch.empty_like(x), **STRONG)

    def without(x):
        return lrn(x, 3, **STRONG)

    x = tensor(SHAPE)
    torch.testing.assert_close(*(torch.func.jvp(f, (x,), (x,)) for f in (with_out, without)))
    gradients = (
        torch.func.grad(lambda x, f=f: torch.vmap(f)(x).sum())(x[None]) for f in (with_out, without)
    )
    torch.testing.assert_close(*gradients)


@quiet_pytorch
def test_the_sdk_and_numpy_calls_refuse_a_tensor_that_needs_a_gradient(small_server):
    async def asynchronously(x):
        async with AsyncClient(small_server.url) as client:
            return await client.lrn(x, 3)

    plain = tensor(SHAPE)
    values = as_numpy(plain)
    with Client(small_server.url) as client, torch.autograd.forward_ad.dual_level():
        for x in (
            plain.clone().requires_grad_(),
            torch.autograd.forward_ad.make_dual(plain, plain),
        ):
            for call in (
                lambda x: client.lrn(x, 3),
                lambda x: client.lrn_grad(plain, x, 3),
                lambda x: client.lrn(plain, 3, out=x),
                lambda x: asyncio.run(asynchronously(x)),
                lambda x: lrn_grad(values, x, 3),
                lambda x: lrn(values, 3, out=x),
            ):
                with pytest.raises(errors.InvalidTensorError, match="needs a gradient"):
                    call(x)
        with torch.no_grad():
            oracle.check(as_numpy(client.lrn(torch.nn.Parameter(plain), 3)), values, 3)


@pytest.mark.parametrize("count", [1, 3])
def test_pytorchs_thread_count_bounds_calls_on_tensors(monkeypatch, count):
    backend, seen = registry.choose("numpy").backend, []
    monkeypatch.setattr(backend, "run", lambda *_: seen.append(threads.thread_count()))
    monkeypatch.setattr(threads, "_chosen", 8)
    torch.set_num_threads(count)
    x = tensor(SHAPE)
    lrn(x, 3)
    lrn_grad(x, x, 3, out=x.clone())
    result_and_gradient(ours.LocalResponseNorm(3), x)
    lrn(x.numpy(), 3)
    assert seen == [count] * 4 + [8]


class Normalized(torch.utils.data.Dataset):
    SHAPE = (4, 96, 27, 27)

    def __len__(self):
        return 8

    def __getitem__(self, seed):
        torch.set_num_threads(1 + seed % 2)
        return lrn(torch.from_numpy(self.input(seed)), 5, backend="numba", **STRONG)

    def input(self, seed):
        return np.random.default_rng(seed).standard_normal(self.SHAPE, np.float32)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_forked_workers_get_their_own_results():
    data = Normalized()
    expected = [data[seed] for seed in range(len(data))]  # which starts the parent's threads
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=4, multiprocessing_context="fork", timeout=120
    )
    assert [torch.equal(*pair) for pair in zip(loader, expected, strict=True)] == [True] * 8


@pytest.mark.slow
def test_an_eager_call_does_not_load_the_compiler():
    script = (
        "import sys, torch; from service.kernels import lrn\n"
        "lrn(torch.ones(1, 2, 3, 4, requires_grad=True), 3, backend='numpy').sum().backward()\n"
        "assert 'torch._dynamo' not in sys.modules"  # it takes seconds
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("module", [kernels, ours])
def test_the_docstrings_examples(module):
    failed, tried = doctest.testmod(module, extraglobs={"np": np, "presets": presets})
    assert (failed, tried) == (0, len(module.__all__))


@on_each_device
def test_vmap_and_fake_tensors(device):
    x = tensor((2, *SHAPE), device)
    result = torch.vmap(lambda each: lrn(each, 5, **STRONG))(x)
    oracle.check(as_numpy(result[1]), as_numpy(x[1]), 5, **STRONG)
    with torch._subclasses.FakeTensorMode():
        assert lrn(torch.empty(SHAPE, device=device), 5).shape == SHAPE


@on_each_device
def test_a_gradient_of_zeros_that_has_no_memory(device):
    x = tensor(SHAPE, device).requires_grad_()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros.data_ptr() == 0
    assert torch.equal(lrn_grad(x.detach(), zeros, 5), torch.zeros_like(x))

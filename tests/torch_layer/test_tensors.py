"""PyTorch tensors in `service.kernels` and the SDK, which are outside autograd."""

import pytest

from service import Client, errors
from service.kernels import calls, lrn, lrn_grad
from tests import oracle
from tests.samples import STRONG
from tests.torch_layer.helpers import as_numpy, on_each_device, quiet_pytorch, tensor, torch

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
    for arguments, words in [
        ({"x": x.double()}, "float64"),
        ({"x": x.to_sparse()}, "dense"),
        ({"x": torch.nested.nested_tensor(list(x))}, "nested"),
        ({"x": x[0]}, "CHW for one image"),
        ({"x": x[:0]}, "at least 1"),
        ({"out": x.bfloat16()}, "out: expected float32"),
        ({"out": x.clone().as_strided(SHAPE, (672, 42, 1, 1))}, "overlap"),
        ({"out": torch._neg_view(x.clone())}, "writable"),
    ]:
        with pytest.raises(errors.InvalidTensorError, match=words):
            lrn(**{"x": x, "local_size": 3} | arguments)


@on_each_device
def test_a_cut_gradient_warns_once(device):
    calls.warn_of_cut_gradient.cache_clear()
    x = torch.nn.Parameter(tensor(SHAPE, device))
    with torch.no_grad():
        lrn(x, 3)  # any warning fails a test
    with pytest.warns(UserWarning, match="use service.torch") as caught:
        results = [lrn(x, 3), lrn_grad(x.detach(), x, 3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert not any(each.requires_grad for each in results)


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

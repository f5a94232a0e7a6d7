"""Importing this skips a test module where PyTorch is missing."""

import pytest

from service.spec import arrays
from tests import samples

torch = pytest.importorskip("torch")

import service.torch as ours  # noqa: E402

__all__ = ["ours", "torch"]

F = torch.nn.functional
# The default alpha is so small that a wrong window would pass.
STRONG = {"alpha": 2.5, "beta": 0.75, "k": 1.5}

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
# PyTorch's tracers, compiler and test data warn of their own deprecations.
quiet_pytorch = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:::torch"
)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def tensor(shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.from_numpy(samples.tensor(shape, seed=seed)).to(device, dtype)


def as_numpy(values):
    return arrays.host_view("values", values.cpu())


def result_and_gradient(function, x, g=None):
    x = x.detach().requires_grad_()
    y = function(x)
    g = tensor(y.shape, y.device, y.dtype, seed=1) if g is None else g
    return y.detach(), torch.autograd.grad(y, x, g)[0]


def assert_same_function(function, reference, x):
    torch.testing.assert_close(*(result_and_gradient(each, x) for each in (function, reference)))


def network(device="cpu"):
    """With PyTorch's layer, at an odd size and an even one."""
    nn = torch.nn
    torch.manual_seed(0)
    layers = [
        *(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.LocalResponseNorm(5, **STRONG), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 16, 3), nn.Tanh(), nn.LocalResponseNorm(4, **STRONG)),
        *(nn.Flatten(), nn.Linear(16 * 3 * 3, 4)),
    ]
    return nn.Sequential(*layers).to(device)


def images(batch=4, device="cpu", seed=0):
    return tensor((batch, 3, 12, 12), device, seed=seed)

"""service.torch in eager mode, against PyTorch's own function and the oracle."""

import copy
import gc
import io
import subprocess
import sys
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from service import errors, kernels, presets
from service.kernels.numpy_backend import NumpyBackend
from tests import oracle, samples
from tests.torch_layer.helpers import (
    STRONG,
    F,
    as_numpy,
    assert_same_function,
    images,
    network,
    on_each_device,
    ours,
    quiet_pytorch,
    result_and_gradient,
    tensor,
    torch,
)

pytestmark = quiet_pytorch

OURS = partial(ours.local_response_norm, size=4, **STRONG)
THEIRS = partial(F.local_response_norm, size=4, **STRONG)


def operators_run(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events()]


@on_each_device
@pytest.mark.parametrize("size", [1, 2, 5, 41])
@pytest.mark.parametrize(
    "shape",
    [(2, 7, 5), (2, 50, 4, 5), (2, 7, 2, 3, 4), (2, 7, 2, 1, 3, 2), (3, 1, 4), (0, 7, 4, 5)],
)
def test_every_rank_matches_pytorch(device, shape, size):
    functions = (partial(each, size=size) for each in (OURS, THEIRS))
    assert_same_function(*functions, tensor(shape, device))


@on_each_device
@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 7, 4, 5), (2, 7, 1, 3, 4)])
def test_any_strides_of_the_input_and_of_the_gradient(device, shape):
    x, g = tensor(shape, device), tensor(shape, device, seed=1)
    expected = result_and_gradient(THEIRS, x, g)
    for order in permutations(range(len(shape))):
        permuted = torch.empty_permuted(shape, order, device=device).copy_(x)
        y, gradient = result_and_gradient(OURS, permuted, g)
        torch.testing.assert_close((y, gradient), expected)
        assert torch.equal(OURS(permuted), y)  # inference takes a shorter way
        assert y.stride() == gradient.stride() == permuted.stride()
    for view in (x[:, ::2], x[1:], x[..., :1].expand(shape), torch._neg_view(x)):
        ones = torch.ones((), device=device).expand(view.shape)
        torch.testing.assert_close(
            result_and_gradient(OURS, view, ones),
            result_and_gradient(THEIRS, view.contiguous(), ones),
        )


def test_an_unaligned_tensor():
    x = tensor((2, 7, 5, 6))
    unaligned = torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1).view(x.shape)
    assert torch.equal(OURS(unaligned.copy_(x)), OURS(x))


@on_each_device
def test_beta_zero_passes_the_input_and_the_gradient_through(device):
    x, g = tensor((2, 7, 5, 6), device), tensor((2, 7, 5, 6), device, seed=1)
    x[0, 3] = torch.inf
    layer = partial(ours.local_response_norm, size=5, beta=0.0)
    torch.testing.assert_close(result_and_gradient(layer, x, g), (x, g), rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("region", samples.REGIONS.values(), ids=samples.REGIONS)
def test_each_type_and_region_has_the_promised_accuracy(device, dtype, region):
    x, g = (tensor((2, 16, 6, 7), device, dtype, seed) for seed in (0, 1))
    options = samples.STRONG | region
    y, gradient = result_and_gradient(partial(ours.lrn, local_size=4, **options), x, g)
    oracle.check(as_numpy(y), as_numpy(x), 4, **options)
    oracle.check(as_numpy(gradient), as_numpy(x), 4, as_numpy(g), **options)


@pytest.mark.slow
def test_the_layer_on_numba(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(NumpyBackend, "run", None)
    functions = (partial(each, size=5) for each in (OURS, THEIRS))
    assert_same_function(*functions, tensor((2, 16, 12, 12)))


@on_each_device
@pytest.mark.parametrize("size", [4, 2**32 - 1])
@pytest.mark.parametrize("region", samples.REGIONS.values(), ids=samples.REGIONS)
def test_float64_keeps_its_precision(device, region, size):
    x, g = (tensor((2, 6, 5, 3), device, torch.float64, seed) for seed in (0, 1))
    options = {"alpha": 2.0 ** size.bit_length()} | region
    y, gradient = map(as_numpy, result_and_gradient(lambda x: ours.lrn(x, size, **options), x, g))
    x, g = as_numpy(x), as_numpy(g)
    np.testing.assert_allclose(y, oracle.lrn(x, size, **options), rtol=1e-12)
    np.testing.assert_allclose(gradient, oracle.lrn_grad(x, g, size, **options), rtol=1e-9)


@on_each_device
def test_layouts_and_presets(device):
    x = tensor((2, 4, 5, 7), device)
    assert_same_function(
        partial(ours.lrn, **presets.tensorflow(2, bias=2)),
        lambda x: F.local_response_norm(x.movedim(3, 1).contiguous(), 5, 5, 0.5, 2).movedim(1, 3),
        x,
    )
    assert_same_function(
        partial(ours.lrn, layout="WC", **presets.pytorch(4, **STRONG)),
        lambda x: THEIRS(x[..., None])[..., 0],
        x[0, 0],
    )


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"input": np.ones((1, 2, 3, 4))}, errors.InvalidTensorError, "found ndarray"),
        ({"input": torch.ones(1, 2, 3, 4).int()}, errors.InvalidTensorError, "int32"),
        ({"input": torch.ones(2, 3, 4)}, errors.InvalidTensorError, "NCW"),
        ({"local_size": 0}, errors.InvalidDescriptorError, "local_size"),
        ({"alpha": [1]}, errors.InvalidDescriptorError, "alpha"),
        ({"k": 2}, TypeError, "preset pytorch"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        ours.lrn(**{"input": torch.ones(1, 2, 3, 4), "local_size": 3} | arguments)


@on_each_device
def test_the_operators_check_what_a_saved_program_gives_them(device):
    x, scalars = tensor((2, 3, 4, 5), device), (3, 1.0, 1.0, 1.0, False, "AHEAD", "CHANNELS")
    operators = torch.ops.lrn_service
    for call, words in [
        (lambda: operators.lrn(x, 0, *scalars[1:]), "local_size"),
        (lambda: operators.lrn(x[0], *scalars), "4 dimensions"),
        (lambda: operators.lrn_backward(x, x[:1], *scalars), "input_gradient"),
        (lambda: operators.lrn_backward(x, x.half(), *scalars), "input_gradient"),
    ]:
        with pytest.raises(errors.LrnError, match=words):
            call()


def test_what_the_kernels_do_not_take_behaves_as_in_pytorch():
    x = tensor((2, 7, 5))
    with pytest.raises(ValueError, match="3D or higher"):
        OURS(x[0])
    assert OURS(x.to("meta")).is_meta
    assert torch.equal(OURS(x, k=float("inf")), torch.zeros_like(x))
    alpha = torch.tensor(2.0, requires_grad=True)
    ours_and_theirs = (torch.autograd.grad(f(x, alpha=alpha).sum(), alpha) for f in (OURS, THEIRS))
    torch.testing.assert_close(*ours_and_theirs)


@on_each_device
def test_training_runs_the_kernels_and_saves_only_the_input(device):
    x, saved = tensor((2, 7, 4, 5), device).requires_grad_(), []
    layer = ours.LocalResponseNorm(np.int64(5), np.float32(0.5))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        names = operators_run(lambda: layer(x).relu_().sum().backward())
    assert {"lrn_service::lrn", "lrn_service::lrn_backward"} <= set(names)
    assert not [name for name in names if "pow" in name]
    assert len(saved) == 2  # the second is the ReLU's
    assert saved[0] is x


@on_each_device
def test_training_that_nothing_watches_skips_the_dispatcher(device, monkeypatch):
    from service.kernels.pytorch import operators

    for name in ("lrn", "lrn_backward", "composite"):
        monkeypatch.setattr(operators, name, None)
    assert_same_function(OURS, THEIRS, tensor((2, 7, 4, 5), device))


@pytest.mark.slow
@on_each_device
def test_memory_stays_bounded_when_every_call_has_new_parameters(device):
    x = tensor((1, 8, 2, 2), device).requires_grad_()

    def held_after(alphas):
        for alpha in alphas:
            ours.lrn(x, 3, alpha=alpha).sum().backward()
        gc.collect()
        return sys.getallocatedblocks()

    growth = -held_after(range(1000, 1600)) + held_after(range(2000, 2400))
    assert growth < 400  # a cache's entry takes several blocks


@on_each_device
def test_changing_the_input_before_the_backward_pass_is_an_error(device):
    x = tensor((2, 7, 5), device).requires_grad_() * 1
    y = OURS(x)
    x.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_each_device
@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 7, 4, 5)])
def test_memory_can_be_freed_in_place_afterwards(device, shape):
    x, g = (tensor(shape, device, seed=seed).clone() for seed in (0, 1))
    for each in (x, g, OURS(x), *result_and_gradient(OURS, x, g)):
        assert each.untyped_storage().resize_(0).nbytes() == 0  # as sharding and offloading do


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 7, 5), (2, 7, 4, 5), (2, 7, 2, 3, 2), (0, 7, 4, 5)])
def test_under_autocast_the_drop_in_has_pytorchs_type(device, dtype, shape):
    for x in (
        tensor(shape, device, each) for each in (torch.float16, torch.bfloat16, torch.float32)
    ):
        with torch.autocast(device, dtype):
            y, gradient = result_and_gradient(OURS, x)
            expected_type = THEIRS(x).dtype
        assert (y.dtype, gradient.dtype) == (expected_type, x.dtype)
        torch.testing.assert_close(y, THEIRS(x.float()).to(y.dtype))
        assert OURS(x).dtype == x.dtype


@on_each_device
def test_under_autocast_the_other_calls_keep_the_input_type(device):
    x = tensor((2, 7, 4, 5), device, torch.float16)
    with torch.autocast(device, torch.float16):
        assert ours.lrn(x, 3).dtype == kernels.lrn(x.requires_grad_(), 3).dtype == torch.float16


@on_each_device
def test_a_large_sum_under_autocast_stays_finite(device):
    x = torch.ones(2, 96, 27, 27, device=device, dtype=torch.float16)
    with torch.autocast(device, torch.float16):
        assert ours.LocalResponseNorm(5)(x).sum().isfinite()


def second_derivative(function, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def forward_mode(function, x):
    with torch.autograd.forward_ad.dual_level():
        y = function(torch.autograd.forward_ad.make_dual(x, x.cos()))
        return tuple(torch.autograd.forward_ad.unpack_dual(y))


def checkpointed(function, x, reentrant):
    x = x.clone().requires_grad_()
    torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant).sum().backward()
    return x.grad


def in_inference_mode(function, x):
    with torch.inference_mode():
        return function(x + 1)


def vmap_over_backward(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return torch.vmap(lambda g: torch.autograd.grad(y, x, g))(torch.stack([x, x.cos()]).detach())


TRANSFORMS = {
    "second derivative": second_derivative,
    "forward mode": forward_mode,
    "checkpoint": partial(checkpointed, reentrant=False),
    "reentrant checkpoint": partial(checkpointed, reentrant=True),
    "inference mode": in_inference_mode,
    "vmap": lambda f, x: result_and_gradient(torch.vmap(f, in_dims=2), x),
    "nested vmap": lambda f, x: torch.vmap(torch.vmap(f))(x.expand(2, *x.shape)),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "per-sample gradients": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x[0]),
    "batched backward": lambda f, x: torch.autograd.functional.jacobian(f, x[0], vectorize=True),
    "vmap over backward": vmap_over_backward,
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@on_each_device
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_match_pytorch(device, transform):
    def in_process(x):
        return kernels.lrn(x, **presets.pytorch(4, **STRONG) | {"layout": "NCHW"[: x.dim()]})

    x = tensor((2, 3, 6, 2), device)
    for function in (OURS, in_process):
        torch.testing.assert_close(transform(function, x), transform(THEIRS, x))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0, 5)])
def test_an_empty_tensor_has_higher_derivatives(shape):
    assert second_derivative(OURS, tensor(shape))[0].shape == shape
    assert torch.func.grad(lambda x: OURS(x).sum())(tensor(shape)).shape == shape


def test_vmap_runs_the_kernel_once():
    names = operators_run(lambda: torch.vmap(OURS)(tensor((9, 2, 7, 5))))
    assert 0 < names.count("lrn_service::lrn") < 9
    assert "aten::pow" not in names


def test_tensor_subclasses_keep_their_class():
    from torch.testing._internal.two_tensor import TwoTensor

    class Tagged(torch.Tensor):
        pass

    x = tensor((2, 7, 4, 5))
    tagged, pair = OURS(x.as_subclass(Tagged)), OURS(TwoTensor(x, 2 * x))
    assert type(tagged) is Tagged
    torch.testing.assert_close(
        (tagged.as_subclass(torch.Tensor), pair.b), (THEIRS(x), THEIRS(2 * x))
    )


@on_each_device
def test_replace_keeps_the_model_and_its_hooks(device):
    original, model, calls = network(device), network(device), []
    model[2].register_forward_hook(lambda *arguments: calls.append(1))
    assert ours.replace(model) is model
    assert type(model[2]) is type(model[6]) is ours.LocalResponseNorm
    assert repr(model) == repr(original).replace("Local", "service.torch.Local")
    model.load_state_dict(original.state_dict())
    assert_same_function(model, original, images(device=device))
    assert calls == [1]
    assert type(ours.replace(torch.nn.LocalResponseNorm(3))) is ours.LocalResponseNorm
    assert ours.restore(model) is model
    assert repr(model) == repr(original)
    assert "lrn_service::lrn" not in operators_run(lambda: model(images(device=device)))
    assert calls == [1, 1]


def test_replace_names_the_layers_that_it_leaves_alone():
    class Custom(torch.nn.LocalResponseNorm):
        pass

    class FromOurs(ours.LocalResponseNorm):
        pass

    layers = [Custom(3), FromOurs(3), torch.nn.CrossMapLRN2d(3)]
    types = list(map(type, layers))
    model = torch.nn.ModuleDict({"features": torch.nn.Sequential(*layers)})
    with pytest.warns(UserWarning, match=r": features.0 \(Custom\), features.2 \(CrossMapLRN2d\)$"):
        ours.replace(model)
    ours.restore(model)
    assert list(map(type, layers)) == types


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("model.pt", partial(torch.load, weights_only=False)),
        ("fx.pt", partial(torch.load, weights_only=False)),
        ("traced.pt", torch.jit.load),
        pytest.param(
            "exported.pt2",
            lambda path: torch.export.load(path).module(),
            marks=[
                pytest.mark.slow,
                pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote it"),
            ],
        ),
    ],
)
def test_what_version_1_saved_still_loads_and_trains(name, load):
    """Version 1.0.0 wrote these files. Only their records of source files were left out."""
    model = load(Path(__file__).parents[1] / "data" / "pytorch" / name)
    assert_same_function(model, lambda x: THEIRS(THEIRS(x, size=5)), tensor((3, 7, 2, 2)))


@on_each_device
def test_a_layer_follows_changes_to_its_attributes(device):
    layer, x = ours.LocalResponseNorm(5, **STRONG), tensor((2, 7, 4, 5), device)
    for name, value in [("size", 5), ("size", 4), ("alpha", 3.0), ("beta", 0.6), ("k", 2)]:
        setattr(layer, name, value)
        assert_same_function(layer, partial(torch.nn.LocalResponseNorm.forward, layer), x)


def test_deepcopy_and_save():
    model, file = ours.replace(network()), io.BytesIO()
    expected = model(images())
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert type(other[2]) is ours.LocalResponseNorm
        assert torch.equal(other(images()), expected)


@pytest.mark.slow
@on_each_device
def test_pytorchs_own_samples(device):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == "nn.functional.local_response_norm")
    count = 0
    for dtype in info.supported_dtypes(device):
        for sample in info.sample_inputs(device, dtype):
            x, count = sample.input, count + 1
            function, reference = (
                lambda x, f=f, sample=sample: f(x, *sample.args, **sample.kwargs)
                for f in (ours.local_response_norm, F.local_response_norm)
            )
            if not dtype.is_floating_point:
                assert torch.equal(function(x), reference(x))
                continue
            # PyTorch rounds to 16 bits after every step, so float64 is the fairer reference.
            g = tensor(x.shape, device, dtype, seed=1)
            expected = result_and_gradient(reference, x.double(), g.double())
            torch.testing.assert_close(
                result_and_gradient(function, x, g), [each.to(dtype) for each in expected]
            )
    assert count >= (55 if device == "cpu" else 44)  # CUDA has no integer pooling


@pytest.mark.gpu
@pytest.mark.parametrize("size", [5, 41])
def test_cuda_graphs_replay_both_passes(size):
    x = tensor((2, 64, 4, 5), "cuda")
    layer = ours.LocalResponseNorm(size, **STRONG)
    graphed = torch.cuda.make_graphed_callables(layer, (torch.zeros_like(x).requires_grad_(),))
    assert_same_function(graphed, partial(THEIRS, size=size), x)


@pytest.mark.gpu
def test_without_cupy_the_layer_warns_and_still_computes():
    script = (
        "import sys, torch; sys.modules['cupy'] = None; import service.torch\n"
        "x = torch.rand(2, 7, 4, 5, device='cuda')\n"
        "y = service.torch.local_response_norm(x, 3, 1)\n"
        "torch.testing.assert_close(y, torch.nn.functional.local_response_norm(x, 3, 1))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "extra cuda12 or cuda13" in done.stderr

"""The layer and `service.kernels` under PyTorch's compiler, tracers and exporters."""

import importlib.util
import io
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from service import errors, kernels, presets
from tests import oracle, samples
from tests.torch_layer.helpers import (
    STRONG,
    Calling,
    F,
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

OPERATORS = torch.ops.lrn_service


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def exported(model, x, **options):
    """With any batch size, and through a file."""
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (x,), dynamic_shapes=(batch,), **options)
    assert "lrn_service.lrn" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


def jit_traced(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), file)
    file.seek(0)
    return torch.jit.load(file)


def fx_traced(model, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(model)(x)


TRACERS = {
    "compile": lambda model, x: compiled(model),
    "compile, dynamic": lambda model, x: compiled(model, dynamic=True),
    "export": exported,
    "export, strict": partial(exported, strict=True),
    "jit.trace": jit_traced,
    "make_fx": fx_traced,
}
MODEL_TRACERS = TRACERS | {
    "jit.script": lambda model, x: torch.jit.script(model),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
}


def each_of(tracers):
    """Those with a second option are slow."""
    marks = {name: [pytest.mark.slow] if "," in name else [] for name in tracers}
    cases = [pytest.param(each, id=name, marks=marks[name]) for name, each in tracers.items()]
    return pytest.mark.parametrize("tracer", cases)


@on_each_device
@each_of(MODEL_TRACERS)
def test_a_traced_model_follows_new_inputs_and_trains(device, tracer):
    traced = tracer(ours.replace(network(device)), images(4, device))
    assert_same_function(traced, network(device), images(4, device, seed=2))


@pytest.mark.parametrize("tracer", [exported, jit_traced])
def test_a_saved_program_takes_another_batch_size(tracer):
    assert_same_function(tracer(ours.replace(network()), images(4)), network(), images(7))


def test_symbolic_tracing_records_a_call_with_options():
    call = Calling(lambda x: ours.lrn(x, 3, alpha=1, cross_channel=False))
    assert_same_function(torch.fx.symbolic_trace(call), call, images())


@pytest.mark.slow
def test_a_distributed_tensor_goes_through_pytorchs_operations():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def both(x):
        return ours.local_response_norm(x, 3, 1) + ours.lrn(x, 3, alpha=1)

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(images(), init_device_mesh("cpu", (1,)), [Shard(0)])
        for function in (both, compiled(both)):
            torch.testing.assert_close(function(x).to_local(), both(images()))
    finally:
        torch.distributed.destroy_process_group()


@on_each_device
@each_of(TRACERS)
def test_traced_calls_with_options(device, tracer):
    options = presets.caffe(3, norm_region="WITHIN_CHANNEL") | {"layout": "NHWC"}

    def calls(x):
        constant = torch.ones_like(x)
        kernels.lrn(constant, 2, alpha=1, out=constant)
        y = kernels.lrn_grad(x, kernels.lrn(x, **options), **options)
        return ours.lrn(x, **options) + y * constant

    traced = tracer(Calling(calls), images(4, device))
    assert_same_function(traced, calls, images(4, device, seed=2))


@pytest.mark.slow
def test_compiled_per_sample_gradients():
    x = tensor((3, 2, 7, 5))
    function, reference = (
        torch.vmap(torch.func.grad(lambda x, f=f: f(x, 4, **STRONG).sum()))
        for f in (ours.local_response_norm, F.local_response_norm)
    )
    torch.testing.assert_close(compiled(function)(x), reference(x))


def test_a_traced_call_refuses_what_an_eager_one_does():
    x = tensor((2, 7, 4, 5))
    for call, words in [
        (lambda x: kernels.lrn(x.int(), 3), "int32"),
        (lambda x: kernels.lrn(x[0], 3), "4 dimensions"),
        (lambda x: kernels.lrn(x[:1], 3, out=x), "out: "),
        (lambda x: kernels.lrn_grad(x, x[:1], 3), "input_gradient: "),
        (lambda x: kernels.lrn(x.clone().requires_grad_(), 3, out=x), "needs a gradient"),
    ]:
        with pytest.raises(errors.InvalidTensorError, match=words):
            fx_traced(call, x)


@pytest.mark.slow
def test_one_compiled_function_follows_changing_scalars():
    x = tensor((2, 7, 4, 5))
    function = compiled(lambda x, n, a: ours.local_response_norm(x, n, a) + ours.lrn(x, n, alpha=a))
    for size, alpha in [(3, 1.0), (5, 2.0), (7, 3.0)]:
        torch.testing.assert_close(
            function(x, size, alpha), 2 * F.local_response_norm(x, size, alpha)
        )


def test_compiled_code_may_hold_numpy_arrays():
    x = samples.tensor((2, 7, 4, 5))
    torch.compiler.reset()
    function = torch.compile(lambda x: kernels.lrn(x + 1, 3, alpha=1), backend="eager")
    oracle.check(function(x), x + 1, 3, alpha=1)


@pytest.mark.parametrize(
    ("call", "marked"),
    [
        (ours.LocalResponseNorm(3), False),
        (partial(ours.lrn, local_size=3), False),
        (partial(kernels.lrn, local_size=3), False),
        (lambda x: torch.from_numpy(kernels.lrn(x.numpy(), 3)), True),
    ],
    ids=["layer", "service.torch", "tensor", "NumPy"],
)
def test_compiling_beside_a_lazily_imported_module(call, marked, monkeypatch, tmp_path):
    """CuPy has such modules. One that loads while the compiler reads sys.modules breaks it."""
    if not marked:  # as if PyTorch had renamed this private mark
        monkeypatch.delattr(kernels.pytorch.is_loaded, "_dynamo_marked_constant")
    x = tensor((2, 7, 4, 5))
    torch.compile(call, backend="eager")(x)  # the compiler's first use looks at every module
    torch.compiler.reset()
    (tmp_path / "lazy.py").write_text("import sys; sys.modules[__file__] = sys")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "lazy", module)
    spec.loader.exec_module(module)
    assert torch.equal(torch.compile(call, backend="eager")(x), call(x))


@pytest.mark.slow
def test_the_first_call_may_come_from_compiled_code():
    script = (
        "import torch; from service.kernels import lrn\n"
        "x = torch.rand(2, 7, 4, 5, requires_grad=True)\n"
        "y = torch.compile(lambda x: lrn(x, 3, alpha=1), fullgraph=True, backend='eager')(x)\n"
        "expected = torch.nn.functional.local_response_norm(x, 3, 1)\n"
        "pairs = ([it, *torch.autograd.grad(it.sum(), x)] for it in (y, expected))\n"
        "torch.testing.assert_close(*pairs)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_opcheck(device, dtype):
    x = tensor((2, 6, 4, 5), device, dtype)
    scalars = (4, 2.5, 0.75, 1.5, True, "BEHIND", "CHANNELS")
    for view in (x, x.to(memory_format=torch.channels_last), x[:, ::2, 0], x[:0]):
        view, g = view.detach(), tensor(view.shape, device, dtype, seed=1)
        torch.library.opcheck(OPERATORS.lrn_backward.default, (view, g, *scalars))
        torch.library.opcheck(OPERATORS.lrn.default, (view.requires_grad_(), *scalars))


@pytest.mark.slow
@on_each_device
def test_inductor_keeps_channels_last(device):
    """It asserts the strides that it was promised. With no other operation, it compiles no C++."""
    layer, x = ours.LocalResponseNorm(4, **STRONG), tensor((2, 7, 4, 5), device)
    x = x.contiguous(memory_format=torch.channels_last)
    pairs = [result_and_gradient(each, x, x.cos()) for each in (compiled(layer, "inductor"), layer)]
    torch.testing.assert_close(*pairs, check_stride=True)


def compiler_for(device):
    """On a CPU, Inductor would spend half a minute in the C++ compiler, on the other layers."""
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.slow
@on_each_device
def test_a_compiled_model_in_channels_last_under_autocast(device):
    model = ours.replace(network(device)).to(memory_format=torch.channels_last)
    x = images(device=device).contiguous(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        models = (compiled(model, compiler_for(device)), model)
        pairs = [result_and_gradient(each, x) for each in models]
    for actual, expected in zip(*pairs, strict=True):
        # The compiler skips some roundings to bfloat16 between the other layers.
        assert (actual - expected).norm() < 0.02 * expected.norm()


def losses(model, device, steps):
    """Learns which quadrant of an image is the brightest."""
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(steps):
        x = images(32, device, seed=step)
        loss = F.cross_entropy(model(x), F.avg_pool2d(x.mean(1), 6).flatten(1).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return np.array(curve)


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        pytest.param("cpu", None, marks=pytest.mark.slow),
        *(
            pytest.param("cuda", mode, marks=pytest.mark.gpu)
            for mode in (None, "default", "reduce-overhead")
        ),
    ],
)
def test_training_follows_pytorchs_loss_curve(device, mode):
    model = ours.replace(network(device))
    curve = losses(compiled(model, "inductor", mode=mode) if mode else model, device, 300)
    expected = losses(network(device), device, 300)
    np.testing.assert_allclose(curve, expected, rtol=1e-3)
    assert curve[-20:].mean() < curve[0] / 2

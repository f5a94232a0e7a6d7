"""The PyTorch layer and the cost of one call, beside PyTorch's own LRN, torch.compile and cuDNN.

python -m benchmarks.layer [--device cpu] [--only calls layer graph training alexnet compiled]
"""

import copy
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch import nn

import service.torch
from benchmarks.common import LAYERS, Report, argument_parser, label, processor, verify_peer
from benchmarks.cudnn import CudnnLayer, CudnnLrn
from service.kernels import lrn, lrn_grad

SIZE, ALPHA, BETA, K = 5, 1e-4, 0.75, 1.0
ROUNDS = 9
CALLS_IN_GRAPH = 100
BATCHES = {"cuda": 128, "cpu": 16}
FORMATS = {
    "float32": (torch.float32, torch.contiguous_format),
    "float16, channels last": (torch.float16, torch.channels_last),
}

Work = Callable[[], Any]


def wall_times(rivals: Mapping[str, Work], device: str, repeats: int) -> dict[str, float]:
    """Median seconds a call, with the device's queue drained. Rivals take turns in each round."""
    wait = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + ROUNDS):
        for name, work in rivals.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            wait()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: median(each[1:]) for name, each in times.items()}  # the first round compiles


def time_layers(rivals: Mapping[str, Work], x: Any, device: str) -> dict[str, float]:
    """Microseconds a call, after checking that every rival but the floor computes LRN."""
    for name, work in rivals.items():
        if name != "torch.relu":
            verify_peer(torch.as_tensor(work()).cpu().numpy(), x.cpu().numpy(), SIZE)
    times = wall_times(rivals, device, 300 if device == "cuda" or x.numel() < 10_000 else 3)
    return {name: 1e6 * seconds for name, seconds in times.items()}


def activations(batch: int, device: str) -> Any:
    """Large enough that the default Alpha matters to the check."""
    return 50 * torch.randn(batch, *LAYERS[0], device=device)


def peers(x: Any) -> dict[str, Work]:
    theirs = nn.LocalResponseNorm(SIZE, ALPHA, BETA, K)
    layers = {"PyTorch": theirs, "torch.compile": torch.compile(theirs, dynamic=False)}
    if x.is_cuda:
        layers["cuDNN"] = CudnnLayer(SIZE, ALPHA, BETA, K)
    return {name: partial(each, x) for name, each in layers.items()}


def calls(report: Report, device: str) -> None:
    x = activations(1, device)
    out = torch.empty_like(x)
    if device == "cuda":
        import cupy

        array = cupy.asarray(x)
    else:
        array = x.numpy()
    rivals = {
        "torch.relu": lambda: torch.relu(x),
        "Tensor": lambda: lrn(x, SIZE, alpha=ALPHA, beta=BETA, bias=K),
        "Tensor, with out": lambda: lrn(x, SIZE, alpha=ALPHA, beta=BETA, bias=K, out=out),
        "CuPy or NumPy array": lambda: lrn(array, SIZE, alpha=ALPHA, beta=BETA, bias=K),
    }
    times = time_layers(rivals | peers(x), x, device)
    for name, microseconds in times.items():
        row = {"Call": name, "µs": microseconds, "Times relu": microseconds / times["torch.relu"]}
        report.add(f"service.kernels.lrn on {label(x.shape)}", row)


@torch.no_grad()
def layer(report: Report, device: str) -> None:
    ours = service.torch.LocalResponseNorm(SIZE, ALPHA, BETA, K)
    tiny = 50 * torch.randn(1, 8, 4, 4, device=device)
    for x in (tiny, *(activations(batch, device) for batch in (1, 8, 32))):
        times = time_layers({"Ours": partial(ours, x)} | peers(x), x, device)
        rival = "cuDNN" if x.is_cuda else "PyTorch"
        times[f"Ours over {rival}"] = times["Ours"] / times[rival]
        report.add("The layer in inference, µs", {"Input": label(x.shape)} | times)


def captured(work: Work) -> tuple[Work, Any]:
    """Record many calls in a CUDA graph. Returns its replay, and the result that a replay gave."""
    stream, recording = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # compiling cannot be recorded
    with torch.cuda.graph(recording, stream=stream):
        for _ in range(CALLS_IN_GRAPH - 1):
            work()
        result = work()
    result.fill_(torch.nan)
    recording.replay()
    return recording.replay, result


@torch.no_grad()
def graph(report: Report, device: str) -> None:
    """The GPU's own time, without the host's cost of a call. Small inputs stay in the L2 cache."""
    if device != "cuda":
        return
    ours = service.torch.LocalResponseNorm(SIZE, ALPHA, BETA, K)
    for batch in (1, 2, 4, 8, 16, 32):
        x, g = activations(batch, device), activations(batch, device)
        cudnn = CudnnLrn(x, SIZE, ALPHA, BETA, K)
        y = cudnn.forward(x, torch.empty_like(x))
        rivals: dict[str, Work] = {
            "Copy": partial(torch.empty_like(x).copy_, x),
            "Ours": partial(ours, x),
            "cuDNN": partial(cudnn.forward, x, torch.empty_like(x)),
            "PyTorch": partial(nn.LocalResponseNorm(SIZE, ALPHA, BETA, K), x),
            "Gradient: ours": partial(lrn_grad, x, g, SIZE, alpha=ALPHA, beta=BETA, bias=K),
            "Gradient: cuDNN": partial(cudnn.backward, x, y, g, torch.empty_like(x)),
        }
        replays = {}
        for name, work in rivals.items():
            if "cuDNN" in name:
                work = partial(cudnn.on_current_stream, work)
            replays[name], result = captured(work)
            if name != "Copy":
                given = g[-1:].cpu().numpy() if "Gradient" in name else None
                verify_peer(result[-1:].cpu().numpy(), x[-1:].cpu().numpy(), SIZE, given)
        times = wall_times(replays, device, 10)
        row = {name: 1e6 * seconds / CALLS_IN_GRAPH for name, seconds in times.items()}
        report.add(f"In a CUDA graph, {label(LAYERS[0])}, µs a call", {"Batch": batch} | row)
        cudnn.close()


def training(report: Report, device: str) -> None:
    x, g = activations(1, device).requires_grad_(), activations(1, device)
    layers = {
        "torch.relu": torch.relu,
        "Ours": service.torch.LocalResponseNorm(SIZE, ALPHA, BETA, K),
        "PyTorch": nn.LocalResponseNorm(SIZE, ALPHA, BETA, K),
    }
    if x.is_cuda:
        layers["cuDNN"] = CudnnLayer(SIZE, ALPHA, BETA, K)

    def both_passes(layer: Any) -> Any:
        return torch.autograd.grad(layer(x), x, g)[0]

    for name in layers.keys() - {"torch.relu"}:
        gradient, values, weights = (it.detach().cpu() for it in (both_passes(layers[name]), x, g))
        verify_peer(gradient.numpy(), values.numpy(), SIZE, weights.numpy())
    rivals = {name: partial(both_passes, each) for name, each in layers.items()}
    times = wall_times(rivals, device, 300 if x.is_cuda else 3)
    for name, seconds in times.items():
        row = {"Layer": name, "µs": 1e6 * seconds, "Times relu": seconds / times["torch.relu"]}
        report.add(f"Forward and backward on {label(x.shape)}", row)


def alexnet_with(norm: Callable[[], nn.Module]) -> nn.Module:
    """Caffe's AlexNet, with LRN before each of the first two poolings."""

    def convolution(*sizes: int, **options: int) -> list[nn.Module]:
        return [nn.Conv2d(*sizes, **options), nn.ReLU(inplace=True)]

    def dense(*sizes: int) -> list[nn.Module]:
        return [nn.Linear(*sizes), nn.ReLU(inplace=True), nn.Dropout()]

    torch.manual_seed(0)
    return nn.Sequential(
        *convolution(3, 96, 11, stride=4),
        *(norm(), nn.MaxPool2d(3, 2)),
        *convolution(96, 256, 5, padding=2, groups=2),
        *(norm(), nn.MaxPool2d(3, 2)),
        *convolution(256, 384, 3, padding=1),
        *convolution(384, 384, 3, padding=1, groups=2),
        *convolution(384, 256, 3, padding=1, groups=2),
        *(nn.MaxPool2d(3, 2), nn.Flatten()),
        *dense(256 * 6 * 6, 4096),
        *dense(4096, 4096),
        nn.Linear(4096, 1000),
    )


def infer(model: nn.Module, images: Any) -> None:
    with torch.no_grad():
        model(images)


def train(model: nn.Module, images: Any, labels: Any, optimizer: Any) -> None:
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def extra_megabytes(work: Work) -> float:
    """The most GPU memory that a step takes beside the weights and the images."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def alexnet(report: Report, device: str, whole_model_compiled: bool = False) -> None:
    their_layer = partial(nn.LocalResponseNorm, SIZE, ALPHA, BETA, K)
    theirs = alexnet_with(their_layer)
    models = {
        "No LRN": alexnet_with(nn.Identity),
        "Ours": service.torch.replace(copy.deepcopy(theirs)),
        "PyTorch": theirs,
    }
    if whole_model_compiled:
        models = {name: torch.compile(model, dynamic=False) for name, model in models.items()}
    else:
        models["torch.compile"] = alexnet_with(lambda: torch.compile(their_layer(), dynamic=False))
        if device == "cuda":
            models["cuDNN"] = alexnet_with(partial(CudnnLayer, SIZE, ALPHA, BETA, K))
    batch = BATCHES[device]
    table = f"AlexNet{', compiled whole,' * whole_model_compiled} at batch {batch}, ms a step"
    formats = list(FORMATS) if device == "cuda" and not whole_model_compiled else ["float32"]
    for name, training in product(formats, (False, True)):
        dtype, memory_format = FORMATS[name]
        images = torch.randn(batch, 3, 227, 227, device=device)
        images = images.to(dtype, memory_format=memory_format)
        for model in models.values():
            model.to(device, dtype, memory_format=memory_format).train(training)
        step = f"{'Training' if training else 'Inference'}, {name}"
        report.add(table, {"Step": step} | time_steps(models, images, training))


def time_steps(models: Mapping[str, nn.Module], images: Any, training: bool) -> dict[str, float]:
    torch.compiler.reset()  # or it would reach its limit of recompilations, and give up
    labels = torch.randint(1000, (len(images),), device=images.device)
    steps: dict[str, Work] = {
        name: partial(train, model, images, labels, torch.optim.SGD(model.parameters(), lr=1e-4))
        if training
        else partial(infer, model, images)
        for name, model in models.items()
    }
    times = wall_times(steps, images.device.type, 10 if images.is_cuda else 1)
    row = {name: 1e3 * seconds for name, seconds in times.items()}
    row["Ours over no LRN, %"] = 100 * (times["Ours"] / times["No LRN"] - 1)
    if images.is_cuda:
        row |= {f"{name}, MB": extra_megabytes(steps[name]) for name in ("Ours", "PyTorch")}
    return row


SECTIONS = {
    "calls": calls,
    "layer": layer,
    "graph": graph,
    "training": training,
    "alexnet": alexnet,
    "compiled": partial(alexnet, whole_model_compiled=True),
}


def main() -> None:
    parser = argument_parser(__doc__, SECTIONS)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    arguments = parser.parse_args()
    gpu = f"{torch.cuda.get_device_name()}, " if arguments.device == "cuda" else ""
    report = Report(f"{gpu}{processor()}, PyTorch {torch.__version__}")
    for name in arguments.only:
        SECTIONS[name](report, arguments.device)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

"""The CUDA kernels beside a device copy, cuDNN, PyTorch and torch.compile. Batch 128, cold L2."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from benchmarks.common import (
    LAYERS,
    OTHER_LAYERS,
    Report,
    argument_parser,
    label,
    verify,
    verify_peer,
)
from benchmarks.cudnn import CudnnLrn
from benchmarks.descriptors import draw_problems
from benchmarks.peers import ALPHA
from service.kernels import lrn, lrn_grad
from service.kernels.registry import choose
from tests.samples import REGIONS, tensor

BATCH = 128
REPEATS = 25
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Channel counts that fill no whole vector, and planes that are wider than a block.
EVERY_LAYER = [*LAYERS, *OTHER_LAYERS, (63, 56, 56), (250, 27, 27), (16, 150, 250)]
GRADIENT_FLOOR = 1.5  # it moves three tensors, and a copy two


@cache
def _cache_flusher() -> Any:
    return torch.empty(1 << 30, dtype=torch.uint8, device="cuda")


def microseconds(work: Callable[[], Any]) -> float:
    work()
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(REPEATS)]
    torch.cuda._sleep(20_000_000)  # a head start for Python, so that the GPU never waits for it
    for start, stop in events:
        _cache_flusher().zero_()
        start.record()
        work()
        stop.record()
    torch.cuda.synchronize()
    return 1000 * float(statistics.median(start.elapsed_time(stop) for start, stop in events))


def random_tensor(shape: tuple[int, ...], kind: str, nhwc: bool, aligned: bool) -> Any:
    offset = 0 if aligned else 1
    flat = torch.randn(offset + math.prod(shape), device="cuda", dtype=TYPES[kind])[offset:]
    n, c, h, w = shape
    return flat.view(n, h, w, c).permute(0, 3, 1, 2) if nhwc else flat.view(shape)


def last_image(images: Any) -> Any:
    image = images[-1:].cpu()
    if image.dtype == torch.bfloat16:
        return image.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return image.numpy()


class Case:
    """One input, and times as multiples of copying it."""

    def __init__(
        self,
        layer: tuple[int, ...],
        kind: str,
        nhwc: bool = False,
        batch: int = BATCH,
        aligned: bool = True,
    ):
        shape = (batch, *layer)
        self.x, self.g, self.out = (random_tensor(shape, kind, nhwc, aligned) for _ in range(3))
        source, target = (random_tensor(shape, kind, nhwc=False, aligned=True) for _ in range(2))
        self.copy = microseconds(lambda: target.copy_(source))
        self.row = {"Layer": label(layer), "Type": kind, "Copy, us": self.copy}

    def ratio(
        self,
        check: Any,
        work: Callable[[], Any],
        size: int,
        gradient: bool,
        alpha: float = ALPHA,
        **options: Any,
    ) -> float:
        self.out.fill_(float("nan"))
        result, x, g = (last_image(each) for each in (work(), self.x, self.g))
        check(result, x, size, g if gradient else None, alpha=alpha, **options)
        return microseconds(work) / self.copy

    def ours(
        self, size: int = 5, gradient: bool = False, alpha: float = ALPHA, **options: Any
    ) -> float:
        function: Any = lrn_grad if gradient else lrn
        inputs = (self.x, self.g) if gradient else (self.x,)

        def work() -> Any:
            return function(*inputs, size, alpha=alpha, out=self.out, **options)

        return self.ratio(verify, work, size, gradient, alpha, **options)

    def cudnn(self, gradient: bool = False) -> float:
        with closing(CudnnLrn(self.x, 5, ALPHA, 0.75, 1)) as layer:
            y = layer.forward(self.x, torch.empty_like(self.x))
            if gradient:
                return self.ratio(
                    verify_peer, lambda: layer.backward(self.x, y, self.g, self.out), 5, True
                )
            return self.ratio(verify_peer, lambda: layer.forward(self.x, self.out), 5, False)

    def pytorch(self, function: Callable[..., Any], size: int = 5, **options: Any) -> float:
        return self.ratio(
            verify_peer, lambda: function(self.x, size, ALPHA), size, False, **options
        )


def cases(layers: list[tuple[int, int, int]], nhwc: bool = False) -> Iterator[Case]:
    """In the types that the peers take too."""
    return (Case(layer, kind, nhwc) for layer in layers for kind in ("f32", "f16"))


def layout(nhwc: bool) -> str:
    return "NHWC" if nhwc else "NCHW"


def spatial_in_pytorch(x: Any, size: int, alpha: float) -> Any:
    mean = functional.avg_pool2d(x * x, size, stride=1, padding=size // 2)
    return x / (1 + alpha * size * mean) ** 0.75


def channels(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS):
        torch.compiler.reset()
        row = {"Ours": case.ours(), "cuDNN": case.cudnn()}
        row["torch.compile"] = case.pytorch(
            torch.compile(functional.local_response_norm, dynamic=False)
        )
        row["PyTorch"] = case.pytorch(functional.local_response_norm)
        report.add("Cross-channel NCHW, size 5: times a copy", case.row | row)


def sizes(report: Report) -> None:
    for nhwc, layer, kind in product((False, True), EVERY_LAYER, TYPES):
        case = Case(layer, kind, nhwc)
        row = {f"Size {size}": case.ours(size, beta=0.6) for size in (2, 3, 5, 8, 9, 12, 15, 16)}
        report.add(f"Cross-channel {layout(nhwc)}, Beta 0.6: times a copy", case.row | row)


def regions(report: Report) -> None:
    for nhwc, layer, kind in product((False, True), EVERY_LAYER, TYPES):
        case = Case(layer, kind, nhwc)
        row = {"Channels 5, gradient": case.ours(5, gradient=True)}
        for name, gradient, size in product(("spatial", "volume"), (False, True), (2, 3, 5)):
            column = f"{name.title()} {size}{', gradient' * gradient}"
            row[column] = case.ours(size, gradient, **REGIONS[name])
        report.add(f"Regions and sizes, {layout(nhwc)}: times a copy", case.row | row)


def betas(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS):
        row = {f"Beta {beta}": case.ours(beta=beta) for beta in (2.5, 8, 20)}
        row["Beta 400"] = case.ours(alpha=1e-3, beta=400)  # D to that power stays in range
        report.add("Other Betas, size 5: times a copy", case.row | row)


def magnitudes(report: Report) -> None:
    """Half zeros, and values so large that every element is computed again in float64."""
    for name, gradient, size in product(REGIONS, (False, True), (3, 101)):
        case = Case(LAYERS[0], "f32")
        timed = partial(case.ours, size, gradient, **REGIONS[name])
        row = {"Region": name, "Size": size, "Gradient": gradient, "Normal": timed()}
        case.x.mul_(1e20)
        huge = timed()
        case.x.div_(1e20).relu_()
        row |= {"After ReLU": timed(), "All near 1e20": huge}
        report.add("Magnitudes at 96x55x55 f32: times a copy", row)


def descriptors(report: Report) -> None:
    """Seeded random problems, each against its floor."""
    timed = []
    for problem in draw_problems():
        case = Case(problem.layer, problem.kind, problem.nhwc, problem.batch, problem.aligned)
        ratio = case.ours(problem.size, problem.gradient, **REGIONS[problem.region])
        timed.append((ratio / (GRADIENT_FLOOR if problem.gradient else 1), problem))
    for ratio, problem in sorted(timed, reverse=True)[:10]:
        row = {name.title(): value for name, value in problem._asdict().items()}
        row |= {"Layer": label(problem.layer), "Times the floor": ratio}
        report.add("The ten worst random descriptors", row)
    for region in ("all", *REGIONS):
        ratios = [ratio for ratio, problem in timed if region in ("all", problem.region)]
        row = {"Region": region, "Descriptors": len(ratios)}
        row |= {"Median": statistics.median(ratios), "Worst": max(ratios)}
        report.add("Random descriptors: times the floor", row)


def nhwc(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS, nhwc=True):
        row = {"Ours": case.ours(), "cuDNN": case.cudnn()}
        report.add("Cross-channel NHWC, size 5: times a copy", case.row | row)


def spatial(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS):
        row = {"Ours": case.ours(cross_channel=False)}
        row["PyTorch"] = case.pytorch(spatial_in_pytorch, cross_channel=False)
        report.add("Spatial, size 5: times a copy", case.row | row)


def gradient(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS):
        row = {"Ours": case.ours(gradient=True), "cuDNN": case.cudnn(gradient=True)}
        report.add("Cross-channel gradient, size 5: times a copy of one tensor", case.row | row)


def growth(report: Report) -> None:
    usual, tenfold = (Case(LAYERS[2], "f32", batch=batch) for batch in (BATCH, 10 * BATCH))
    for name, region in REGIONS.items():
        base = usual.ours(**region)
        row = {"Region": name, "Size 5, times a copy": base}
        row |= {f"Size {size}": usual.ours(size, **region) / base for size in (101, 2**32 - 1)}
        row["Batch x 10"] = tenfold.ours(**region) * tenfold.copy / (base * usual.copy)
        report.add("Growth at 192x56x56 f32: times size 5", row)


def transfers(report: Report) -> None:
    """Host arrays in and out, as the server's workers run them."""
    x = tensor((32, *LAYERS[0]))
    backend: Any = choose("cuda").backend

    def repeat(pair: list[Any]) -> None:
        for _ in range(REPEATS):
            lrn(pair[0], 5, alpha=ALPHA, backend="cuda", out=pair[1])

    for name, allocate, threads in (
        ("Pageable", bytearray, 1),
        *(("Pinned", backend.allocate_host, n) for n in (1, 4)),
    ):
        pairs = [
            [np.ndarray(x.shape, x.dtype, allocate(x.nbytes)) for _ in "xy"] for _ in range(threads)
        ]
        for pair in pairs:
            pair[0][...] = x
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(repeat, pairs))
            verify(pairs[-1][1][-1:], x[-1:], 5, alpha=ALPHA)
            start = time.perf_counter()
            list(pool.map(repeat, pairs))
            each = 1000 * (time.perf_counter() - start) / (REPEATS * threads)
        report.add(
            "37 MB to the GPU and back", {"Memory": name, "Streams": threads, "ms a tensor": each}
        )


BESIDE_PEERS = (channels, nhwc, gradient, spatial)
SECTIONS = {
    each.__name__: each
    for each in (*BESIDE_PEERS, sizes, regions, betas, magnitudes, descriptors, growth, transfers)
}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    report = Report(f"{torch.cuda.get_device_name()}; {versions}")
    for name in arguments.only:
        SECTIONS[name](report)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

"""The CUDA kernels beside a device copy, cuDNN, PyTorch and torch.compile. Batch 128, cold L2."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import Any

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
from benchmarks.peers import ALPHA
from service.kernels import lrn, lrn_grad
from service.kernels.registry import choose
from tests.samples import REGIONS, tensor

BATCH = 128
REPEATS = 25
TYPES = {"f32": torch.float32, "f16": torch.float16}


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


class Case:
    """One input, and times as multiples of copying it."""

    def __init__(self, layer: tuple[int, ...], kind: str, nhwc: bool = False, batch: int = BATCH):
        layout = torch.channels_last if nhwc else torch.contiguous_format
        self.x, self.g, self.out = (
            torch.randn(batch, *layer, device="cuda", dtype=TYPES[kind]).to(memory_format=layout)
            for _ in range(3)
        )
        self.copy = microseconds(lambda: self.out.copy_(self.x))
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
        result, x, g = (each[-1:].cpu().numpy() for each in (work(), self.x, self.g))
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
    return (Case(layer, kind, nhwc) for layer in layers for kind in TYPES)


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


def others(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS):
        row = {f"Size {size}": case.ours(size, beta=0.6) for size in (2, 3, 4, 7, 8, 9)}
        row |= {f"Size 5, Beta {beta}": case.ours(beta=beta) for beta in (2.5, 8, 20)}
        row |= {f"Size {size}, Beta 20": case.ours(size, beta=20) for size in (7, 9)}
        row["Size 5, Beta 400"] = case.ours(alpha=1e-3, beta=400)  # D to that power stays in range
        report.add("Other sizes at Beta 0.6, and other Betas: times a copy", case.row | row)


def nhwc(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS, nhwc=True):
        row = {"Ours": case.ours(), "Ours, size 9": case.ours(9), "cuDNN": case.cudnn()}
        report.add("Cross-channel NHWC, size 5: times a copy", case.row | row)


def spatial(report: Report) -> None:
    for case in cases(LAYERS + OTHER_LAYERS):
        row = {f"Size {size}": case.ours(size, cross_channel=False) for size in (3, 5)}
        row["PyTorch, size 5"] = case.pytorch(spatial_in_pytorch, cross_channel=False)
        report.add("Spatial: times a copy", case.row | row)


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
        *(("Pinned", backend.pinned, n) for n in (1, 4)),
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


SECTIONS = {
    each.__name__: each for each in (channels, others, nhwc, spatial, gradient, growth, transfers)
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

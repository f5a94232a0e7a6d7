"""The CPU back ends beside a copy and five other libraries, on one thread."""

import math
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from benchmarks import peers
from benchmarks.common import (
    LAYERS,
    OTHER_LAYERS,
    Report,
    argument_parser,
    label,
    processor,
    verify,
    verify_peer,
)
from benchmarks.peers import ALPHA
from service.kernels import lrn, lrn_grad
from service.kernels.threads import set_thread_count
from service.machine import usable_cores
from service.spec.arrays import Array
from tests.samples import DTYPES, REGIONS, channels_last, tensor

BATCH = 32
UNCACHED_ELEMENTS = 20_000_000
BACKENDS = ("numba", "numpy")

Work = Callable[[], Any]


def milliseconds(*works: Work) -> list[float]:
    """Medians of 3 to 41 rounds. The works take turns, so that a slow spell hits them all."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 41 and sum(map(sum, rounds)) < 0.3):
        rounds.append([_seconds(work) for work in works])
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _seconds(work: Work) -> float:
    work()  # so that the caches hold this work's data, and not its neighbour's
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(work: Work, base: Work) -> float:
    slow, fast = milliseconds(work, base)
    return slow / fast


def copy(x: Array) -> Work:
    return partial(np.copyto, x.copy("K"), x)


def ours(backend: str, x: Array, size: int = 5, gradient: bool = False, **options: Any) -> Work:
    g = x[::-1].copy("K") if gradient else None
    function: Any = partial(lrn_grad, x, g) if gradient else partial(lrn, x)
    options = {"alpha": ALPHA} | options
    work = partial(function, size, backend=backend, out=np.full_like(x, np.nan), **options)
    verify(work()[-1:], x[-1:], size, None if g is None else g[-1:], **options)
    return work


def peer(layer: peers.Layer, x: Array, **options: Any) -> Work:
    verify_peer(layer(x)[-1:], x[-1:], 5, alpha=ALPHA, **options)
    return partial(layer, x)


def uncached(layer: tuple[int, ...]) -> Array:
    return tensor((UNCACHED_ELEMENTS // math.prod(layer), *layer))


def channels(report: Report) -> None:
    cases = [((BATCH, *layer), 0.75) for layer in LAYERS + OTHER_LAYERS]
    for shape, beta in [*cases, ((BATCH, *LAYERS[0]), 0.6), ((1, *LAYERS[0]), 0.75)]:
        x = tensor(shape)
        rivals = {
            "OpenVINO": peers.openvino(x.shape, [1], 5, ALPHA, beta, 1),
            "ncnn": peers.ncnn(5, ALPHA, beta),
            "OpenCV": peers.opencv(5, alpha=ALPHA, beta=beta),
            "ONNX Runtime": peers.onnx_runtime(5, alpha=ALPHA, beta=beta),
            "PyTorch": peers.pytorch(5, alpha=ALPHA, beta=beta),
        }
        works = {"Copy": copy(x)} | {name: ours(name, x, beta=beta) for name in BACKENDS}
        works |= {name: peer(rival, x, beta=beta) for name, rival in rivals.items()}
        times = dict(zip(works, milliseconds(*works.values()), strict=True))
        lead = {"Best peer / numba": min(times[name] for name in rivals) / times["numba"]}
        lead["ONNX Runtime / numpy"] = times["ONNX Runtime"] / times["numpy"]
        row = {"Tensor": label(shape), "Beta": str(beta)} | times | lead
        report.add("Cross-channel f32, size 5: milliseconds", row)


def layers(report: Report) -> None:
    for layer in [*LAYERS, *OTHER_LAYERS, (32, 150, 250)]:
        x = uncached(layer)
        inputs = {"": x, ", after ReLU": np.maximum(x, 0), ", NHWC": channels_last(x)}
        row = {
            direction + form: ratio(ours("numba", array, gradient=gradient), copy(array))
            for direction, gradient in (("Forward", False), ("Gradient", True))
            for form, array in inputs.items()
        }
        report.add("numba across channels, 80 MB: times a copy", {"Layer": label(layer)} | row)


def types(report: Report) -> None:
    for shape, beta in product([(1, 192, 112, 112), (BATCH, *LAYERS[0])], (0.75, 0.6)):
        x = tensor(shape)
        works = [ours("numba", x.astype(dtype), beta=beta) for dtype in DTYPES]
        single, half, brain = milliseconds(*works)
        row = {"float32, ms": single, "float16": half / single, "bfloat16": brain / single}
        case = {"Tensor": label(shape), "Beta": str(beta)}
        report.add("numba across channels: times float32", case | row)


def forms(report: Report) -> None:
    x = tensor((BATCH, *LAYERS[0]))
    cases: dict[str, tuple[Array, dict[str, Any]]] = {
        "Forward": (x, {}),
        "NHWC": (channels_last(x), {}),
        "FLOAT16": (x.astype(np.float16), {}),
        "bfloat16": (x.astype(bfloat16), {}),
        "Beta 0.6": (x, {"beta": 0.6}),
        "Beta 20": (x, {"beta": 20, "alpha": ALPHA / 100}),
        "Gradient": (x, {"gradient": True}),
    }
    for backend in BACKENDS:
        for name, region in REGIONS.items():
            row = {
                case: ratio(ours(backend, array, **options, **region), copy(array))
                for case, (array, options) in cases.items()
            }
            report.add(
                "32x96x55x55, size 5: times a copy", {"Back end": backend, "Region": name} | row
            )


def growth(report: Report) -> None:
    x, tenfold = (tensor((batch, *LAYERS[0])) for batch in (BATCH, 10 * BATCH))
    for backend in BACKENDS:
        for name, region in REGIONS.items():
            base = ours(backend, x, **region)
            row = {
                f"Size {size}": ratio(ours(backend, x, size, **region), base)
                for size in (101, 2**32 - 1)
            }
            row["Batch x 10"] = ratio(ours(backend, tenfold, **region), base)
            row["Scratch at batch x 10, MB"] = scratch_megabytes(backend, tenfold, region)
            report.add(
                "Growth at 96x55x55: times size 5", {"Back end": backend, "Region": name} | row
            )


def scratch_megabytes(backend: Any, x: Array, region: dict[str, Any]) -> float:
    out = np.empty_like(x)
    tracemalloc.start()
    lrn(x, 5, backend=backend, out=out, **region)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def scaling(report: Report) -> None:
    x = tensor((4 * BATCH, *LAYERS[0]))
    cases: dict[str, dict[str, Any]] = {"Beta 0.75": {}, "Beta 0.6": {"beta": 0.6}}
    cases["Volume"] = REGIONS["volume"]
    works = [ours("numba", x, **options) for options in cases.values()]
    alone = milliseconds(*works)
    for threads in sorted({min(2**power, usable_cores()) for power in range(1, 8)}):
        set_thread_count(threads)
        row = dict(zip(cases, np.divide(alone, milliseconds(*works)), strict=True))
        report.add("numba on 128x96x55x55: speed-up over one thread", {"Threads": threads} | row)
    set_thread_count(1)


SECTIONS = {each.__name__: each for each in (channels, layers, types, forms, growth, scaling)}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    report = Report(processor())
    set_thread_count(1)
    for name in arguments.only:
        SECTIONS[name](report)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

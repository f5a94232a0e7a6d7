"""The CPU back ends beside a copy, OpenVINO, ONNX Runtime and PyTorch. Batch 32, one thread."""

import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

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
from service.kernels.registry import choose
from service.machine import usable_cores
from service.spec.arrays import Array
from tests.samples import REGIONS, channels_last, tensor

BATCH = 32
BACKENDS = ("numba", "numpy")


def milliseconds(work: Callable[[], Any]) -> float:
    """The median of at least 3 runs, and of up to 41 where they fit in half a second."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 41 and sum(times) < 0.5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def copy(x: Array) -> float:
    out = x.copy("K")
    return milliseconds(lambda: np.copyto(out, x))


def ours(backend: str, x: Array, size: int = 5, g: Array | None = None, **options: Any) -> float:
    out = np.full_like(x, np.nan)
    function: Any = lrn if g is None else lrn_grad
    inputs = (x,) if g is None else (x, g)

    def work() -> Array:
        return function(*inputs, size, alpha=ALPHA, backend=backend, out=out, **options)

    verify(work()[-1:], x[-1:], size, None if g is None else g[-1:], alpha=ALPHA, **options)
    return milliseconds(work)


def peer(layer: peers.Layer, x: Array, **options: Any) -> float:
    verify_peer(layer(x)[-1:], x[-1:], 5, alpha=ALPHA, **options)
    return milliseconds(lambda: layer(x))


def use_threads(count: int) -> None:
    backend: Any = choose("numba").backend
    backend.threads = count


def channels(report: Report) -> None:
    for layer in LAYERS + OTHER_LAYERS:
        x = tensor((BATCH, *layer))
        for beta in (0.75, 0.6):
            rivals = {
                "OpenVINO": peers.openvino(x.shape, [1], 5, ALPHA, beta, 1),
                "ONNX Runtime": peers.onnx_runtime(5, alpha=ALPHA, beta=beta),
                "PyTorch": peers.pytorch(5, alpha=ALPHA, beta=beta),
            }
            times = {name: ours(name, x, beta=beta) for name in BACKENDS}
            times |= {name: peer(rival, x, beta=beta) for name, rival in rivals.items()}
            ratios = {
                "Best peer / numba": min(map(times.__getitem__, rivals)) / times["numba"],
                "ONNX Runtime / numpy": times["ONNX Runtime"] / times["numpy"],
            }
            row = {"Layer": label(layer), "Beta": str(beta), "Copy": copy(x)}
            report.add("Cross-channel f32, size 5: milliseconds", row | times | ratios)


def forms(report: Report) -> None:
    x = tensor((BATCH, *LAYERS[0]))
    inputs = {"NCHW f32": x, "NCHW f16": x.astype(np.float16), "NHWC f32": channels_last(x)}
    for name, region in REGIONS.items():
        for backend in BACKENDS:
            row = {form: ours(backend, array, **region) for form, array in inputs.items()}
            row["Gradient, NCHW f32"] = ours(backend, x, g=x[::-1].copy(), **region)
            report.add(
                "96x55x55, size 5: milliseconds", {"Region": name, "Back end": backend} | row
            )


def growth(report: Report) -> None:
    x, tenfold = (tensor((batch, *LAYERS[0])) for batch in (BATCH, 10 * BATCH))
    for name, region in REGIONS.items():
        for backend in BACKENDS:
            base = ours(backend, x, **region)
            row = {
                f"Size {size}": ours(backend, x, size, **region) / base for size in (101, 2**32 - 1)
            }
            row["Batch x 10"] = ours(backend, tenfold, **region) / base
            row["Scratch at batch x 10, MB"] = scratch_megabytes(backend, tenfold, region)
            report.add(
                "Growth at 96x55x55: times size 5", {"Region": name, "Back end": backend} | row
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
    work: dict[str, dict[str, Any]] = {"Beta 0.75": {}, "Beta 0.6": {"beta": 0.6}}
    work["Volume"] = REGIONS["volume"]
    alone = {name: ours("numba", x, **options) for name, options in work.items()}
    for threads in sorted({min(2**power, usable_cores()) for power in range(1, 8)}):
        use_threads(threads)
        row = {name: alone[name] / ours("numba", x, **options) for name, options in work.items()}
        report.add("numba on 128x96x55x55: speed-up over one thread", {"Threads": threads} | row)
    use_threads(1)


SECTIONS = {each.__name__: each for each in (channels, forms, growth, scaling)}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    report = Report(processor())
    use_threads(1)
    for name in arguments.only:
        SECTIONS[name](report)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

"""How long a new process takes to give its first result, with an empty or a filled kernel cache.

BASELINE may name another checkout, whose first call is then timed in turns with this one's.
"""

import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import LAYERS, Report, argument_parser, processor, verify
from tests.samples import tensor

ROOT = Path(__file__).parent.parent
ROUNDS = 3
SMALL, MEDIUM, LARGE = (1, 16, 4, 4), (32, *LAYERS[0]), (345, *LAYERS[0])

_COMMAND = "import sys, service.cli; sys.exit(service.cli.main())"
_FIRST_CALL = """
import time, numpy as np
from service.kernels import lrn
from tests import oracle
x = np.random.default_rng(0).standard_normal((1, 96, 55, 55), np.float32)
start = time.perf_counter()
y = lrn(x, 5, alpha=0.5)
print(time.perf_counter() - start)
oracle.check(y, x, 5, alpha=0.5)
"""


def python(program: str, arguments: Sequence[str], cache: Path, checkout: Path = ROOT) -> str:
    """Run a program in a new process, and return what it prints."""
    variables = {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": str(checkout)}
    line = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(line, cwd=checkout, env=os.environ | variables, text=True)


def medians(rounds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: median(each[name] for each in rounds) for name in rounds[0]}


def call(report: Report) -> None:
    checkouts = {"Ours": ROOT}
    if baseline := os.environ.get("BASELINE"):
        checkouts["Baseline"] = Path(baseline)
    rounds: dict[str, list[dict[str, float]]] = {"Empty": [], "Filled": []}
    for _ in range(ROUNDS):
        with TemporaryDirectory() as folder:
            for times in rounds.values():  # the first pass fills the caches for the second
                times.append({})
                for name, checkout in checkouts.items():
                    times[-1][name] = float(python(_FIRST_CALL, [], Path(folder, name), checkout))
    for cache, times in rounds.items():
        report.add("The first call of lrn, seconds", {"Kernel cache": cache} | medians(times))


def time_commands(x: Path, gradient: bool) -> dict[str, float]:
    """Seconds for one `lrn run` with each back end, first with an empty cache and then again."""
    y, times = x.with_name("y.npy"), {}
    line = ["run", str(x), "-o", str(y), "--size=5", "--alpha=0.5"]
    line += ["--gradient", str(x)] if gradient else []
    last_image = np.load(x, mmap_mode="r")[-1:]
    for backend in ("auto", "numpy", "numba"):
        with TemporaryDirectory() as cache:
            for state in ("empty", "filled"):
                start = time.perf_counter()
                python(_COMMAND, [*line, "--backend", backend], Path(cache))
                times[f"{backend}, {state}"] = time.perf_counter() - start
                result = np.load(y, mmap_mode="r")[-1:]
                verify(result, last_image, 5, last_image if gradient else None, alpha=0.5)
                del result
                y.unlink()  # replacing a file would add a wait for the disk
    return times


def commands(report: Report, shape: tuple[int, ...], dtype: str, gradient: bool = False) -> None:
    with TemporaryDirectory() as folder:
        x = Path(folder, "x.npy")
        np.save(x, tensor(shape, dtype))
        times = medians([time_commands(x, gradient) for _ in range(ROUNDS)])
    for state in ("empty", "filled"):
        fastest = min(times[f"numpy, {state}"], times[f"numba, {state}"])
        times[f"auto / faster, {state}"] = times[f"auto, {state}"] / fastest
    kilobytes = math.prod(shape) * np.dtype(dtype).itemsize // 1000
    case = f"{kilobytes:,} KB, {dtype}{', gradient' if gradient else ''}"
    report.add("lrn run, seconds", {"File": case} | times)


def run(report: Report) -> None:
    for shape in (SMALL, MEDIUM, LARGE):
        commands(report, shape, "float32")


def run_float16(report: Report) -> None:
    for shape in (MEDIUM, (2 * LARGE[0], *LARGE[1:])):
        commands(report, shape, "float16")


def run_gradient(report: Report) -> None:
    for shape in (MEDIUM, LARGE):
        commands(report, shape, "float32", gradient=True)


SECTIONS = {each.__name__: each for each in (call, run, run_float16, run_gradient)}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    report = Report(processor())
    for name in arguments.only:
        SECTIONS[name](report)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

"""Runs every kind of CUDA kernel on awkward shapes under compute-sanitizer.

python -m tests.kernels.sanitize [memcheck] [racecheck] [initcheck]
"""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cupy

from service.kernels.cuda import dispatch, general, programs
from service.machine import usable_cores
from tests.kernels.cuda_cases import all_cases, all_variants, kind

GENERAL_KERNELS = {"short_windows", "chunk_totals", "long_windows", "resident"}


def check(part, parts):
    """Check a share of the cases. Returns the kinds and the names of the kernels that ran."""
    cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array
    reached = set()

    def watched_kernel(variant, name):
        reached.update([kind(variant), name])
        return programs.kernel(variant, name)

    dispatch.kernel = general.kernel = watched_kernel
    for case in all_cases()[part::parts]:
        case.check()
    return reached


def sanitize(tool, part, parts):
    script = f"from tests.kernels.sanitize import check; check({part}, {parts})"
    options = [f"--tool={tool}", "--error-exitcode=1", "--target-processes=application-only"]
    command = ["compute-sanitizer", *options, sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "SUMMARY: 0 " in done.stdout) == (0, True), done.stdout + done.stderr


def main(tools):
    """The first run has no sanitizer, and compiles. Each core takes a share of the cases."""
    parts = usable_cores()
    shares = (range(parts), [parts] * parts)
    with ProcessPoolExecutor(parts, multiprocessing.get_context("spawn")) as pool:
        reached = set().union(*pool.map(check, *shares))
    missed = {*map(kind, all_variants()), *GENERAL_KERNELS} - reached
    assert not missed, f"no case reached {missed}"
    print(f"{len(all_cases())} cases were right, and reached every kind of kernel", flush=True)
    for tool in tools:
        with ThreadPoolExecutor(parts) as threads:
            list(threads.map(sanitize, [tool] * parts, *shares))
        print(f"{tool} found nothing", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["memcheck", "racecheck", "initcheck"])

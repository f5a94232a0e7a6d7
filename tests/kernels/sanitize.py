"""Every kind of CUDA kernel on awkward shapes, to be run under compute-sanitizer."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import cupy

from service.kernels.cuda import dispatch, general, programs
from service.kernels.cuda.variants import all_variants
from service.machine import usable_cores
from tests.kernels.cuda_cases import all_cases, kind

GENERAL_KERNELS = {"short_windows", "chunk_totals", "long_windows", "resident"}


def check(cases):
    """Returns the kinds and the names of the kernels that ran."""
    cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array
    reached = set()

    def watched_kernel(variant, name):
        reached.update([kind(variant), name])
        return programs.kernel(variant, name)

    dispatch.kernel = general.kernel = watched_kernel
    for case in cases:
        case.check()
    return reached


def main():
    # Compiling and checking are work for the host, and the sanitizer follows child processes.
    cases, count = all_cases(), usable_cores()
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        reached = set().union(*pool.map(check, (cases[at::count] for at in range(count))))
    missed = {*map(kind, all_variants()), *GENERAL_KERNELS} - reached
    assert not missed, f"no case reached {missed}"
    print(f"{len(cases)} cases were right, and reached every kind of kernel")


if __name__ == "__main__":
    main()

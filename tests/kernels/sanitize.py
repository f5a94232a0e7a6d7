"""Every kind of CUDA kernel on awkward shapes, to be run under compute-sanitizer."""

import cupy

from service.kernels.cuda import compiler, dispatch, general
from service.kernels.cuda.variants import all_variants
from tests.kernels.cuda_cases import all_cases, kind


def main():
    cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array
    unused = {
        *map(kind, all_variants()),
        "short_windows",
        "chunk_totals",
        "long_windows",
        "resident",
    }

    def watched_kernel(variant, name):
        unused.difference_update([kind(variant), name])
        return compiler.kernel(variant, name)

    dispatch.kernel = general.kernel = watched_kernel
    cases = all_cases()
    for case in cases:
        case.check()
    assert not unused, f"no case reached {unused}"
    print(f"{len(cases)} cases were right, and reached every kind of kernel")


if __name__ == "__main__":
    main()

"""Every kind of CUDA kernel on awkward shapes, to be run under compute-sanitizer."""

from itertools import product

import cupy
import numpy as np

from service.kernels import lrn, lrn_grad
from service.kernels.cuda import dispatch
from service.kernels.cuda.variants import all_variants
from tests import oracle
from tests.kernels.test_operator import AWKWARD
from tests.samples import REGIONS, STRONG, channels_last, tensor

SHAPES = [
    *AWKWARD,
    (1, 24, 9, 11),
    (1, 14, 17, 19),
    (1, 2, 70, 131),
    (2, 2, 9, 70),
    (1, 2, 1, 7001),
]
CASES = list(
    product(SHAPES, ("f4", "f2"), REGIONS.values(), (np.asarray, channels_last), (2, 5, 11, 40))
)


def kind(variant):
    return variant._replace(behind=0, ahead=0)


def needing_float64(x, size):
    """A large Beta, with an Alpha that keeps D to that power in range."""
    return {"alpha": size / (100 * np.square(x, dtype=float).sum()), "beta": 500, "bias": 1}


def check_case(shape, dtype, region, arrange, size):
    x = arrange(tensor(shape, dtype))
    order = (0, 2, 3, 1) if arrange is channels_last else (0, 1, 2, 3)
    device = cupy.asarray(x.transpose(order)).transpose(*map(order.index, range(4)))
    for options in (STRONG | region, needing_float64(x, size) | region):
        oracle.check(lrn(device, size, **options).get(), x, size, **options)
        oracle.check(lrn_grad(device, device, size, **options).get(), x, size, x, **options)


def main():
    cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array
    unused = set(map(kind, all_variants()))
    kernel = dispatch.kernel

    def watched_kernel(variant, name):
        unused.discard(kind(variant))
        return kernel(variant, name)

    dispatch.kernel = watched_kernel
    for case in CASES:
        check_case(*case)
    assert not unused, f"no case reached {unused}"
    print(f"{len(CASES)} cases were right, and reached every kind of kernel")


if __name__ == "__main__":
    main()

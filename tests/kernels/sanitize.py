"""Every kind of CUDA kernel on awkward shapes, to be run under compute-sanitizer."""

from itertools import product

import cupy
import numpy as np

from service.kernels import lrn, lrn_grad
from tests import oracle
from tests.kernels.test_operator import AWKWARD
from tests.samples import REGIONS, STRONG, channels_last, tensor

cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array
shapes = [*AWKWARD, (1, 24, 9, 11), (1, 2, 70, 131), (1, 2, 1, 7001)]
cases = list(
    product(shapes, ("f4", "f2"), REGIONS.values(), (np.asarray, channels_last), (2, 5, 11, 40))
)
for shape, dtype, region, arrange, size in cases:
    x, options = arrange(tensor(shape, dtype)), STRONG | region
    order = (0, 2, 3, 1) if arrange is channels_last else (0, 1, 2, 3)
    device = cupy.asarray(x.transpose(order)).transpose(*map(order.index, range(4)))
    oracle.check(lrn(device, size, **options).get(), x, size, **options)
    oracle.check(lrn_grad(device, device, size, **options).get(), x, size, x, **options)
    if size == 5:  # the float64 variants
        options |= {"alpha": 1e-4, "beta": 400, "bias": 1}
        oracle.check(lrn(device, size, **options).get(), x, size, **options)
print(f"{len(cases)} cases were right")

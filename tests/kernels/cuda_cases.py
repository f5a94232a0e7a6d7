"""Every CUDA program, and small problems that between them reach every kind."""

import random
from collections import defaultdict
from functools import cache
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np

from service.kernels.cuda import variants
from service.kernels.cuda.launches import variants_for
from service.kernels.cuda.variants import MAX_FUSED_WINDOW, Variant
from service.kernels.plan import make_plan
from service.spec.data_types import DataType
from service.spec.parameters import Parameters
from tests import oracle
from tests.kernels.test_operator import AWKWARD
from tests.samples import REGIONS, STRONG, tensor

NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)
SHAPES = [
    *AWKWARD,
    (1, 24, 9, 11),
    (2, 14, 17, 19),
    (1, 2, 70, 131),
    (2, 2, 9, 70),
    (1, 2, 1, 7001),
    (2, 8, 6, 8),
    (2, 63, 21, 22),
    (1, 5, 30, 31),
]
CASES_OF_A_KIND = 6


class Case(NamedTuple):
    shape: tuple[int, ...]
    size: int
    region: str = "channels"
    order: tuple[int, ...] = NCHW
    data_type: DataType = DataType.FLOAT32
    gradient: bool = False
    aligned: bool = True
    large_beta: bool = False

    @property
    def options(self):
        # This Beta needs float64 in every type, and this Alpha keeps D to that power in range.
        large = {"alpha": 1e-5 / self.size, "beta": 5000, "bias": 1}
        return (large if self.large_beta else STRONG) | REGIONS[self.region]

    @property
    def plan(self):
        shape = tuple(self.shape[axis] for axis in self.order)
        parameters = Parameters(self.size, **self.options)
        return make_plan(parameters, shape, self.order, self.data_type, self.gradient)

    def inputs(self):
        return [tensor(self.shape, self.data_type.dtype, seed) for seed in range(1 + self.gradient)]

    def run(self, inputs):
        """On the GPU. The output starts as NaN, so a gap in it shows."""
        import cupy

        from service.kernels.cuda.dispatch import run_on_device

        def upload(array):
            flat, offset = array.transpose(self.order).ravel(), int(not self.aligned)
            padded = np.concatenate([flat[:offset], flat])
            return cupy.asarray(padded.view(f"u{flat.itemsize}"))[offset:]

        *sources, out = map(upload, (*inputs, np.full_like(inputs[0], np.nan)))
        run_on_device(self.plan, sources, out)
        result = out.get().view(self.data_type.dtype)
        shape = [self.shape[axis] for axis in self.order]
        return result.reshape(shape).transpose(np.argsort(self.order))

    def check(self):
        """On ordinary values, and then with some that float32 cannot square."""
        x, *g = self.inputs()
        oracle.check(self.run([x, *g]), x, self.size, *g, **self.options)
        if not self.large_beta:
            x.flat[::101] = x.flat[-1] = ml_dtypes.finfo(x.dtype).max
            oracle.check_in_range(self.run([x, *g]), x, self.size, *g, **self.options)


def all_variants():
    """Every kernel variant that a plan can ask for. Some are yielded twice."""
    both = (False, True)
    windows = [
        (behind, ahead)
        for behind, ahead in product(range(MAX_FUSED_WINDOW), repeat=2)
        if abs(behind - ahead) <= 1 and 0 < behind + ahead < MAX_FUSED_WINDOW
    ]
    # Float64 is fused only for the forward operator along one axis.
    directions = [(False, False), (False, True), (True, False)]
    axes = [(False, False, True), (True, False, True), (True, True, False), (True, True, True)]
    for data_type, window in product(DataType, windows):
        forward = Variant(data_type, False, *window)
        yield from variants.staged(forward)
        yield from (variants.planes(forward, *flags) for flags in product(both, both))
        for (gradient, float64), flag in product(directions, both):
            base = Variant(data_type, gradient, *window, float64)
            yield variants.contiguous_axis(base, flag)
            lengths = (length for length in (4, 8, 16) if length > max(window))
            yield from (variants.strided_axis(base, flag, length) for length in lengths)
        for gradient, windowed in product(both, axes):
            yield from variants.sliding(Variant(data_type, gradient, *window), windowed)
    for data_type, (gradient, float64) in product(DataType, directions):  # a window of one element
        yield variants.contiguous_axis(Variant(data_type, gradient, 0, 0, float64), True)
        yield from variants.sliding(Variant(data_type, gradient), (False, False, False))
    yield from (variants.general(*flags) for flags in product(DataType, both, both, both))


def kind(variant):
    return variant._replace(behind=0, ahead=0)


@cache
def cases_by_kind():
    both = (False, True)
    found = defaultdict(list)
    choices = (SHAPES, (1, 2, 5, 11, 16, 40), REGIONS, (NCHW, NHWC), DataType, both, both, both)
    for case in map(Case._make, product(*choices)):
        for variant in variants_for(case.plan, case.aligned):
            found[kind(variant)].append(case)
    rng = random.Random(0)
    return {
        # A general program holds four kernels, which share its cases.
        variant: rng.sample(
            cases, min(len(cases), CASES_OF_A_KIND * (4 if variant.file == "general" else 1))
        )
        for variant, cases in found.items()
    }


def all_cases():
    return list(dict.fromkeys(case for cases in cases_by_kind().values() for case in cases))

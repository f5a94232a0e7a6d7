"""Seeded random problems, so that the GPU kernels are timed on shapes that nobody chose."""

import math
import random
from typing import NamedTuple

from tests.samples import REGIONS

ELEMENTS = 1 << 25  # the batch is sized to about this, so that a tensor exceeds the L2 cache


class Problem(NamedTuple):
    layer: tuple[int, int, int]
    batch: int
    size: int
    region: str
    nhwc: bool
    kind: str
    gradient: bool
    aligned: bool  # if not, every tensor starts one element past a 16-byte boundary


def draw_problems(count: int = 200, seed: int = 0) -> list[Problem]:
    rng = random.Random(seed)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def draw() -> Problem:
        channels, height = log_uniform(3, 512), log_uniform(7, 224)
        if rng.random() < 0.5:
            channels = math.ceil(channels / 8) * 8
        layer = (channels, height, rng.choice([height, log_uniform(7, 224)]))
        return Problem(
            layer,
            batch=math.ceil(ELEMENTS / math.prod(layer)),
            size=rng.randint(1, 16),
            region=rng.choice(list(REGIONS)),
            nhwc=rng.random() < 0.5,
            kind=rng.choice(["f32", "f16", "bf16"]),
            gradient=rng.random() < 0.5,
            aligned=rng.random() < 0.75,
        )

    return [draw() for _ in range(count)]

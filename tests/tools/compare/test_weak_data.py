"""One `lrn compare` never says "Match" for a wrong port, and says it for a right one."""

import json
import os
import re
from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16

from service.spec.parameters import Parameters
from service.tools.compare import rivals
from service.tools.compare.comparison import Case, Tolerance
from tests import oracle
from tests.samples import DTYPES, tensor
from tests.tools.conformance.test_vectors import plain

DRAWS = int(os.environ.get("WEAK_DATA_DRAWS", "12"))
SPREADS = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "after a ReLU": lambda random, shape: np.maximum(random.standard_normal(shape), 0),
    "uniform": lambda random, shape: random.random(shape),
    "nearly constant": lambda random, shape: 1 + random.standard_normal(shape) / 20,
    "long-tailed": lambda random, shape: random.laplace(size=shape),
}


def strong_deviation(dtype):
    return 100 if dtype is bfloat16 else 50


def wrong_ports(given):
    """Each as the parameters that it really uses, and its bug."""
    size, alpha, beta, bias = given[:4]
    for length in {max(size + change, 1) for change in (-2, -1, 1, 2, 6)} - {size}:
        yield given._replace(local_size=length), None
        yield given._replace(local_size=length, alpha=alpha * length / size), "even window behind"
    for other in (beta - 0.1, beta + 0.1, beta * 1.1, beta + 0.25):
        yield given._replace(beta=other), None
    for other in (0, alpha / 2, alpha * size):
        yield given._replace(alpha=other), None
    yield given._replace(bias=bias + 1), None
    yield given._replace(cross_channel=not given.cross_channel), None
    for bug in (
        "even window behind",
        "divisor counts the elements",
        "tiles without a halo",
        "edges wrap",
        "last element left out",
        "window not mirrored",
        "factor of 2 left out",
    ):
        yield given, bug


def judged(inputs, given, port):
    output = plain(inputs, *port).astype(inputs[0].dtype)
    return Case(inputs, output, given, Tolerance.of(inputs))


def doubt(case):
    return rivals.doubt(case, case.compare().worst.error)


def passes(case):
    return case.is_right() and not doubt(case)


def draw(random, dtype):
    """Usual parameters, and a function that makes inputs for them."""
    size, across = int(random.choice([2, 3, 4, 5, 5, 7, 9, 11, 21])), bool(random.random() < 0.7)
    beta, bias = random.choice([0.5, 0.75, 0.75, 1]), random.choice([1, 1, 2])
    shape = (2, random.choice([3, 16, 96]), 6, 7) if across else (2, 3, 9, 70)
    gradient = [random.standard_normal(shape).astype(dtype)] * (random.random() < 0.3)

    def inputs(spread, scale):
        return [(scale * SPREADS[spread](random, shape)).astype(dtype), *gradient]

    return Parameters(size, 1e-4, beta, bias, across), inputs


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_wrong_port_passes_on_data_of_any_magnitude(dtype):
    random, slipped, doubted = np.random.default_rng(0), [], 0
    for _ in range(DRAWS):
        given, inputs = draw(random, dtype)
        spread, scale = random.choice(list(SPREADS)), 10 ** random.uniform(-2, 3.6)
        data, strong = inputs(spread, scale), inputs("normal", strong_deviation(dtype))
        doubted += not passes(judged(data, given, (given, None)))
        for port in wrong_ports(given):
            if not judged(strong, given, port).is_right() and passes(judged(data, given, port)):
                slipped.append(
                    (given[:5], data[0].shape, len(data), spread, scale, port[0][:5], port[1])
                )
    assert slipped == []
    assert 0 < doubted < DRAWS  # the draws hold both weak data and strong


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_port_passes_on_strong_data_and_on_weak_data_scaled_as_advised(dtype):
    random, doubted = np.random.default_rng(1), []
    for _ in range(DRAWS):
        given, inputs = draw(random, dtype)
        x, *gradient = weak = inputs("normal", 10 ** random.uniform(-2, 1))
        factor = getattr(doubt(judged(weak, given, (given, None))), "scale", 1)
        scaled = [(x.astype(float) * factor).astype(dtype), *gradient]
        for data in (inputs("normal", strong_deviation(dtype)), scaled):
            if not passes(case := judged(data, given, (given, None))):
                doubted.append((given[:5], x.shape, len(data), data is scaled, doubt(case)))
    assert doubted == []


def compare(cli, x, y, flags):
    np.save("x.npy", x)
    np.save("y.npy", y.astype(x.dtype))
    return cli(f"compare x.npy y.npy {flags}")


@pytest.mark.parametrize(
    ("dtype", "low", "high", "sizes"),
    [(np.float32, 0, 1, (4, 7)), (np.float16, 0, 10, (3, 11)), (bfloat16, 14, 16, (3, 11))],
)
def test_everyday_data_is_weak_and_the_advice_shows_the_fault(cli, dtype, low, high, sizes):
    x = np.random.default_rng(0).uniform(low, high, (1, 96, 6, 7)).astype(dtype)
    for size in sizes:
        code, printed = compare(cli, x, oracle.lrn(x, size), "--size 5")
        assert code == 4, printed
        factor = float(re.search(r"Multiply the input by (\S+) ", printed)[1])
        assert json.loads(cli("compare x.npy y.npy --size 5 --json")[1])["scale_by"] == factor
        larger = (x.astype(float) * factor).astype(dtype)
        codes = [
            compare(cli, larger, oracle.lrn(larger, each), "--size 5")[0] for each in (size, 5)
        ]
        assert codes == [3, 0]


@pytest.mark.parametrize(
    ("x", "flags"),
    [
        (np.zeros((1, 9, 2, 2), np.float32), ""),
        (np.full((1, 9, 2, 2), np.nan, np.float32), ""),
        (tensor((1, 9, 2, 2), scale=60), "--rtol 0.5"),
    ],
    ids=["zeros", "NaN", "a loose tolerance"],
)
def test_no_factor_is_advised_where_none_would_help(cli, x, flags):
    code, printed = compare(cli, x, oracle.lrn(x, 5), f"--size 5 {flags}")
    assert (code, "normal random inputs with a deviation of 50," in printed) == (4, True), printed


def test_inputs_that_drown_bias_are_to_be_scaled_down(cli):
    x = tensor((1, 96, 6, 7), np.float16, scale=9000)
    code, printed = compare(cli, x, oracle.lrn(x, 7, bias=2), "--size 7")
    assert code == 4
    assert "twice the Bias would match too.\nMultiply the input by 0.006 " in printed


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mistake_that_changes_nothing_at_this_shape_does_not_count(dtype):
    for channels, size in product((1, 2, 3), (1, 4, 5)):
        x = tensor((4, channels, 16, 16), dtype, scale=strong_deviation(dtype))
        assert passes(judged([x], Parameters(size), (Parameters(size), None))), (channels, size)

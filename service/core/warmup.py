"""Chooses the server's back ends, and compiles the kernels that networks commonly use."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from itertools import product
from typing import Any

from tqdm import tqdm

from service.core.compiler import Compiler
from service.kernels import registry
from service.kernels.backend import Backend
from service.kernels.cuda.driver import has_gpu
from service.kernels.plan import Plan, make_plan
from service.spec.data_types import DIRECTML_TYPES, DataType
from service.spec.parameters import Parameters

_logger = logging.getLogger("lrn")


def choose_backends(name: str, compiler: Compiler) -> tuple[registry.Choice, Backend]:
    """The chosen back end and the one for small tensors, with the FLOAT32 forward kernels ready."""
    candidates = [name] if name != "auto" else ["numba", *(["cuda"] if has_gpu() else [])]
    # The bar shows only on a terminal, and only when the kernels are not in the cache.
    with (
        tqdm(desc="compiling", unit="kernel", total=0, disable=None, delay=1, leave=False) as bar,
        ThreadPoolExecutor() as threads,
    ):
        for candidate in candidates:
            threads.submit(_compile_common, candidate, compiler, bar)
    choice = registry.choose(name)
    for passed, reason in choice.passed_over.items():
        level = logging.INFO if passed == "cuda" and not has_gpu() else logging.WARNING
        _logger.log(level, "passed over the %s back end: %s", passed, reason)
    if name == "auto" and choice.backend.name == "cuda":
        return choice, registry.choose(name, registry.CPU_BACKENDS).backend
    return choice, choice.backend


def _compile_common(name: str, compiler: Compiler, bar: Any) -> None:
    with suppress(Exception):  # the self-test then finds the same fault, and gives the reason
        backend = registry.construct(name)
        plans = [plan for plan in _plans(DataType.FLOAT32, False) if not backend.is_warm(plan)]
        futures = {compiler.submit(backend, plan) for plan in plans}
        bar.total += len(futures)
        for _ in as_completed(futures):
            bar.update()


def later_plans() -> Iterator[Plan]:
    """What is compiled once the server is ready: FLOAT16 and the gradients."""
    for gradient, data_type in product((False, True), DIRECTML_TYPES):
        yield from _plans(data_type, gradient)


def _plans(data_type: DataType, gradient: bool) -> Iterator[Plan]:
    """Sizes 3 and 5, across and within channels, in both layouts, on odd and even planes."""
    for side, size, across, order in product(
        (12, 7, 13, 27, 55), (3, 5), (True, False), ((0, 1, 2, 3), (0, 2, 3, 1))
    ):
        shape = tuple((1, 96, side, side)[axis] for axis in order)
        yield make_plan(Parameters(size, cross_channel=across), shape, order, data_type, gradient)

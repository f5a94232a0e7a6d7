"""Chooses the server's back ends, and compiles the kernels that networks commonly use."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import as_completed
from functools import partial
from itertools import product

from tqdm import tqdm

from service.core.compile_queue import CompileQueue
from service.kernels import registry
from service.kernels.backend import Backend
from service.kernels.plan import Plan, make_plan
from service.spec.data_types import DIRECTML_TYPES, DataType
from service.spec.parameters import Parameters

_logger = logging.getLogger("lrn")
# tqdm's own lock is a multiprocessing semaphore, which a worker's exit would report as leaked.
tqdm.set_lock(threading.RLock())


def choose_warm(name: str, candidates: Iterable[str], compiler: CompileQueue) -> registry.Choice:
    """Choose a back end, compile its FLOAT32 forward kernels, and log those passed over."""
    choice = registry.choose(name, candidates, partial(_compile_first, compiler))
    for passed, reason in choice.passed_over.items():
        level = logging.INFO if registry.lacks_device(passed) else logging.WARNING
        _logger.log(level, "passed over the %s back end: %s", passed, reason)
    return choice


def _compile_first(compiler: CompileQueue, backend: Backend) -> None:
    plans = [plan for plan in _plans(DataType.FLOAT32, False) if not backend.is_warm(plan)]
    futures = {compiler.submit(backend, plan) for plan in plans}
    finished = as_completed(futures)
    # The bar shows only on a terminal, and only when the kernels are not in the cache.
    list(tqdm(finished, "compiling", len(futures), leave=False, disable=None, delay=1))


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

"""A steady load of checked SDK calls, for tests that break a server meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from service import Client
from tests.oracle import check
from tests.samples import STRONG, tensor

MOST_CALLS = 20_000
SMALL = (1, 16, 27, 27)


@contextmanager
def steady_load(url, callers):
    """Call until the block ends. A lost call or a wrong result is raised then."""
    stop = threading.Event()

    def call(first_seed):
        for count in range(MOST_CALLS):
            if stop.wait(0.005):
                return count
            x = tensor(SMALL, seed=first_seed + count)  # all differ, so a swapped reply would show
            check(client.lrn(x, 5, **STRONG), x, 5, **STRONG)
        raise AssertionError("the load ended before the test did")

    with Client(url, trust_env=False) as client, ThreadPoolExecutor(callers) as pool:
        running = [pool.submit(call, at * MOST_CALLS) for at in range(callers)]
        try:
            yield
        finally:
            stop.set()
            print(sum(each.result() for each in running), "small calls, all correct")

"""The section `cost` of the HTTP benchmark: the server's own CPU time for one request."""

from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from typing import Any

import psutil

from benchmarks.common import Report, label
from benchmarks.http_requests import (
    Request,
    by_reference,
    checked_request,
    checkouts,
    connect,
    medians,
    post,
    settled_server,
)
from tests.samples import tensor

TINY, IMAGE, BATCH = (1, 8, 4, 4), (1, 96, 55, 55), (32, 96, 55, 55)
CASES = [(TINY, form) for form in ("binary", "npy", "base64", "numbers", "triton", "system")]
CASES += [(IMAGE, "binary"), (IMAGE, "base64"), (BATCH, "binary")]
ROUNDS, CPU_SECONDS = 7, 0.2


def cpu_microseconds(server: Any, connection: HTTPConnection, request: Request) -> float:
    """The mean over requests sent one after another, for all of the server's threads."""
    process = psutil.Process(server.process.pid)

    def count_until(cpu_seconds: float) -> tuple[int, float]:
        count = 0
        while (now := sum(process.cpu_times()[:2])) < cpu_seconds:
            post(connection, request)
            count += 1
        return count, now

    # The system counts CPU time in steps of 10 ms, so start and stop just after a step.
    _, start = count_until(sum(process.cpu_times()[:2]) + 0.005)
    count, end = count_until(start + CPU_SECONDS)
    return 1e6 * (end - start) / count


def cost(report: Report) -> None:
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(settled_server(cwd=checkout, shared_memory=True))
            for name, checkout in checkouts().items()
        }
        for shape, form in CASES:
            x, measures = tensor(shape), {}
            with ExitStack() as held:
                for name, server in servers.items():
                    request = (
                        held.enter_context(by_reference(server, x, form))
                        if form == "system"
                        else checked_request(server, x, form)
                    )
                    connection = held.enter_context(connect(server))
                    measures[name] = partial(cpu_microseconds, server, connection, request)
                found = medians(measures, ROUNDS)
            if "Baseline" in found:
                found["Ratio"] = found["This checkout"] / found["Baseline"]
            row = {"Tensor": label(shape), "Form": form} | found
            report.add("The server's CPU time for a request: microseconds", row)

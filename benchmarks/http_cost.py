"""The section `cost` of the HTTP benchmark: the server's own CPU time for one request."""

from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from typing import Any

import psutil

from benchmarks.common import Report, label, verify_peer
from benchmarks.http_requests import (
    Request,
    by_reference,
    checked_request,
    checkouts,
    connect,
    medians,
    peer_server,
    post,
    settled_server,
)
from tests.samples import tensor

TINY, IMAGE, BATCH = (1, 8, 4, 4), (1, 96, 55, 55), (32, 96, 55, 55)
CASES = [(TINY, form) for form in ("binary", "npy", "base64", "numbers", "triton", "system")]
CASES += [(IMAGE, "binary"), (IMAGE, "base64"), (BATCH, "binary")]
PEER = "FastAPI + ORT"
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
    beside_peer = []
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(settled_server(cwd=checkout, shared_memory=True))
            for name, checkout in checkouts().items()
        }
        peer = stack.enter_context(peer_server("onnxruntime"))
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
                if form == "binary":  # the peer has no other form
                    request = checked_request(peer, x, form, verify_peer)
                    connection = held.enter_context(connect(peer))
                    measures[PEER] = partial(cpu_microseconds, peer, connection, request)
                found = medians(measures, ROUNDS)
            if theirs := found.pop(PEER, None):
                ratios = {name: ours / theirs for name, ours in found.items()}
                beside_peer.append({"Tensor": label(shape), PEER: theirs} | ratios)
            if "Baseline" in found:
                found["Ratio"] = found["This checkout"] / found["Baseline"]
            row = {"Tensor": label(shape), "Form": form} | found
            report.add("The server's CPU time for a request: microseconds", row)
    for row in beside_peer:
        report.add(f"The same in the binary form, over that of {PEER}", row)

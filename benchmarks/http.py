"""Whole requests on loopback, beside echo servers and peers. The section `rates` needs wrk."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import Report, argument_parser, label, processor, verify, verify_peer
from benchmarks.http_cost import cost
from benchmarks.http_requests import (
    Request,
    by_reference,
    checked_request,
    connect,
    medians,
    peer_server,
    post,
    settled_server,
    timed,
)
from benchmarks.http_scaling import shared, start, workers
from service.kernels.registry import choose
from service.spec.arrays import Array
from tests.samples import tensor
from tests.servers import wait_until

# Each with the connections that wrk opens.
SHAPES = {(1, 8, 4, 4): 8, (1, 96, 55, 55): 4, (32, 96, 55, 55): 1, (5, 50, 37, 46): 4}
ROUNDS, SECONDS = 3, 3


def verify_echo(result: Array, x: Array, *_: Any, **__: Any) -> None:
    np.testing.assert_array_equal(result, x)


def rate(server: Any, request: Request, connections: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        body, script = Path(folder, "body"), Path(folder, "post.lua")
        body.write_bytes(request.body)
        script.write_text(f'wrk.method = "POST"; wrk.body = io.open("{body}", "rb"):read("*a")')
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{SECONDS}s",
            "--timeout=20s",
            f"-s{script}",
        ]
        command += [f"-H{name}: {value}" for name, value in request.headers.items()]
        printed = subprocess.check_output([*command, server.url + request.path], text=True)
    if "Non-2xx" in printed or not (found := re.search(r"Requests/sec:\s*([\d.]+)", printed)):
        raise AssertionError(printed)
    return float(found[1])


def rates(report: Report) -> None:
    with ExitStack() as stack:

        def peer(name: str, python: str = sys.executable) -> Any:
            return stack.enter_context(peer_server(name, python))

        ours = stack.enter_context(settled_server())
        entrants = {
            "Ours": (ours, "binary", verify),
            "Ours, base64": (ours, "base64", verify),
            "Raw echo": (peer("raw"), "binary", verify_echo),
            "FastAPI echo": (peer("echo"), "binary", verify_echo),
            "FastAPI + ORT": (peer("onnxruntime"), "binary", verify_peer),
        }
        if python := os.environ.get("TRITON_PYTHON"):
            triton = peer("triton", python)
            wait_until(lambda: triton.http.get("/v2/models/lrn/ready").status_code == 200, 120)
            entrants["Triton"] = (triton, "triton", verify_peer)
        for shape, connections in SHAPES.items():
            x = tensor(shape)
            measures = {
                name: partial(rate, server, checked_request(server, x, form, check), connections)
                for name, (server, form, check) in entrants.items()
            }
            found = medians(measures, ROUNDS)
            ratios = {
                "Ours / raw echo": found["Ours"] / found["Raw echo"],
                "Ours / FastAPI echo": found["Ours"] / found["FastAPI echo"],
                "Ours / best peer": found["Ours"]
                / max(found["FastAPI + ORT"], found.get("Triton", 0)),
                "base64 / binary": found["Ours, base64"] / found["Ours"],
            }
            report.add("Requests a second", {"Tensor": label(shape)} | found | ratios)


def memory(report: Report) -> None:
    for shape in ((32, 96, 55, 55), (320, 96, 55, 55)):
        x = tensor(shape)
        with settled_server() as server:
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
            before = server.memory()
            checked_request(server, x)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        growth = int(status.partition("VmHWM:")[2].split()[0]) * 1024 - before
        row = {"Peak growth": growth / 1e6, "Input + output": 2 * x.nbytes / 1e6}
        report.add("A binary request's memory: MB", {"Tensor": label(shape)} | row)


def backends(report: Report) -> None:
    """Where `auto` should take the GPU, for each way that a tensor can arrive."""
    names = [name for name in ("cuda", "numba") if name not in choose("auto").passed_over]
    shapes = [(1, 8, 4, 4), (1, 96, 27, 27), (1, 256, 27, 27)]
    shapes += [(batch, 96, 55, 55) for batch in (1, 2, 4, 8, 32)]
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(settled_server(backend=name, shared_memory=True))
            for name in names
        }
        for shape in shapes:
            x, calls = tensor(shape), {}
            with ExitStack() as held:
                for form, (name, server) in product(
                    ("binary", "base64", "system"), servers.items()
                ):
                    request = (
                        held.enter_context(by_reference(server, x, form))
                        if form == "system"
                        else checked_request(server, x, form)
                    )
                    connection = held.enter_context(connect(server))
                    calls[f"{form}, {name}"] = timed(partial(post, connection, request), 0.04)
                found = medians(calls, 5)
            row = {"Tensor": label(shape), "Elements": x.size} | found
            report.add("A whole request on each back end: milliseconds", row)


SECTIONS = {each.__name__: each for each in (rates, cost, memory, shared, backends, workers, start)}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    report = Report(f"{processor()}; {choose('auto').backend.device}")
    for name in arguments.only:
        SECTIONS[name](report)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

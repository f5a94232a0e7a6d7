"""Whole requests on loopback, beside echo servers and peers. The section `rates` needs wrk."""

import base64
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import Report, argument_parser, label, processor, verify, verify_peer
from benchmarks.peers import ALPHA
from service import Client
from service.kernels.registry import choose
from service.spec.arrays import Array
from tests.samples import tensor
from tests.servers import running_server, wait_until

# Each with the connections that wrk opens.
SHAPES = {(1, 8, 4, 4): 8, (1, 96, 55, 55): 4, (32, 96, 55, 55): 1, (5, 50, 37, 46): 4}
ROUNDS, SECONDS = 3, 3
PEER = ("-m", "benchmarks.http_peers")


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


def request_for(x: Array, form: str = "binary") -> Request:
    descriptor = {"InputTensor": {"Sizes": x.shape}, "LocalSize": 5, "Alpha": ALPHA}
    if form == "base64":
        document = {"descriptor": descriptor, "input": base64.b64encode(x).decode()}
        return Request("/lrn", {"Content-Type": "application/json"}, json.dumps(document).encode())
    if form == "triton":
        described = {
            "name": "input",
            "shape": x.shape,
            "datatype": "FP32",
            "parameters": {"binary_data_size": x.nbytes},
        }
        prefix = json.dumps(
            {"inputs": [described], "parameters": {"binary_data_output": True}}
        ).encode()
        headers = {"Inference-Header-Content-Length": str(len(prefix))}
        return Request("/v2/models/lrn/infer", headers, prefix + x.tobytes())
    headers = {"Content-Type": "application/octet-stream", "LRN-Descriptor": json.dumps(descriptor)}
    return Request("/lrn", headers, x.tobytes())


def connect(server: Any) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", server.port))


def post(connection: http.client.HTTPConnection, request: Request) -> bytes:
    connection.request("POST", request.path, request.body, request.headers)
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        raise AssertionError(f"{response.status}: {body[:200]!r}")
    return body


def checked_request(server: Any, x: Array, form: str = "binary", check: Any = verify) -> Request:
    request = request_for(x, form)
    with connect(server) as connection:
        body = post(connection, request)
    data = base64.b64decode(json.loads(body)["output"]) if form == "base64" else body[-x.nbytes :]
    check(np.frombuffer(data, x.dtype).reshape(x.shape)[-1:], x[-1:], 5, alpha=ALPHA)
    return request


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


def medians(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Interleaved, so that a slow spell of the machine falls on all alike."""
    taken = [[measure() for measure in measures.values()] for _ in range(rounds)]
    return dict(zip(measures, map(statistics.median, zip(*taken, strict=True)), strict=True))


def timed(work: Callable[[], Any]) -> Callable[[], float]:
    def milliseconds() -> float:
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    return milliseconds


def rates(report: Report) -> None:
    with ExitStack() as stack:

        def peer(name: str, python: str = sys.executable) -> Any:
            return stack.enter_context(running_server((python, *PEER, name), tracebacks=True))

        ours = stack.enter_context(running_server())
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


def sdk(report: Report) -> None:
    with running_server() as server, Client(server.url) as client, connect(server) as connection:
        for shape in SHAPES:
            x = tensor(shape)
            verify(client.lrn(x, 5, alpha=ALPHA)[-1:], x[-1:], 5, alpha=ALPHA)
            bare = partial(post, connection, checked_request(server, x))
            found = medians(
                {"SDK": timed(partial(client.lrn, x, 5, alpha=ALPHA)), "http.client": timed(bare)},
                41,
            )
            ratio = {"Ratio": found["SDK"] / found["http.client"]}
            report.add("One call: milliseconds", {"Tensor": label(shape)} | found | ratio)


def memory(report: Report) -> None:
    for shape in ((32, 96, 55, 55), (320, 96, 55, 55)):
        x = tensor(shape)
        with running_server() as server:
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
            before = server.memory()
            checked_request(server, x)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        growth = int(status.partition("VmHWM:")[2].split()[0]) * 1024 - before
        row = {"Peak growth": growth / 1e6, "Input + output": 2 * x.nbytes / 1e6}
        report.add("A binary request's memory: MB", {"Tensor": label(shape)} | row)


def backends(report: Report) -> None:
    names = [name for name in ("cuda", "numba", "numpy") if name not in choose("auto").passed_over]
    shapes = [(1, 8, 4, 4), (1, 64, 16, 16), (1, 96, 27, 27), (1, 256, 27, 27), (1, 96, 55, 55)]
    shapes += [(batch, 96, 55, 55) for batch in (2, 4, 32, 128)]
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running_server(backend=name)) for name in names}
        for shape in shapes:
            x = tensor(shape)
            calls = {
                name: timed(
                    partial(post, stack.enter_context(connect(server)), checked_request(server, x))
                )
                for name, server in servers.items()
            }
            row = {"Tensor": label(shape), "Elements": x.size} | medians(
                calls, 201 if x.size < 2e6 else 9
            )
            report.add("A whole request on each back end: milliseconds", row)


SECTIONS = {each.__name__: each for each in (rates, sdk, memory, backends)}


def main() -> None:
    arguments = argument_parser(__doc__, SECTIONS).parse_args()
    report = Report(f"{processor()}; {choose('auto').backend.device}")
    for name in arguments.only:
        SECTIONS[name](report)
    report.save(arguments.json)


if __name__ == "__main__":
    main()

"""Requests for the HTTP benchmark, a plain client to send them with, and their timing."""

import base64
import http.client
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import verify
from benchmarks.peers import ALPHA
from service.spec.arrays import Array
from tests.regions import registered
from tests.requests import npy
from tests.servers import ROOT, running_server


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


def _descriptor(x: Array) -> dict[str, Any]:
    return {"InputTensor": {"Sizes": x.shape}, "LocalSize": 5, "Alpha": ALPHA}


def request_for(x: Array, form: str = "binary") -> Request:
    descriptor = _descriptor(x)
    if form in ("base64", "numbers"):
        text = base64.b64encode(x).decode() if form == "base64" else x.ravel().tolist()
        body = json.dumps({"descriptor": descriptor, "input": text}).encode()
        return Request("/lrn", {"Content-Type": "application/json"}, body)
    if form == "npy":
        path = f"/lrn?LocalSize=5&Alpha={ALPHA}"
        return Request(path, {"Content-Type": "application/x-npy"}, npy(x))
    if form == "triton":
        described = {
            "name": "input",
            "shape": x.shape,
            "datatype": "FP32",
            "parameters": {"binary_data_size": x.nbytes},
        }
        parameters = {"binary_data_output": True, "LocalSize": 5, "Alpha": ALPHA}
        prefix = json.dumps({"inputs": [described], "parameters": parameters}).encode()
        headers = {"Inference-Header-Content-Length": str(len(prefix))}
        return Request("/v2/models/lrn/infer", headers, prefix + x.tobytes())
    headers = {"Content-Type": "application/octet-stream", "LRN-Descriptor": json.dumps(descriptor)}
    return Request("/lrn", headers, x.tobytes())


def connect(server: Any) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", server.port))


@cache
def _reply_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


def post(connection: http.client.HTTPConnection, request: Request) -> memoryview:
    """The reply lasts until the next of its size: fresh pages would cost more than the socket."""
    connection.request("POST", request.path, request.body, request.headers)
    response = connection.getresponse()
    body = _reply_buffer(response.length)
    response.readinto(body)
    if response.status != 200:
        raise AssertionError(f"{response.status}: {bytes(body[:200])!r}")
    return body


def checked_request(server: Any, x: Array, form: str = "binary", check: Any = verify) -> Request:
    request = request_for(x, form)
    with connect(server) as connection:
        body = post(connection, request)
    data: Any = body[-x.nbytes :]
    if form in ("base64", "numbers"):
        text = json.loads(bytes(body))["output"]
        data = base64.b64decode(text) if form == "base64" else np.array(text, x.dtype)
    check(np.frombuffer(data, x.dtype).reshape(x.shape)[-1:], x[-1:], 5, alpha=ALPHA)
    return request


@contextmanager
def by_reference(server: Any, x: Array, kind: str) -> Iterator[Request]:
    """A checked request whose input and output lie in a system or a CUDA region."""
    with registered(server, 2 * x.nbytes, kind) as region:
        places = {"input": region.write(0, x), "output": region.at(x.nbytes)}
        body = json.dumps({"descriptor": _descriptor(x)} | places).encode()
        request = Request("/lrn", {"Content-Type": "application/json"}, body)
        with connect(server) as connection:
            post(connection, request)
        verify(region.array(x.nbytes, x)[-1:], x[-1:], 5, alpha=ALPHA)
        yield request


def checkouts() -> dict[str, Path]:
    """This one, and any that BASELINE names, such as an earlier release."""
    baseline = os.environ.get("BASELINE")
    return {"This checkout": ROOT} | ({"Baseline": Path(baseline)} if baseline else {})


@contextmanager
def settled_server(**settings: Any) -> Iterator[Any]:
    """A server that has nothing left to compile in the background."""
    with running_server(**settings) as server:
        server.wait_until_compiled(settings.get("workers", 1))
        yield server


def peer_server(name: str, python: str = sys.executable) -> Any:
    """One of the servers in http_peers.py."""
    return running_server((python, "-m", "benchmarks.http_peers", name), tracebacks=True)


def medians(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Interleaved, so that a slow spell of the machine falls on all alike."""
    taken = [[measure() for measure in measures.values()] for _ in range(rounds)]
    return dict(zip(measures, map(statistics.median, zip(*taken, strict=True)), strict=True))


def timed(work: Callable[[], Any], seconds: float = 0.1) -> Callable[[], float]:
    """The mean of calls made back to back, as a caller in a loop makes them."""

    def milliseconds() -> float:
        work()
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            work()
            calls += 1
        return 1000 * elapsed / calls

    return milliseconds

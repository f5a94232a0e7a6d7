"""Sections of the HTTP benchmark: shared memory, several workers, and the start."""

import multiprocessing
import os
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.common import Report, label, verify
from benchmarks.http_requests import (
    by_reference,
    checked_request,
    checkouts,
    connect,
    medians,
    post,
    request_for,
    settled_server,
    timed,
)
from benchmarks.peers import ALPHA
from service import Client
from service.kernels.registry import choose
from tests.samples import tensor
from tests.servers import running_server, wait_until

TINY, IMAGE, BATCH = (1, 8, 4, 4), (1, 96, 55, 55), (32, 96, 55, 55)
CLIENTS, WORKERS, SECONDS = 8, 4, 2


def shared(report: Report) -> None:
    on_gpu = choose("auto").backend.name == "cuda"
    with ExitStack() as stack:
        server = stack.enter_context(settled_server(shared_memory=True))
        client = stack.enter_context(Client(server.url))
        send = partial(post, stack.enter_context(connect(server)))
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        stack.enter_context(settled_server(uds=path))
        local = stack.enter_context(Client(uds=path))
        for shape in (TINY, IMAGE, BATCH):
            x = tensor(shape)
            source, out = client.shared_array(shape), client.shared_array(shape)
            source[...] = x
            calls = {
                "Binary": partial(send, checked_request(server, x)),
                "System region": partial(
                    send, stack.enter_context(by_reference(server, x, "system"))
                ),
                "SDK": partial(client.lrn, x, 5, alpha=ALPHA, out=x.copy()),
                "SDK, Unix socket": partial(local.lrn, x, 5, alpha=ALPHA, out=x.copy()),
                "SDK, shared_array": partial(client.lrn, source, 5, alpha=ALPHA, out=out),
            }
            for name, call in calls.items():
                if name.startswith("SDK"):
                    verify(call()[-1:], x[-1:], 5, alpha=ALPHA)
            if on_gpu:
                request = stack.enter_context(by_reference(server, x, "cuda"))
                calls["CUDA region"] = partial(send, request)
            found = medians({name: timed(call) for name, call in calls.items()}, 5)
            ratios = {
                "Binary / region": found["Binary"] / found["System region"],
                "Binary / shared_array": found["Binary"] / found["SDK, shared_array"],
                "SDK / shared_array": found["SDK"] / found["SDK, shared_array"],
            }
            report.add("Each way in: milliseconds", {"Tensor": label(shape)} | found | ratios)


def _client_rate(port: int, shape: tuple[int, ...], start: float) -> float:
    """One client's requests a second, in a process of its own."""
    request, count = request_for(tensor(shape)), 0
    time.sleep(max(0.0, start - time.time()))
    with connect(SimpleNamespace(port=port)) as connection:
        post(connection, request)
        began = time.perf_counter()
        while (seconds := time.perf_counter() - began) < SECONDS:
            post(connection, request)
            count += 1
    return count / seconds


def workers(report: Report) -> None:
    with ExitStack() as stack:
        servers = {
            (name, count): stack.enter_context(settled_server(cwd=checkout, workers=count))
            for name, checkout in checkouts().items()
            for count in (1, WORKERS)
        }
        pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(CLIENTS))

        def rate(server: Any, shape: tuple[int, ...]) -> float:
            arguments = [(server.port, shape, time.time() + 0.5)] * CLIENTS
            return sum(pool.starmap(_client_rate, arguments, chunksize=1))

        for shape in (IMAGE, BATCH):
            for server in servers.values():
                checked_request(server, tensor(shape))
            found = medians({key: partial(rate, it, shape) for key, it in servers.items()}, 5)
            for name in checkouts():
                one, several = found[name, 1], found[name, WORKERS]
                row = {"Server": name, "Tensor": label(shape), "1 worker": one}
                row |= {f"{WORKERS} workers": several, "Ratio": several / one}
                report.add(f"{CLIENTS} clients: requests a second", row)


def start(report: Report) -> None:
    for name, checkout in checkouts().items():
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(
                os.environ, NUMBA_CACHE_DIR=folder, CUPY_CACHE_DIR=folder, CUDA_CACHE_PATH=folder
            ),
        ):
            for cache in ("empty", "filled"):
                began = time.perf_counter()
                with running_server(cwd=checkout, ready=False) as server:
                    checked_request(server, tensor((1, 8, 16, 16)))
                    answered = time.perf_counter() - began
                    wait_until(server.is_ready, 240)
                    row = {"A right answer": answered, "Ready": time.perf_counter() - began}
                report.add("The start: seconds", {"Server": name, "Cache": cache} | row)

"""The manual's figures for sizing: what a request reserves, its lane, and the open files."""

import asyncio
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from service.api import Settings, create_app
from service.core.admission import Admission, Lane
from service.server.connections import limits
from tests.requests import assert_problem, binary_headers, descriptor, head
from tests.simulated import Simulation, needs_posix
from tests.web.test_embedding import caller

MIB = 1 << 20


def row(size):
    return np.broadcast_to(np.float32(0), (1, 1, 1, size // 4))


@pytest.mark.parametrize(
    ("url", "is_json", "tensors", "times"),
    [("/lrn", False, 1, 2), ("/lrn/grad", False, 2, 3), ("/lrn", True, 1, 2.5)],
    ids=["binary", "gradient", "JSON"],
)
def test_what_a_request_reserves(url, is_json, tensors, times):
    """A refusal names the figure, and needs no body."""
    call = caller(create_app(Settings(backend="numpy", memory_budget_bytes=MIB)))
    x = row(256 * MIB + 4)  # the most rounding
    headers = {"Content-Type": "application/json"} if is_json else binary_headers(descriptor(x))
    refusal = call("POST", url, headers=headers | {"Content-Length": str(tensors * x.nbytes)})
    assert_problem(refusal, 413)
    needed = int(re.search(r"needs (\d+) bytes", refusal.text)[1])
    assert times * x.nbytes <= needed <= times * x.nbytes * 17 / 16 + 8 * MIB


def test_a_small_request_has_at_most_a_sixty_fourth_of_the_budget():
    admission = Admission(64 * MIB, 1, 1, lambda: None)
    lanes = [admission.lane_for(size, False) for size in (MIB, MIB + 1)]
    assert lanes == [Lane.SMALL, Lane.LARGE]


def test_a_quick_request_has_at_most_4_mib():
    admission = Admission(1024 * MIB, 1, 1, lambda: None)
    lanes = [admission.lane_for(size, True) for size in (4 * MIB, 4 * MIB + 1)]
    assert lanes == [Lane.QUICK, Lane.SMALL]


@needs_posix
@pytest.mark.parametrize(("length", "reserves"), [(64 << 10, False), ((64 << 10) + 4, True)])
def test_a_body_of_up_to_64_kib_arrives_before_it_reserves(length, reserves):
    server = Simulation(memory_budget_bytes="1GiB")

    async def client():
        await (await server.connect()).send(head(row(length)))
        await asyncio.sleep(1)
        return server.engine.admission.used > 0

    assert server.run(client) == reserves


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
@pytest.mark.parametrize(("shared_memory", "most"), [(True, 500), (False, 750)])
def test_connections_get_a_share_of_the_open_files(monkeypatch, shared_memory, most):
    monkeypatch.setattr(limits, "file_limit", lambda: 1000)
    assert limits.ConnectionLimits(Settings(shared_memory=shared_memory)).max_connections == most


def test_on_windows_one_of_several_workers_keeps_400_connections(monkeypatch):
    monkeypatch.setattr(limits, "sys", SimpleNamespace(platform="win32"))
    assert limits.ConnectionLimits(Settings(workers=2)).max_connections == 400

"""The limits on shared memory. The app runs in this process."""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest

from service import machine, shared_files
from service.core.regions import SystemRegion
from tests.kernels import test_backend_interface
from tests.kernels.plain_backend import PlainBackend
from tests.regions import shared_file
from tests.requests import descriptor
from tests.web.test_embedding import KEY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

MIB = 1 << 20

serving = test_backend_interface.serving


@pytest.fixture
def sharing(serving):
    @contextmanager
    def share(*backends, **settings):
        with serving(*backends, shared_memory=True, api_key="sesame", **settings) as (engine, call):
            try:
                yield engine, partial(call, headers=KEY)
            finally:
                call("POST", url="/v2/systemsharedmemory/unregister", headers=KEY)

    return share


@contextmanager
def sdk_file(size):
    path, _, mapping = shared_files.create(size)
    try:
        yield path, mapping
    finally:
        path.unlink()


def register(call, name, key, size):
    url = f"/v2/systemsharedmemory/region/{name}/register"
    return call("POST", url=url, json={"key": key, "byte_size": size}).status_code


def compute(call, region, elements):
    """A request whose input and output lie one after the other in the region."""
    x = np.empty((1, 1, 1, elements), np.float32)
    places = {"input": {"region": region}, "output": {"region": region, "offset": x.nbytes}}
    response = call("POST", url="/lrn", json={"descriptor": descriptor(x)} | places)
    assert response.status_code == 200, response.text
    return response.headers["LRN-Backend"]


def test_the_size_limits_all_regions_together(sharing):
    with sharing(shared_memory_bytes=1000) as (_, call), shared_file(1000) as (path, _):
        assert call("GET", url="/info").json()["limits"]["shared_memory_bytes"] == 1000
        sizes = {"a": 600, "b": 401, "c": 400, "d": 1}
        statuses = [register(call, name, path.name, size) for name, size in sizes.items()]
    assert statuses == [200, 413, 200, 413]


@pytest.mark.parametrize(
    ("open_files", "by_the_sdk", "most"), [(8000, False, 1024), (32, False, 12), (32, True, 6)]
)
def test_the_count_of_regions(sharing, monkeypatch, open_files, by_the_sdk, most):
    machine.raise_file_limit()
    if machine.file_limit() < 2 * most:
        pytest.skip("too few file descriptors")
    monkeypatch.setattr("service.core.regions.file_limit", lambda: open_files)
    with sharing() as (engine, call), sdk_file(8) if by_the_sdk else shared_file(8) as (path, _):
        for number in range(most - 1):  # directly, since a thousand requests would take seconds
            engine.regions.register(str(number), 8, partial(SystemRegion, path.name, 0, 8))
        assert [register(call, name, path.name, 8) for name in "ab"] == [200, 413]


class Gpu(PlainBackend):
    name, on_gpu = "pretend", True

    def pinned(self, memory):
        return nullcontext(True)


def test_auto_takes_the_gpu_for_large_tensors_in_regions_that_fit_the_budget(sharing):
    with sharing(Gpu, memory_budget_bytes="24MiB") as (_, call), shared_file(12 * MIB) as (path, _):
        for name in ("first", "second", "beyond"):
            assert register(call, name, path.name, 12 * MIB) == 200
        large = call("GET", url="/info").json()["small_tensors"]["below_shared_elements"]
        assert compute(call, "second", large) == "pretend"
        assert compute(call, "second", large - 1) == "numpy"
        assert compute(call, "beyond", large) == "numpy"


@pytest.mark.parametrize(("tensors", "reserved"), [(MIB, MIB), (4 * MIB, 2 * MIB)])
def test_a_request_reserves_its_tensors_up_to_a_sixteenth_of_the_budget(
    sharing, monkeypatch, tensors, reserved
):
    with (
        sharing(PlainBackend, memory_budget_bytes="32MiB") as (engine, call),
        shared_file(tensors) as (path, _),
    ):
        seen = []
        monkeypatch.setattr(engine.backend, "run", lambda *_: seen.append(engine.admission.used))
        assert register(call, "a", path.name, tensors) == 200
        compute(call, "a", tensors // 8)
    assert seen == [pytest.approx(reserved, rel=0.1)]

"""The SDK's arrays in shared memory."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import pytest

from service import AsyncClient, Client, errors
from tests import oracle
from tests.regions import FOLDER
from tests.samples import STRONG, tensor
from tests.servers import ROOT, free_port, running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

X = tensor((4, 9, 20, 22))


def names(server):
    return {each["name"] for each in server.http.get("/v2/systemsharedmemory/status").json()}


def exists(name):
    return (FOLDER / name).exists()


@pytest.fixture
def client(server):
    bodies = []
    hooks = {
        "request": [lambda request: bodies.append(int(request.headers.get("content-length", 0)))]
    }
    with Client(server.url, event_hooks=hooks) as client:
        client.body_sizes = bodies
        yield client


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(
    ("view", "by_reference"),
    [
        (lambda x: x, True),
        (lambda x: x[1:, ::2, 3:, :5], True),
        (lambda x: x.transpose(0, 3, 1, 2), True),
        (lambda x: x[:, ::-1], False),
    ],
    ids=["whole", "sliced", "transposed", "reversed"],
)
def test_arrays_and_their_views_go_by_reference(client, dtype, view, by_reference):
    x, g, y = (client.shared_array(X.shape, dtype) for _ in range(3))
    assert (x.shape, x.dtype, x.any()) == (X.shape, dtype, False)
    x[...], g[...] = X, X[::-1]
    out = view(y)
    assert client.lrn(view(x), 3, out=out, **STRONG) is out
    oracle.check(out, view(x), 3, **STRONG)
    client.lrn_grad(view(x), view(g), 3, out=out, **STRONG)
    oracle.check(out, view(x), 3, view(g), **STRONG)
    assert (client.body_sizes[-1] < 1000) == by_reference
    out[...] = 0
    assert not y.any()


def test_shared_and_ordinary_arrays_mix(client):
    x, y = client.shared_array(X.shape), client.shared_array(X.shape)
    x[...] = X
    oracle.check(client.lrn(x, 3, **STRONG), X, 3, **STRONG)
    assert client.body_sizes[-1] < 1000
    oracle.check(client.lrn_grad(X, x, 3, out=y, **STRONG), X, 3, X, **STRONG)
    oracle.check(client.lrn(x[0], 3, layout="CHW", **STRONG)[None], X[:1], 3, **STRONG)
    oracle.check(client.lrn(x, 3, out=x, **STRONG), X, 3, **STRONG)


def test_a_region_ends_with_its_array_or_its_client(server, client):
    before = names(server)
    view = client.shared_array(10)[2:]
    (first,) = names(server) - before
    kept = client.shared_array((2, 3), np.int8)
    (second,) = names(server) - before - {first}
    assert (FOLDER / first).stat().st_mode & 0o777 == 0o600
    del view
    assert not exists(first)
    wait_until(lambda: names(server) - before == {second})
    kept[...] = 5
    client.close()
    assert (names(server) - before, exists(second), kept.sum()) == (set(), False, 30)


def test_the_async_client(server):
    async def use():
        async with AsyncClient(server.url) as client:
            x, y = [await client.shared_array(X.shape) for _ in range(2)]
            x[...] = X
            server.http.post("/v2/systemsharedmemory/unregister")
            await asyncio.gather(
                *(client.lrn(x[n : n + 1], 3, out=y[n : n + 1], **STRONG) for n in range(4))
            )
            both = names(server)
            del x
            await asyncio.to_thread(wait_until, lambda: len(names(server)) == 1)
        return y, both

    y, both = asyncio.run(use())
    oracle.check(y, X, 3, **STRONG)
    assert (len(both), names(server), any(map(exists, both))) == (2, set(), False)


@pytest.mark.slow
def test_a_restart_of_the_server_is_not_noticed_and_a_large_batch_is_split():
    port = free_port()
    settings = {"port": port, "backend": "numpy", "shared_memory": True}
    with Client(f"http://127.0.0.1:{port}") as client:
        with running_server(**settings):
            x, y = client.shared_array(X.shape), client.shared_array(X.shape)
        x[...] = X
        with running_server(**settings, max_tensor_bytes=X.nbytes // 3) as server:
            oracle.check(client.lrn(x, 3, out=y, **STRONG), X, 3, **STRONG)
            assert server.metric('lrn_requests_total{route="/lrn",status="200"}') == 4


_FORGETFUL = """
import os, sys
from service import Client
client = Client(sys.argv[1])
x = client.shared_array((1, 2, 2, 2))
if os.fork() == 0:
    del x
    sys.exit()
os.wait()
print(*client._shared._live)
assert os.path.exists("/dev/shm/" + next(iter(client._shared._live)))
"""


def test_a_forked_child_leaves_regions_alone_and_an_exit_cleans_up(server):
    name = subprocess.check_output(
        [sys.executable, "-c", _FORGETFUL, server.url], cwd=ROOT, text=True
    ).strip()
    assert name.startswith("lrn-")
    assert name not in names(server)
    assert not exists(name)


def test_errors_name_the_cause(small_server, client):
    with (
        Client(small_server.url) as refused,
        pytest.raises(errors.ForbiddenError, match="--shared-memory"),
    ):
        refused.shared_array(4)
    room = os.statvfs(FOLDER)
    with pytest.raises(OSError, match="/dev/shm"):
        client.shared_array(room.f_blocks * room.f_frsize + (1 << 40), np.uint8)
    with pytest.raises(TypeError, match="objects"):
        client.shared_array(4, object)
    with pytest.raises(ValueError, match="negative"):
        client.shared_array((2, -1))

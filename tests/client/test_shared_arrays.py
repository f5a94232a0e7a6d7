"""The SDK's arrays in shared memory."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from threading import get_ident

import numpy as np
import pytest

from service import AsyncClient, Client, errors, shared_files
from service.core.regions import Regions
from service.core.settings import Settings
from tests import oracle
from tests.client.mocks import relay
from tests.regions import FOLDER, new_name
from tests.samples import STRONG, tensor
from tests.servers import ROOT, free_port, running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
fcntl = pytest.importorskip("fcntl", reason="shared memory needs Linux")

X = tensor((4, 9, 20, 22))


def names(server):
    return {each["key"] for each in server.http.get("/v2/systemsharedmemory/status").json()}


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


def test_progress_on_a_whole_batch_is_reported_in_the_callers_thread(client):
    reports, y = [], client.shared_array(X.shape)
    client.lrn(X, 3, out=y, progress=lambda *counts: reports.append((*counts, get_ident())))
    assert reports == [(4, 4, get_ident())]


def test_shared_and_ordinary_arrays_mix(client):
    x, y = client.shared_array(X.shape), client.shared_array(X.shape)
    x[...] = X
    oracle.check(client.lrn(x, 3, **STRONG), X, 3, **STRONG)
    assert client.body_sizes[-1] < 1000
    oracle.check(client.lrn_grad(X, x, 3, out=y, **STRONG), X, 3, X, **STRONG)
    oracle.check(client.lrn(x[0], 3, layout="CHW", **STRONG)[None], X[:1], 3, **STRONG)
    oracle.check(client.lrn(x, 3, out=x, **STRONG), X, 3, **STRONG)


def test_a_shared_out_goes_by_reference_beside_a_mapped_input(server, tmp_path):
    np.save(tmp_path / "x.npy", X)
    replies = []
    with Client(server.url, event_hooks={"response": [replies.append]}) as client:
        y = client.shared_array(X.shape)
        client.lrn(np.load(tmp_path / "x.npy", "r"), 3, out=y, **STRONG)
        assert replies[-1].num_bytes_downloaded < 1000
    oracle.check(y, X, 3, **STRONG)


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


_CALLER = """
import os, sys
from service import Client
client = Client(sys.argv[1])
x = client.shared_array((1, 2, 2, 2))
if os.fork() == 0:
    if sys.argv[2] == "child ends":
        client.close()
        del x
        sys.exit()
    sys.stdin.read()
    os._exit(0)
if sys.argv[2] == "child ends":
    os.wait()
elif sys.argv[2] == "maker releases":
    del x
print("ready", flush=True)
sys.stdin.read()
"""


def started_caller(server, case):
    command = [sys.executable, "-c", _CALLER, server.url, case]
    caller = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert caller.stdout.readline() == b"ready\n"
    return caller


@pytest.mark.parametrize("killed", [False, True])
def test_a_region_ends_with_its_maker_and_not_with_a_child(server, killed):
    with started_caller(server, "child ends") as caller:
        (name,) = names(server)
        assert exists(name)
        if killed:
            caller.kill()
    wait_until(lambda: not (exists(name) or names(server)), 10)


@pytest.mark.slow
def test_a_child_keeps_the_region_of_a_killed_maker(server):
    with started_caller(server, "maker is killed") as caller:
        (name,) = names(server)
        caller.kill()
        time.sleep(2.5)  # the server looks every second
        assert (names(server), exists(name)) == ({name}, True)
    wait_until(lambda: not (exists(name) or names(server)), 10)


def test_a_release_ends_a_region_that_a_child_still_holds(server):
    with started_caller(server, "maker releases"):
        wait_until(lambda: not names(server), 10)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_an_inherited_array_stays_shared(client):
    x, y = client.shared_array(X.shape), client.shared_array(X.shape)
    x[...] = X

    def in_child():
        client.lrn(x, 3, out=y, **STRONG)
        assert client.body_sizes[-1] < 1000

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    oracle.check(y, X, 3, **STRONG)


def test_a_server_that_starts_removes_only_the_sdks_unlocked_files(client):
    kept = client.shared_array(4)
    stale = [FOLDER / f"{lead}{shared_files.PREFIX}{new_name()}" for lead in ("", ".")]
    others = [FOLDER / new_name(), FOLDER / f"x-{stale[0].name}"]
    for path in stale + others:
        path.touch()
    try:
        Regions(Settings(shared_memory=True), print, None)
        assert [path.exists() for path in stale + others] == [False, False, True, True]
    finally:
        for path in stale + others:
            path.unlink(missing_ok=True)
    assert client._shared.region_of(kept).has_file()


@pytest.mark.parametrize("replaced", [False, True])
def test_an_array_whose_file_has_gone_still_gets_its_result(server, client, replaced):
    y = client.shared_array(X.shape)
    path = FOLDER / client._shared.region_of(y).key
    path.unlink()
    oracle.check(client.lrn(X, 3, out=y), X, 3)
    with ExitStack() as stack:
        if replaced:
            fcntl.flock(file := stack.enter_context(path.open("wb")), fcntl.LOCK_SH)
            stack.callback(path.unlink)
            file.truncate(y.nbytes)
            with pytest.raises(errors.ConflictError, match="another file"):
                client.lrn(X, 5, out=y)
        server.http.post("/v2/systemsharedmemory/unregister")  # as a restart does
        oracle.check(client.lrn(X, 5, out=y, **STRONG), X, 5, **STRONG)
        client.close()
        assert path.exists() == replaced


def test_regions_are_registered_again_after_each_restart(server):
    restarts = iter(range(3))

    def restart_first(_, forward):
        if next(restarts, None) is not None:
            server.http.post("/v2/systemsharedmemory/unregister")
        forward()

    with relay(server, restart_first) as url, Client(url) as client:
        x, y = client.shared_array(X.shape), client.shared_array(X.shape)
        x[...] = X
        oracle.check(client.lrn(x, 3, out=y, **STRONG), X, 3, **STRONG)


def test_another_system_is_told_that_it_needs_linux(client, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(errors.LrnError, match="needs Linux"):
        client.shared_array(4)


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

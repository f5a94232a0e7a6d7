"""A call that has ended writes no more, however it ended."""

import asyncio
import gc
import itertools
import os
import signal
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import httpx
import numpy as np
import pytest

from service import AsyncClient, Client, errors
from tests import oracle
from tests.client.mocks import relay, serving
from tests.core.faults import FAULTY
from tests.samples import STRONG, tensor
from tests.servers import running_server, sockets_of, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and shared memory")

X = tensor((2, 9, 20, 22))


@pytest.fixture(scope="module")
def holding_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hold")
    settings = {"backend": "numpy", "shared_memory": True, "tracebacks": True}
    with running_server(FAULTY, test_hold=folder, **settings) as server:
        server.started = lambda: len(list(folder.glob("started-*")))
        server.go, server.folder = (folder / "go").touch, folder
        yield server


@pytest.fixture
def held(holding_server):
    """A server whose computations wait for `go()`."""
    for path in holding_server.folder.iterdir():
        path.unlink()
    yield holding_server
    holding_server.go()
    holding_server.wait_until_idle()


def once_started(server, *steps):
    """Take the steps in another thread, a moment apart, once the server is computing."""

    def run():
        wait_until(server.started)
        for step in steps:
            step()
            time.sleep(0.1)

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def connections_to(port):
    return [each for each in sockets_of() if each.raddr[1:] == (port,)]


@pytest.mark.parametrize("cancellations", [1, 3])
def test_a_cancelled_call_waits_for_the_server_to_write(held, cancellations):
    async def use():
        async with AsyncClient(held.url) as client:
            y = await client.shared_array(X.shape)
            task = asyncio.create_task(client.lrn(X, 3, out=y, **STRONG))
            loop = asyncio.get_running_loop()
            cancels = [lambda: loop.call_soon_threadsafe(task.cancel)] * cancellations
            thread = once_started(held, *cancels, held.go)
            with pytest.raises(asyncio.CancelledError):
                await task
            oracle.check(y, X, 3, **STRONG)
            oracle.check(await client.lrn(X, 5, out=y), X, 5)
            thread.join()

    asyncio.run(use())


@pytest.mark.parametrize("presses", [1, 3])
def test_ctrl_c_waits_for_the_server_to_write(held, presses):
    with Client(held.url) as client:
        y = client.shared_array(X.shape)
        thread = once_started(held, *[press_ctrl_c] * presses, held.go)
        with pytest.raises(KeyboardInterrupt):
            client.lrn(X, 3, out=y, **STRONG)
        oracle.check(y, X, 3, **STRONG)
        oracle.check(client.lrn(X, 5, out=y), X, 5)
        thread.join()


def test_a_cancelled_call_by_value_hangs_up_at_once(held):
    async def use():
        async with AsyncClient(held.url) as client:
            before = len(connections_to(held.port))
            task = asyncio.create_task(client.lrn(X, 3))
            await asyncio.to_thread(wait_until, held.started)
            task.cancel()
            await asyncio.wait([task])
            await asyncio.to_thread(wait_until, lambda: len(connections_to(held.port)) <= before)

    asyncio.run(use())


def test_after_ctrl_c_the_parts_of_a_batch_stop_at_once(held):
    x, reports = tensor((8, 64, 32, 32)), []
    out = np.zeros_like(x)
    with Client(held.url) as client:
        client._limits = {"max_tensor_bytes": x[0].nbytes}
        thread = once_started(held, press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            client.lrn(x, 3, out=out, progress=lambda *each: reports.append(each))
        thread.join()
        wait_until(lambda: "lrn-call" not in [each.name for each in threading.enumerate()])
    assert (out.any(), reports) == (False, [])
    assert held.started() <= 4


@pytest.mark.parametrize("gateway", [False, True])
def test_an_unanswered_call_is_not_sent_again_and_its_array_is_refused(server, gateway):
    sent = []

    def stay_silent(handler, _):
        sent.append(1)
        handler.reply(504, {}, b"") if gateway else handler.rfile.read(1)

    with relay(server, stay_silent) as url, Client(url) as client:
        x, y = client.shared_array(X.shape), client.shared_array(X.shape)
        client._endpoint.timeout = httpx.Timeout(60, read=60 if gateway else 0.2)
        with pytest.raises(errors.ConnectionFailedError, match="may still be written"):
            client.lrn(x, 3, out=y)
        for operands in ({"x": x, "out": y}, {"x": y[:1, ::-1]}):
            with pytest.raises(errors.InvalidTensorError, match="may still write"):
                client.lrn(local_size=3, **operands)
    assert len(sent) == 1


@pytest.mark.parametrize("retries", [0, 5])
def test_after_a_lost_reply_the_first_attempt_stops_before_anything_else(held, retries):
    """A proxy drops the caller's connection, while the server goes on computing."""
    attempts_at_go = []

    def cut_the_first(handler, forward):
        if not held.started():
            cut = lambda: handler.connection.shutdown(socket.SHUT_RDWR)  # noqa: E731
            note = lambda: attempts_at_go.append(held.started())  # noqa: E731
            once_started(held, cut, *[lambda: None] * 3, note, held.go)
        forward()

    with relay(held, cut_the_first) as url, Client(url, retries=retries) as client:
        y = client.shared_array(X.shape)
        if retries:
            client.lrn(X, 3, out=y, **STRONG)
        else:
            with pytest.raises(errors.ConnectionFailedError):
                client.lrn(X, 3, out=y, **STRONG)
        oracle.check(y, X, 3, **STRONG)
        assert attempts_at_go == [1]
        oracle.check(client.lrn(X, 5, out=y), X, 5)


def test_a_request_that_a_proxy_delivers_late_writes_nothing(server):
    late = []

    def hold_the_first(_, forward):
        forward() if late else late.append(forward)

    with relay(server, hold_the_first) as url, Client(url) as client:
        y = client.shared_array(X.shape)
        client.lrn(X, 3, out=y, **STRONG)
        client.lrn(X, 5, out=y)
        late[0]()
        oracle.check(y, X, 5)


@pytest.mark.parametrize("server_lives", [True, False])
def test_a_refused_connection_puts_an_array_in_doubt_only_if_it_is_still_served(
    server, pauses, server_lives
):
    def die(handler, _):
        if not server_lives:  # its locks go, as at its death
            server.http.post(f"/v2/systemsharedmemory/region/{key}/unregister")
            wait_until(lambda: not region.may_be_served())
        handler.server.shutdown()
        handler.server.socket.close()

    with relay(server, die) as url, Client(url, retries=0) as client:
        y = client.shared_array(X.shape)
        key = (region := client._shared.region_of(y)).key
        with pytest.raises(errors.ConnectionFailedError) as raised:
            client.lrn(X, 3, out=y)
    assert ("may still be written" in str(raised.value)) == server_lives


def test_cancelling_every_task_waits_for_the_server_too(held):
    async def use():
        async with AsyncClient(held.url) as client:
            y = await client.shared_array(X.shape)
            task = asyncio.create_task(client.lrn(X, 3, out=y, **STRONG))
            await asyncio.to_thread(wait_until, held.started)
            for each in asyncio.all_tasks() - {asyncio.current_task()}:
                each.cancel()
            asyncio.get_running_loop().call_later(0.3, held.go)
            await asyncio.wait([task])
            oracle.check(y, X, 3, **STRONG)

    asyncio.run(use())


@pytest.mark.parametrize("failure", ["left", "bug"])
def test_a_request_that_fails_lets_go_of_its_region(held, failure):
    """Unregistering waits for that, so no reference cycle may keep the region."""
    with Client(held.url, timeout=httpx.Timeout(60, read=1), retries=0) as client:
        y = client.shared_array(X.shape)
        (region,) = held.http.get("/v2/systemsharedmemory/status").json()
        if failure == "bug":
            (held.folder / "fail").touch()
            held.go()
        with pytest.raises(errors.LrnError):
            client.lrn(X, 3, out=y)
        held.go()
        path = f"/v2/systemsharedmemory/region/{region['name']}/unregister"
        assert held.http.post(path, timeout=5).status_code == 200


def test_unregistering_all_regions_waits_for_a_request_that_uses_the_sdks(held):
    with Client(held.url) as client, ThreadPoolExecutor() as pool:
        y = client.shared_array(X.shape)
        pool.submit(client.lrn, X, 3, out=y, **STRONG)
        wait_until(held.started)
        threading.Timer(0.3, held.go).start()
        held.http.post("/v2/systemsharedmemory/unregister")
        oracle.check(y.copy(), X, 3, **STRONG)


@pytest.mark.parametrize("own_transport", [False, True])
def test_cancellations_at_any_moment_leave_the_client_usable(server, own_transport):
    random = np.random.default_rng(0)
    settings = {"transport": httpx.AsyncHTTPTransport()} if own_transport else {}

    async def hurried(work):
        task = asyncio.ensure_future(work)
        for _ in range(random.integers(1, 60)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    async def use():
        async with AsyncClient(server.url, timeout=20, retries=0, **settings) as client:
            cancelled = [await hurried(client.lrn(X[:1, :2], 3)) for _ in range(300)]
            cancelled += [await hurried(client.shared_array(8)) for _ in range(50)]
            results = await asyncio.gather(*(client.lrn(X, 3) for _ in range(40)))
        oracle.check(results[-1], X, 3)
        assert sum(cancelled) > 100
        assert len(asyncio.all_tasks()) == 1

    before = len(connections_to(server.port))
    asyncio.run(use())
    assert len(connections_to(server.port)) <= before
    wait_until(lambda: server.http.get("/v2/systemsharedmemory/status").json() == [])


@contextmanager
def signal_at(moment, number, is_armed=lambda: True):
    """Send a signal at this thread's nth distinct function call. Yields the signals sent."""
    places, sent, profiler = set(), [], sys.getprofile()

    def count(frame, event, _):
        if event == "call" and is_armed() and not sent:
            places.add((frame.f_code, frame.f_back.f_code, frame.f_back.f_lasti))
            if len(places) > moment:
                sent.append(number)
                signal.raise_signal(number)

    # pytest's hook fails the test if the signal lands in it. A built-in function has no such place.
    with patch("sys.unraisablehook", id):
        sys.setprofile(count)
        try:
            yield sent
        finally:
            sys.setprofile(profiler)


# Python reports, and then drops, an interrupt that lands in a finaliser. An interrupt between two
# steps can also leave a socket or a coroutine to the garbage collector.
lost_in_finalisers = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine.*never awaited"
)


@lost_in_finalisers
@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_ctrl_c_at_any_moment_leaves_the_client_usable(server, shared):
    x, interrupted = X[:1, :, :2, :2], 0
    with Client(server.url, retries=0) as client:
        out = client.shared_array(x.shape) if shared else np.empty_like(x)
        expected = client.lrn(x, 3, out=out).copy()
        for moment in itertools.count():
            try:
                with signal_at(moment, signal.SIGINT) as sent:
                    client.lrn(x, 3, out=out)
            except KeyboardInterrupt:
                interrupted += 1
            out[...] = 0
            assert np.array_equal(client.lrn(x, 3, out=out), expected)
            if not sent:
                break
    assert interrupted > 100


def interrupt_twice(server, number, parts, moment):
    """Returns whether the array is in doubt after the call, and whether it was written then."""
    interrupts, in_flight, caller = [], [], threading.get_ident()
    all_arrived = threading.Barrier(parts, partial(signal.pthread_kill, caller, number), 20)

    def interrupt(*_):
        interrupts.append(number)
        raise KeyboardInterrupt

    def interrupt_and_delay(_, forward):
        in_flight.append(forward)
        all_arrived.wait()
        time.sleep(0.01)
        forward()
        in_flight.remove(forward)

    signal.signal(number, interrupt)
    with relay(server, interrupt_and_delay) as url, Client(url, verify=False) as client:
        client._limits = {"max_tensor_bytes": X.nbytes // parts}
        y = client.shared_array(X.shape)
        with pytest.raises(KeyboardInterrupt), signal_at(moment, number, interrupts.copy):
            client.lrn(X, 3, out=y)
        at_the_end = y.copy()
        wait_until(lambda: not in_flight)
        return client._shared.region_of(y).in_doubt, not np.array_equal(y, at_the_end)


@lost_in_finalisers
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_a_second_interrupt_leaves_no_unnoticed_writer(server, request, name, parts):
    """Ctrl-C always waits for the server. Another signal's exceptions may cost the array."""
    number = getattr(signal, name)
    request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    for moment in range(6):
        in_doubt, written = interrupt_twice(server, number, parts, moment)
        assert not written or in_doubt
        assert not in_doubt or number != signal.SIGINT


@pytest.mark.parametrize("shared", [False, True])
def test_a_finished_call_keeps_no_array_alive(server, request, shared):
    """Otherwise large arrays, and the server's regions, would wait for the garbage collector."""

    def call_blocking():
        with Client(server.url) as client:
            x = client.shared_array(X.shape) if shared else X.copy()
            return weakref.ref(x), weakref.ref(client.lrn(x, 3))

    async def call_awaited():
        async with AsyncClient(server.url) as client:
            x = await client.shared_array(X.shape) if shared else X.copy()
            return weakref.ref(x), weakref.ref(await client.lrn(x, 3))

    request.addfinalizer(gc.enable)
    gc.disable()
    for arrays in (call_blocking(), asyncio.run(call_awaited())):
        assert [each() is None for each in arrays] == [True, True]


def test_a_call_in_flight_outlives_close():
    arrived, go, results = threading.Event(), threading.Event(), []
    with serving(lambda it, _: (arrived.set(), go.wait(20), it.reply(200, {}, b"{}"))) as url:
        with Client(url) as client:
            thread = threading.Thread(target=lambda: results.append(client.info()))
            thread.start()
            arrived.wait(20)
        go.set()
        thread.join()
        assert (results, connections_to(httpx.URL(url).port)) == ([{}], [])

"""Each deadline falls when its setting says. Most of these tests go by a simulated clock."""

import asyncio
import time

import numpy as np
import pytest

from service.kernels import threads
from tests.requests import head
from tests.servers import running_server
from tests.simulated import Simulation, needs_posix

pytestmark = needs_posix

KIB = 1 << 10
PROBE = b"GET /health/live HTTP/1.1\r\n\r\n"


def zeros(kibibytes):
    return np.zeros((1, 1, kibibytes, 256), np.float32)


@pytest.mark.parametrize(
    ("earlier", "start", "status", "seconds"),
    [
        (False, b"", None, 7),
        (False, PROBE[:9], 408, 7),
        (True, PROBE[:9], 408, 7),
        (True, b"", None, 75),
    ],
    ids=["silent", "slow headers", "slow headers of a second request", "idle"],
)
def test_a_connection_without_a_request(earlier, start, status, seconds):
    server = Simulation(header_timeout_seconds=7)

    async def client():
        connection = await server.connect()
        if earlier:
            await connection.send(PROBE)
            assert await connection.status() == 200
        await connection.send(start)
        return await connection.status(), server.now

    assert server.run(client) == (status, pytest.approx(seconds))


@pytest.mark.parametrize(("kibibytes", "seconds"), [(31, 0), (33, 0.25), (120, 0.25)])
def test_headers_longer_than_32_kib_wait_once(kibibytes, seconds):
    server = Simulation()

    async def client():
        connection = await server.connect()
        await connection.send(PROBE[:-2] + b"X: %s\r\n\r\n" % (b"x" * kibibytes * KIB))
        return await connection.status(), server.now

    assert server.run(client) == (200, pytest.approx(seconds))


def test_a_fast_start_does_not_earn_an_upload_a_longer_stall():
    server, x = Simulation(upload_timeout_seconds=7, min_bytes_per_second=KIB), zeros(100)

    async def client():
        connection = await server.connect()
        await connection.send(head(x) + x.tobytes()[:-1])
        return await connection.status(), server.now

    assert server.run(client) == (408, pytest.approx(7))


# At half of the least rate, a transfer is its timeout behind after twice that time.
@pytest.mark.parametrize(("least", "status", "seconds"), [(KIB, 200, 100), (2 * KIB, 408, 14)])
def test_an_upload_of_1_kib_a_second(least, status, seconds):
    server, x = Simulation(upload_timeout_seconds=7, min_bytes_per_second=least), zeros(100)

    async def dribble(connection):
        await connection.send(head(x))
        for row in x[0, 0]:
            await asyncio.sleep(1)
            await connection.send(row.tobytes())

    async def client():
        connection = await server.connect()
        sending = asyncio.create_task(dribble(connection))
        outcome = await connection.status(), server.now
        await sending
        return outcome

    assert server.run(client) == (status, pytest.approx(seconds, abs=1))


def is_downloaded_whole(server, x, pause=0, bytes_per_second=1e12):
    async def client():
        connection, received = await server.connect(), 0
        await connection.send(head(x) + x.tobytes())
        await asyncio.sleep(pause)
        while piece := await connection.read():
            received += len(piece)
            await asyncio.sleep(len(piece) / bytes_per_second)
        return received > x.nbytes

    return server.run(client)


@pytest.mark.parametrize("kibibytes", [60, 2000], ids=["sent at once", "sent in pieces"])
@pytest.mark.parametrize("pause", [6.9, 7.1])
def test_a_download_may_stall_for_its_timeout(kibibytes, pause):
    server = Simulation(download_timeout_seconds=7)
    assert is_downloaded_whole(server, zeros(kibibytes), pause) == (pause < 7)


@pytest.mark.parametrize(("least", "whole"), [("100KiB", True), ("1MiB", False)])
def test_a_download_of_100_kib_a_second(least, whole):
    server = Simulation(download_timeout_seconds=7, min_bytes_per_second=least)
    assert is_downloaded_whole(server, zeros(2000), bytes_per_second=100 * KIB) == whole


def test_a_request_waits_for_memory_until_the_queues_timeout():
    server, x = Simulation(queue_timeout_seconds=3, memory_budget_bytes="16MiB"), zeros(4000)

    async def client():
        holder, waiter = await server.connect(), await server.connect()
        await holder.send(head(x, Expect="100-continue"))
        assert await holder.status() == 100
        await waiter.send(head(x, Expect="100-continue"))
        return await waiter.status(), server.now

    assert server.run(client) == (503, pytest.approx(3))


@pytest.mark.parametrize(
    ("workers", "seconds", "ends"), [(2, 4, False), (2, 6, True), (1, 60, False)]
)
def test_with_workers_a_reply_ends_an_old_connection(monkeypatch, workers, seconds, ends):
    """The client then connects again, and whichever worker is idle accepts it."""
    monkeypatch.setattr(threads, "_chosen", None)
    server = Simulation(workers=workers)

    async def client():
        connection = await server.connect()
        for pause in (0, seconds):
            await asyncio.sleep(pause)
            await connection.send(PROBE)
            reply = await connection.read()
            assert reply.startswith(b"HTTP/1.1 200")
        return b"connection: close" in reply

    assert server.run(client) == ends


@pytest.mark.slow
def test_a_server_drains_for_all_of_the_drain_time():
    """A real one, whose drain is longer than the time that it then has to stop."""
    with running_server(backend="numpy", drain_seconds=3, shutdown_timeout_seconds=1) as server:
        start = time.monotonic()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert time.monotonic() - start > 2.9

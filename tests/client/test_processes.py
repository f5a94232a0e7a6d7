"""One client in many threads, tasks, event loops and processes."""

import asyncio
import copy
import multiprocessing
import os
import pickle
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from service import AsyncClient, Client, errors
from tests import oracle
from tests.client.mocks import serving
from tests.samples import STRONG, tensor
from tests.servers import ROOT, free_port, wait_until

X = tensor((1, 7, 5, 6))
forks = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def check_calls(lrn, seed, count=20):
    for number in range(count):
        x = tensor(X.shape, seed=1000 * seed + number)
        oracle.check(lrn(x, 3, **STRONG), x, 3, **STRONG)


def in_children(work, count=4):
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=work, args=[seed + 1]) for seed in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


@forks
@pytest.mark.parametrize("own_transport", [False, True])
def test_forked_children_get_their_own_results(server, own_transport):
    settings = {"transport": httpx.HTTPTransport()} if own_transport else {}
    with Client(server.url, retries=0, **settings) as client:
        check_calls(client.lrn, 0, 1)
        in_children(lambda seed: (check_calls(client.lrn, seed), client.close()))
        in_children(lambda _: client.close(), 1)
        check_calls(client.lrn, 0, 1)


@forks
def test_a_call_imports_nothing(server):
    """A child that another thread forks during an import could never finish that import."""
    closed_url = f"https://me:secret@localhost:{free_port()}"
    command = [sys.executable, "-m", "tests.client.first_calls", server.url, closed_url]
    variables = {name: it for name, it in os.environ.items() if not name.startswith("SSL_CERT")}
    assert subprocess.check_output(command, cwd=ROOT, env=variables, text=True).split() == []


@forks
def test_an_async_client_works_after_a_fork_and_in_another_loop(server):
    client = AsyncClient(server.url, retries=0)

    def in_a_new_loop(seed):
        with asyncio.Runner() as runner:
            check_calls(lambda *a, **k: runner.run(client.lrn(*a, **k)), seed)
            runner.run(client.aclose())

    with asyncio.Runner() as runner:
        runner.run(client.info())
        in_children(in_a_new_loop)
        oracle.check(runner.run(client.lrn(X, 3)), X, 3)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(in_a_new_loop, 9).result()
        runner.run(client.aclose())


@forks
def test_a_child_is_refused_the_async_transport_that_its_parent_used(server):
    client = AsyncClient(server.url, retries=0, transport=httpx.AsyncHTTPTransport())

    def refused(_):
        with pytest.raises(errors.InvalidSettingError, match="new client"):
            asyncio.run(client.info())

    with asyncio.Runner() as runner:
        runner.run(client.info())
        in_children(refused, 1)
        oracle.check(runner.run(client.lrn(X, 3)), X, 3)
        runner.run(client.aclose())


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_is_a_new_client_with_the_same_settings(duplicate):
    def answer(handler, _):
        handler.reply(200, {}, b'{"key": "%s"}' % handler.headers["Authorization"].encode())

    with serving(answer) as url:
        with Client(url, api_key="k") as client:
            client.info()
            twin = duplicate(client)
        with twin:
            assert twin.info() == {"key": "Bearer k"}
    with pytest.raises(RuntimeError, match="closed"):
        client.info()
    assert isinstance(duplicate(AsyncClient(url)), AsyncClient)
    copy.deepcopy(Client(url, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))).close()


def test_a_cookie_reaches_every_connection():
    def answer(handler, _):
        sent = handler.headers["Cookie"]
        handler.reply(200, {} if sent else {"Set-Cookie": "a=1"}, b'{"sent": "%a"}' % sent)

    async def use(url):
        async with AsyncClient(url, timeout=None) as client:
            await client.info()
            return await asyncio.gather(*(client.info() for _ in range(4)))

    with serving(answer) as url:
        assert asyncio.run(use(url)) == [{"sent": "'a=1'"}] * 4


class Normalised:
    """A dataset for PyTorch."""

    def __init__(self, client):
        self.client = client

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.client.lrn(tensor(X.shape, seed=index), 3, **STRONG)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("method", [pytest.param("fork", marks=forks), "spawn"])
def test_a_data_loader_with_four_workers(server, method):
    data = pytest.importorskip("torch.utils.data")
    with Client(server.url) as client:
        client.info()
        loader = data.DataLoader(
            Normalised(client), batch_size=None, num_workers=4, multiprocessing_context=method
        )
        results = [each.numpy() for each in loader]
    x = np.concatenate([tensor(X.shape, seed=index) for index in range(64)])
    oracle.check(np.concatenate(results), x, 3, **STRONG)


_LATE = """
import sys, threading, numpy as np
from service import Client
def late():
    threading.main_thread().join()
    with Client(sys.argv[1]) as client:
        print(client.lrn(np.ones((8, 16, 64, 64), "f4"), 1, alpha=1, beta=1).mean())
threading.Thread(target=late).start()
"""


def test_a_thread_that_outlives_the_main_one_can_split_a_batch(small_server):
    command = [sys.executable, "-c", _LATE, small_server.url]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "0.5"


def test_gathered_calls_share_a_few_connections_and_few_ask_for_limits(server):
    paths, streams = [], set()

    async def note(response):
        paths.append(response.url.path)
        streams.add(response.extensions["network_stream"])

    async def gathered(xs):
        async with AsyncClient(server.url, event_hooks={"response": [note]}) as client:
            return await asyncio.gather(*(client.lrn(x, 3, **STRONG) for x in xs))

    x = tensor((300, 7, 5, 6))
    oracle.check(np.concatenate(asyncio.run(gathered(x[:, None]))), x, 3, **STRONG)
    assert len(streams) == 32  # the default limit
    asyncio.run(gathered([tensor((2, 33, 64, 64))] * 64))
    assert 1 <= paths.count("/info") < 64  # those that waited for a connection need not ask


@pytest.mark.parametrize("kind", ["threads", "tasks"])
def test_the_wait_for_a_connection_has_the_timeout(kind):
    arrived, go = [], threading.Event()
    settings = {
        "limits": httpx.Limits(max_connections=1),
        "timeout": httpx.Timeout(60, pool=0.05),
        "retries": 0,
    }

    def threads(url):
        with Client(url, **settings) as client, ThreadPoolExecutor(2) as pool:
            first = pool.submit(client.info)
            wait_until(lambda: arrived)
            error = pool.submit(client.info).exception()
            go.set()
            return first.result(), error

    async def tasks(url):
        async with AsyncClient(url, **settings) as client:
            first, second = (asyncio.create_task(client.info()) for _ in range(2))
            await asyncio.wait([second])
            go.set()
            return await first, second.exception()

    with serving(lambda it, _: (arrived.append(1), go.wait(20), it.reply(200, {}, b"{}"))) as url:
        result, error = threads(url) if kind == "threads" else asyncio.run(tasks(url))
    assert (result, type(error), len(arrived)) == ({}, errors.ConnectionFailedError, 1)
    assert "stayed in use" in str(error)

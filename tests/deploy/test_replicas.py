"""Two replicas behind a real nginx, with deploy/nginx.conf, under load from the SDK."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from service import Client
from service.errors import LimitExceededError
from tests.deploy.load import steady_load
from tests.deploy.nginx import answers, needs_nginx, running_nginx
from tests.oracle import assert_close, lrn
from tests.samples import STRONG, tensor
from tests.servers import running_server, wait_until

pytestmark = [pytest.mark.slow, needs_nginx]

SETTINGS = {"backend": "numpy", "access_log": True, "log_format": "json", "max_body_bytes": "16MiB"}
CALLERS = 2
LARGE = tensor((4, 96, 55, 55))  # beyond nginx's default limit of 1 MB


def served(replica):
    """The body length of each call that the replica has answered with 200."""
    *lines, _unfinished = replica.log().split("\n")
    return [
        entry["received_bytes"]
        for entry in map(json.loads, lines)
        if (entry.get("method"), entry.get("status")) == ("POST", 200)
    ]


class Site:
    def __init__(self, stack, folder):
        self.stack = stack
        self.replicas = [self.start_replica(), self.start_replica()]
        self.url = stack.enter_context(running_nginx(folder, *self.replicas))

    def start_replica(self, port=None):
        return self.stack.enter_context(running_server(port=port, **SETTINGS))

    def restart(self, index):
        self.replicas[index] = self.start_replica(self.replicas[index].port)
        self.wait_until_serving(*self.replicas)

    def wait_until_serving(self, *replicas):
        for replica in replicas:
            goal = len(served(replica)) + 10
            wait_until(lambda replica=replica, goal=goal: len(served(replica)) >= goal)


class HeldUpload(httpx.SyncByteStream):
    """A body that pauses after its first megabyte, until it is released."""

    def __init__(self, stream, release):
        self.stream, self.release = stream, release

    def __iter__(self):
        sent = 0
        for piece in self.stream:
            assert sent < 1 << 20 or self.release.wait(30)
            sent += len(piece)
            yield piece


@contextmanager
def calls_in_flight(url, replica):
    """Keep large calls half sent during the block, one or more of them on the replica.

    They must end correctly after it. Yields a list that then has an item for each retry.
    """
    count = CALLERS + 2  # with this many, least_conn cannot give them all to the other replica
    release, attempts, retries = threading.Event(), [], []

    def hold(request):
        if request.method == "POST":
            attempts.append(request)
            request.stream = HeldUpload(request.stream, release)

    expected = lrn(LARGE, 5, **STRONG)
    client = Client(url, trust_env=False, event_hooks={"request": [hold]})
    with client, ThreadPoolExecutor(count) as pool:
        calls = [pool.submit(client.lrn, LARGE, 5, **STRONG) for _ in range(count)]
        try:
            wait_until(lambda: replica.metric("lrn_budget_used_bytes") >= 2 * LARGE.nbytes)
            yield retries
        finally:
            release.set()
        for call in calls:
            assert_close(call.result(), expected)
    retries += attempts[count:]
    print(f"{count} large calls, all correct, after {len(retries)} retries")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("nginx"))


def test_a_rolling_restart_loses_no_call(site):
    with steady_load(site.url, CALLERS):
        site.wait_until_serving(*site.replicas)
        for index, old in enumerate(tuple(site.replicas)):
            before = len(served(old))
            with calls_in_flight(site.url, old):
                old.process.terminate()
                wait_until(lambda old=old: not answers(old.url))
                assert old.process.poll() is None
            assert old.process.wait(20) == 0
            # It finished a large call itself, after it had stopped listening.
            assert max(served(old)[before:]) >= LARGE.nbytes
            site.restart(index)


def test_a_killed_replica_loses_no_call(site):
    victim, survivor = site.replicas
    with steady_load(site.url, CALLERS):
        site.wait_until_serving(victim, survivor)
        with calls_in_flight(site.url, victim) as retries:
            victim.process.kill()
            victim.process.wait()
        assert retries, "the kill interrupted no call"
        site.wait_until_serving(survivor)
        site.restart(0)


def test_a_refusal_reaches_a_client_that_is_still_uploading(site):
    headers = {"Content-Type": "application/json"}
    reply = httpx.post(f"{site.url}/lrn", content=bytes(64 << 20), headers=headers, trust_env=False)
    assert (reply.status_code, reply.json()["code"]) == (413, LimitExceededError.code)

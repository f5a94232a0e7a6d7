"""The clients' defaults, and the limits that they keep to."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from service import Client, errors
from tests.client.mocks import serving

BATCH = np.zeros((12, 1, 128, 256), np.float32)
IMAGE_BYTES = BATCH[0].nbytes
URL = "http://127.0.0.1:1"  # never connected to


def answering(*steps):
    """Settings for a transport that gives each status or raises each error, and its requests."""
    requests = []

    def answer(request):
        requests.append(request)
        step = steps[min(len(requests), len(steps)) - 1]
        if isinstance(step, Exception):
            raise step
        return httpx.Response(step, json={})

    return {"transport": httpx.MockTransport(answer)}, requests


def test_the_default_url():
    settings, requests = answering(200)
    with Client(**settings) as client:
        client.info()
    assert [each.url for each in requests] == ["http://127.0.0.1:8000/info"]


@pytest.mark.parametrize(
    ("given", "connecting", "others"),
    [({}, 5, 120), ({"timeout": 30}, 5, 30), ({"timeout": 2}, 2, 2), ({"timeout": None}, 5, None)],
    ids=str,
)
def test_the_timeout_of_each_wait(call, given, connecting, others):
    settings, requests = answering(200)
    call(URL, "info", settings=settings | given)
    expected = {"connect": connecting} | dict.fromkeys(("read", "write", "pool"), others)
    assert [each.extensions["timeout"] for each in requests] == [expected]


@pytest.mark.parametrize(
    "failure", [429, 502, 503, 504, httpx.ReadTimeout("late"), httpx.ConnectError("no")], ids=repr
)
def test_by_default_a_transient_failure_is_retried_five_times(call, pauses, failure):
    settings, requests = answering(failure)
    with pytest.raises((errors.OverloadedError, errors.ConnectionFailedError)):
        call(URL, "info", settings=settings)
    assert len(requests) == 1 + 5


def test_clients_that_fail_together_do_not_retry_together(call, pauses):
    for _ in range(2):
        call(URL, "info", settings=answering(503, 200)[0])
    assert len(set(pauses)) == 2


@pytest.mark.parametrize("settings", [{"retries": -1}, {"concurrency": 0}], ids=str)
def test_an_unusable_count_is_refused(call, settings):
    with pytest.raises(errors.InvalidSettingError, match=next(iter(settings))):
        call(URL, "info", settings=answering(200)[0] | settings)


def echo(handler, body, limits):
    is_info = handler.path == "/info"
    reply = json.dumps({"limits": limits}).encode() if is_info else body
    handler.reply(200, {"LRN-Backend": "echo"}, reply)


@pytest.mark.parametrize(("settings", "parts"), [({}, 4), ({"concurrency": 6}, 6)], ids=str)
def test_the_parts_in_flight(call, settings, parts):
    # The pause lets any part beyond the limit arrive.
    together, in_flight, counts = threading.Barrier(parts, lambda: time.sleep(0.05), 20), [], []

    def answer(handler, body):
        if body:
            in_flight.append(1)
            counts.append(len(in_flight))
            together.wait()
            in_flight.pop()
        echo(handler, body, {"max_tensor_bytes": IMAGE_BYTES})

    with serving(answer) as url:
        call(url, "lrn", BATCH, 3, settings=settings | {"retries": 0})
    assert max(counts) == parts


@pytest.mark.parametrize(
    ("limit", "images"),
    [("max_tensor_bytes", 5), ("max_body_bytes", 5), ("max_request_memory_bytes", 2)],
)
def test_each_limit_of_the_server_splits_a_batch(call, limit, images):
    """Each is the size of five images. A request's memory holds its output too."""
    lengths = []

    def answer(handler, body):
        lengths.append(len(body))
        echo(handler, body, {limit: 5 * IMAGE_BYTES})

    with serving(answer) as url:
        call(url, "lrn", BATCH, 3, settings={"concurrency": 1})
    assert max(lengths) == images * IMAGE_BYTES


def test_the_main_thread_has_a_connection_beyond_the_limit():
    together = threading.Barrier(2, timeout=20)
    settings = {"limits": httpx.Limits(max_connections=1), "retries": 0}
    with (
        serving(lambda handler, _: (together.wait(), handler.reply(200, {}, b"{}"))) as url,
        Client(url, **settings) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        other = pool.submit(client.info)
        assert client.info() == other.result() == {}

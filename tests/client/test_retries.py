"""What the clients make of failures, and of replies that a proxy has sent or altered."""

import email.utils
import gzip
import time

import numpy as np
import pytest

from service import errors
from tests import oracle
from tests.client.mocks import scripted
from tests.samples import tensor

X = tensor((3, 7, 5, 6))


def test_transient_failures_are_retried_with_back_off(call, pauses):
    later = email.utils.formatdate(time.time() + 60, usegmt=True)
    steps = [
        (503, {"Retry-After": "7"}),
        (503, {"Retry-After": later}),
        ("hang up", {}),
        ("cut short", {}),
        (502, {}),
        (200, {}),
    ]
    x = X.copy()
    with scripted(*steps) as (url, bodies):
        np.testing.assert_array_equal(call(url, "lrn", x, 3, out=x), X)
    assert bodies == [X.tobytes()] * 6
    bounds = [(7.05, 7.15), (40, 61), (0.2, 0.6), (0.4, 1.2), (0.8, 2.4)]
    assert all(low <= pause <= high for pause, (low, high) in zip(pauses, bounds, strict=True))


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="needs POSIX")
def test_a_retry_after_in_the_asctime_form_is_gmt(call, pauses, monkeypatch):
    later = time.asctime(time.gmtime(time.time() + 60))
    with (
        monkeypatch.context() as patch,
        scripted((503, {"Retry-After": later}), (200, {})) as (url, _),
    ):
        patch.setenv("TZ", "EST5")
        time.tzset()
        try:
            call(url, "lrn", X, 3)
        finally:
            patch.undo()
            time.tzset()
    assert 40 < pauses[0] < 61


def test_retries_end_and_other_errors_are_not_retried(call, pauses):
    with scripted(*[(503, {})] * 3, (422, {})) as (url, bodies):
        with pytest.raises(errors.OverloadedError):
            call(url, "lrn", X, 3, settings={"retries": 2})
        with pytest.raises(errors.InvalidDescriptorError):
            call(url, "lrn", X, 3)
    assert len(bodies) == 4


def test_a_rate_limit_is_retried_unless_it_asks_for_too_long(call, pauses):
    steps = (429, {"Retry-After": "120"}), (200, {}), (503, {"Retry-After": "121"})
    with scripted(*steps) as (url, bodies):
        call(url, "lrn", X, 3)
        with pytest.raises(errors.OverloadedError):
            call(url, "lrn", X, 3)
    assert (len(bodies), [int(pause) for pause in pauses]) == (3, [120])


def test_the_back_off_stops_growing(call, pauses):
    with scripted(*[(503, {})] * 9, (200, {})) as (url, _):
        call(url, "lrn", X, 3, settings={"retries": 9})
    assert 2.5 <= pauses[-1] <= 7.5


@pytest.mark.parametrize("encoding", ["binary", "base64"])
@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_is_followed_when_asked(server, call, status, encoding):
    with scripted(*[(status, {"Location": f"{server.url}/lrn"})] * 2) as (url, _):
        result = call(url, "lrn", X, 3, encoding=encoding, settings={"follow_redirects": True})
        with pytest.raises(errors.LrnError, match=str(status)):
            call(url, "lrn", X, 3)
    oracle.check(result, X, 3)


def test_endless_redirects_are_an_error_of_ours(call):
    with scripted(*[(307, {"Location": "/lrn"})] * 3) as (url, _):
        settings = {"follow_redirects": True, "max_redirects": 2}
        with pytest.raises(errors.LrnError, match="redirects"):
            call(url, "lrn", X, 3, settings=settings)


@pytest.mark.parametrize(
    "reply", [b"{}", b"[]", b"null", b"<html>", b'{"output": 5}', b'{"output": "?"}']
)
def test_an_altered_reply_is_an_error_of_ours(call, reply):
    with (
        scripted((200, {}, reply)) as (url, _),
        pytest.raises(errors.LrnError, match="not an LRN service"),
    ):
        call(url, "lrn", X, 3, encoding="base64")


def test_a_reply_that_a_proxy_compressed_is_read(call):
    with scripted((200, {"Content-Encoding": "gzip"}, gzip.compress(X.tobytes()))) as (url, _):
        np.testing.assert_array_equal(call(url, "lrn", X, 3), X)


@pytest.mark.parametrize("limits", [b"5", b'{"max_tensor_bytes": "many"}'])
def test_limits_that_make_no_sense_are_ignored(call, limits):
    x = tensor((2, 64, 64, 64))
    with scripted((200, {}, b'{"limits": %s}' % limits), (200, {})) as (url, _):
        np.testing.assert_array_equal(call(url, "lrn", x, 3), x)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_failed_call_leaves_an_input_that_is_its_output(call, pauses, shift):
    memory = tensor((4, 7, 5, 6))
    before, x, out = memory.copy(), memory[:3], memory[shift : 3 + shift]
    with scripted(*[("cut short", {})] * 6) as (url, _), pytest.raises(errors.LrnError):
        call(url, "lrn", x, 3, out=out)
    np.testing.assert_array_equal(memory, before)

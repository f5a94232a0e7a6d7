"""A password in a URL is sent to the server, and appears in no message."""

import base64
import logging
import traceback

import httpx
import pytest

from service import Client, errors
from tests.client.mocks import serving
from tests.servers import free_port

MISTYPED = [
    "htp://me:secret@127.0.0.1",
    "me:secret@127.0.0.1:8000",
    "http:/me:secret@127.0.0.1",
    "http://me:secret@127.0.0.1:port",
    "http://me:secret/more@127.0.0.1",
    "http://me:secret#more@127.0.0.1",
    "http://me:secret\n@127.0.0.1",
    "htp://me:a@secret@127.0.0.1",
    "htp://secret@127.0.0.1",
]


def all_text_of(error):
    """What Python prints of an exception, with its causes but without lines of source."""
    lines = "".join(traceback.format_exception(error)).splitlines()
    return "\n".join(line for line in lines if not line.startswith(" "))


@pytest.mark.parametrize("url", MISTYPED)
def test_a_mistyped_url_is_named_without_its_password(url):
    with pytest.raises(errors.InvalidSettingError, match=r"^url: .*127\.0\.0\.1") as raised:
        Client(url)
    assert "secret" not in all_text_of(raised.value)


@pytest.mark.parametrize("url", ["htp://me:secret@127.0.0.1", "http://me:secret/more@127.0.0.1"])
@pytest.mark.parametrize("name", ["proxy", "all_proxy"])
def test_a_mistyped_proxy_is_named_without_its_password(monkeypatch, name, url):
    """Making a client sends nothing."""
    settings = {"proxy": url} if name == "proxy" else {}
    monkeypatch.setattr("os.environ", {} if settings else {name: url})
    with pytest.raises(errors.InvalidSettingError, match=f"^{name}: ") as raised:
        Client("http://lrn.invalid", **settings)
    assert "secret" not in all_text_of(raised.value)


def test_a_password_is_sent_but_is_in_no_log_or_error(call, caplog):
    def answer(handler, _):
        handler.reply(200, {}, b'{"sent": "%s"}' % handler.headers["Authorization"].encode())

    with serving(answer) as url, caplog.at_level(logging.DEBUG):
        reply = call(url.replace("//", "//me:secret%2F@"), "info")
    assert reply == {"sent": "Basic " + base64.b64encode(b"me:secret/").decode()}
    assert "HTTP Request: GET" in caplog.text
    assert "secret" not in caplog.text
    with pytest.raises(errors.ConnectionFailedError) as raised:
        call(f"http://me:secret@127.0.0.1:{free_port()}", "info", settings={"retries": 0})
    assert "secret" not in all_text_of(raised.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "http://me:secret@127.0.0.1"},
        {"url": "http://secret@127.0.0.1"},
        {"auth": ("me", "secret")},
        {"auth": httpx.BasicAuth("me", "secret")},
    ],
)
def test_a_key_that_a_password_would_replace_is_refused(settings):
    with pytest.raises(errors.InvalidSettingError, match=r"^api_key: .*password") as raised:
        Client(api_key="secret", **settings)
    assert "secret" not in all_text_of(raised.value)

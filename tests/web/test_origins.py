"""Which web pages may call. tests/peers/test_browser.py asks the same of a real browser."""

import asyncio
import re

import httpx
import pytest

from service.api import Settings, create_app
from tests import requests
from tests.requests import assert_problem, head, read_reply
from tests.samples import tensor

X = tensor((1, 3, 1, 1))
FOREIGN = "https://page.example"
LOOPBACK, NETWORK, UNIX = ("127.0.0.1", 8000), ("192.0.2.1", 8000), ("/run/lrn.sock", None)


def post(headers, arrives_at=LOOPBACK, **settings):
    app, request = create_app(Settings(backend="numpy", **settings)), requests.encode("flat", X)

    async def listening(scope, receive, send):
        await app(scope | {"server": arrives_at}, receive, send)

    async def call():
        transport = httpx.ASGITransport(listening)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as http:
            return await http.post(**request | {"headers": headers})

    try:
        return asyncio.run(call())
    finally:
        app.state.engine.close()


def test_every_post_from_another_site_is_refused(numpy_server):
    paths = numpy_server.http.get("/openapi.json").json()["paths"]
    operations = {path: each["post"] for path, each in paths.items() if "post" in each}
    assert len(operations) > 10
    for path, operation in operations.items():
        reply = numpy_server.http.post(re.sub(r"{\w+}", "a", path), headers={"Origin": FOREIGN})
        assert (reply.status_code, "--cors-origins" in reply.text) == (403, True), path
        assert "403" in operation["responses"], path


def test_the_refusal_comes_before_the_body(numpy_server):
    with numpy_server.connect() as connection:
        connection.sendall(head(X, Origin=FOREIGN))
        assert read_reply(connection)[0] == 403


@pytest.mark.parametrize(
    "origin",
    [
        FOREIGN,
        "null",
        "http://127.0.0.1:8001",
        "http://localhost:8000",
        "http://[",
        "127.0.0.1:8000",
    ],
)
def test_an_origin_that_is_not_the_host_is_refused(origin):
    for site in ({}, {"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}):
        assert_problem(post({"Origin": origin} | site), 403, "Origin", origin)
    assert_problem(post({"Origin": origin, "Host": ""}), 403)


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:8000", "[::1]:8000", "192.0.2.1"])
def test_the_servers_own_page_is_served(host):
    assert post({"Origin": f"http://{host}", "Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["lrn.example:8000", "127.0.0.1.example", "localhost.example"])
def test_on_this_machine_alone_a_name_may_have_been_rebound(host):
    page = {"Origin": f"http://{host}", "Host": host}
    for local in (LOOPBACK, ("::1", 8000), ("::ffff:127.0.0.1", 8000), UNIX, None):
        assert_problem(post(page, local), 403, "--cors-origins")
    assert post(page, NETWORK).status_code == 200
    assert post({"Host": host}).status_code == 200  # not a browser


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, {}),  # behind a proxy that has changed Host
        ({}, {"cors_origins": FOREIGN}),
        ({}, {"cors_origins": "*"}),
        ({"Authorization": "Bearer sesame"}, {"api_key": "sesame"}),
    ],
)
def test_what_lets_another_origin_in(headers, settings):
    assert post({"Origin": FOREIGN} | headers, **settings).status_code == 200

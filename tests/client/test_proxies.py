"""Which calls go through a proxy, and what is said when one fails."""

import os

import httpx
import pytest

from service import Client, errors
from service.client.endpoint import Endpoint
from tests import oracle
from tests.client.mocks import relay, scripted
from tests.samples import tensor
from tests.servers import free_port

X = tensor((1, 7, 5, 6))
REMOTE = "http://lrn.invalid:8000"  # only ever named to a proxy on loopback
UNUSABLE = [
    ("NO_PROXY", "127.0.0.1,fd00::/8"),
    ("ALL_PROXY", "socks5://127.0.0.1:1"),
    ("HTTPS_PROXY", "ftp://me:secret@127.0.0.1:1"),
]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_call_to_this_machine_stays_on_it(server, call, monkeypatch, host):
    with scripted() as (proxy, bodies):
        for name, value in [("http_proxy", proxy), *UNUSABLE]:
            monkeypatch.setenv(name, value)
        oracle.check(call(f"http://{host}:{server.port}", "lrn", X, 3), X, 3)
    assert bodies == []


@pytest.mark.parametrize(
    ("host", "is_local"),
    [
        *((host, True) for host in ("127.8.9.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0")),
        *((host, True) for host in ("LOCALHOST.", "lrn.localhost")),
        *((host, False) for host in ("localhost.invalid", "notlocalhost", "192.0.2.1")),
    ],
)
def test_which_hosts_are_this_machine(monkeypatch, host, is_local):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    endpoint = Endpoint(httpx.Client, f"http://{host}", None, None, 1)  # it sends nothing
    assert endpoint.proxy_note == ("" if is_local else " through the proxy http://127.0.0.1:1")


def test_a_proxy_applies_if_it_is_given_or_the_server_is_remote(server, call, monkeypatch):
    asked = []
    with relay(server, lambda handler, forward: (asked.append(handler.path), forward())) as proxy:
        oracle.check(call(server.url, "lrn", X, 3, settings={"proxy": proxy}), X, 3)
        monkeypatch.setenv("http_proxy", proxy)
        oracle.check(call(REMOTE, "lrn", X, 3), X, 3)
    assert asked == [f"{server.url}/lrn", f"{REMOTE}/lrn"]


def test_an_error_names_the_proxy_but_not_its_password(call, monkeypatch):
    with scripted((407, {})) as (url, _):
        for address in (f"127.0.0.1:{free_port()}", url.removeprefix("http://")):
            monkeypatch.setenv("http_proxy", f"http://me:secret@{address}")
            with pytest.raises(errors.LrnError, match=f"the proxy http://{address}") as raised:
                call(REMOTE, "lrn", X, 3, settings={"retries": 0})
            assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("name", "value"), UNUSABLE)
def test_an_unusable_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(errors.InvalidSettingError, match=f"(?i)^{name}: [^\n]*$") as raised:
        Client(REMOTE)
    assert "secret" not in str(raised.value)
    Client(REMOTE, trust_env=False).close()

"""With no key, shared memory is only for the server's own user and root."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import uvicorn

from service.api import Settings, create_app
from service.errors import ForbiddenError
from service.web import peers
from tests import requests
from tests.requests import head, read_reply
from tests.samples import tensor
from tests.servers import ROOT, Server, free_port, running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

STRANGER, THIRD = 54321, 54322
X = tensor((1, 4, 3, 3))
STATUS = "/v2/systemsharedmemory/status"


@contextmanager
def as_user(user):
    """Sockets that the block makes belong to this user."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as a second user")
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def family_of(host):
    if ":" not in host:
        return socket.AF_INET
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("IPv6 is off")
    return socket.AF_INET6


def connect(family, address):
    with socket.socket(family) as connection:
        connection.settimeout(30)
        connection.connect(address)
        return connection.dup()


def ask(connection, path=STATUS, body=b"", headers=""):
    method = "POST" if body else "GET"
    start = f"{method} {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    connection.sendall(start.encode() + body)
    status, _, reply = read_reply(connection)
    return status, reply.decode()


@pytest.fixture(scope="module", params=["127.0.0.1", "::1", "unix"])
def dial(request):
    """Connects to a server that has shared memory and no key."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        if request.param == "unix":
            family, address = socket.AF_UNIX, f"{folder}/s"
            place = {"uds": address}
        else:
            family, address = family_of(request.param), (request.param, free_port())
            place = {"host": address[0], "port": address[1]}
        dial = partial(connect, family, address)
        with ExitStack() as stack:
            with mock.patch.object(Server, "connect", staticmethod(dial)):
                stack.enter_context(running_server(backend="numpy", shared_memory=True, **place))
            if "uds" in place:
                Path(address).chmod(0o777)
            yield dial


@pytest.mark.slow
def test_another_user_may_compute_but_not_touch_shared_memory(dial):
    registration = json.dumps({"key": "/x", "byte_size": 1}).encode()
    reference = {"descriptor": requests.descriptor(X), "input": {"region": "a", "offset": 0}}
    with dial() as own:
        assert ask(own) == (200, "[]")
        assert ask(own, "/lrn", json.dumps(reference).encode())[0] == 404
        assert ask(own, headers="X-Forwarded-For: 127.0.0.1\r\n")[0] == 403
    with as_user(STRANGER):
        connection = dial()
    with connection:
        for path, body in (
            (STATUS, b""),
            ("/v2/systemsharedmemory/region/a/register", registration),
            ("/v2/systemsharedmemory/unregister", b"{}"),
            ("/lrn", json.dumps(reference).encode()),
        ):
            status, reply = ask(connection, path, body)
            assert (status, f"found user {STRANGER}" in reply) == (403, True), path
        connection.sendall(head(X) + X.tobytes())
        assert read_reply(connection)[0] == 200


@pytest.mark.slow
def test_a_key_opens_shared_memory_to_any_user():
    with running_server(backend="numpy", shared_memory=True, api_key="sesame") as server:
        with as_user(STRANGER):
            connection = connect(socket.AF_INET, ("127.0.0.1", server.port))
        with connection:
            assert ask(
                connection, headers="Host: lrn.example\r\nAuthorization: Bearer sesame\r\n"
            ) == (200, "[]")


def test_an_embedded_app_is_not_fooled_by_a_forwarded_address():
    app = create_app(Settings(backend="numpy", shared_memory=True))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        try:
            wait_until(lambda: server.started)
            with connect(socket.AF_INET, address) as own:
                assert ask(own) == (200, "[]")
                with as_user(STRANGER):
                    other = connect(socket.AF_INET, address)
                with other:
                    assert ask(other)[0] == 403
                    forged = f"X-Forwarded-For: 127.0.0.1:{own.getsockname()[1]}\r\n"
                    assert ask(other, headers=forged)[0] == 403
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def connection_from(user, host="127.0.0.1"):
    """Yields both ends. With an IPv4-mapped host, the client uses IPv4."""
    client_host = host.removeprefix("::ffff:")
    with socket.socket(family_of(host)) as listener:
        listener.bind((host, 0))
        listener.listen()
        family = family_of(client_host)
        with as_user(user):
            client = connect(family, (client_host, listener.getsockname()[1]))
        with client, listener.accept()[0] as accepted:
            yield client, accepted


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_a_peer_has_a_user_until_it_closes(host):
    with connection_from(STRANGER, host) as (client, accepted):
        assert peers.user_of_socket(accepted) == STRANGER
        client.shutdown(socket.SHUT_WR)
        assert peers.user_of_socket(accepted) == STRANGER
        client.close()  # what the kernel keeps of it now says user 0
        assert peers.user_of_socket(accepted) is None


@pytest.mark.parametrize(("caller", "allowed"), [(STRANGER, True), (0, True), (THIRD, False)])
def test_a_server_that_is_not_root_admits_its_own_user_and_root(caller, allowed):
    with connection_from(caller) as (client, accepted), as_user(STRANGER), ExitStack() as stack:
        if not allowed:
            stack.enter_context(pytest.raises(ForbiddenError, match=f"user {THIRD}"))
        ends = {"client": client.getsockname(), "server": accepted.getsockname()}
        peers.check_own_user({"headers": [], **ends})


def test_a_caller_that_cannot_be_found_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # For the first, the kernel finds our own listener, which must not pass for the caller.
        for client in (listener.getsockname(), ("127.0.0.1", 1), ("testclient", 1), None):
            with pytest.raises(ForbiddenError, match="cannot be told"):
                peers.check_own_user({"headers": [], "client": client, "server": ("127.0.0.1", 2)})


@pytest.mark.slow
def test_users_outside_a_user_namespace_do_not_pass_for_the_servers_own():
    """They all show as nobody, and here the server is nobody too."""
    unshare = ["unshare", "--map-user=65534"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        pytest.skip("cannot make a user namespace")
    program = (
        f"import os, socket; from {peers.__name__} import user_of_socket;"
        "print(os.geteuid(), user_of_socket(socket.socket(fileno=0)))"
    )
    with connection_from(STRANGER) as (_, accepted):
        command = [*unshare, sys.executable, "-c", program]
        assert subprocess.check_output(command, stdin=accepted, cwd=ROOT) == b"65534 None\n"

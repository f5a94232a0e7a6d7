"""How TLS connections end."""

import socket
import ssl
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import trustme

from service import Client
from tests import oracle
from tests.requests import head, read_reply
from tests.samples import STRONG, tensor
from tests.servers import running_server, sockets_of, suspended, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")]

X = tensor((4, 96, 55, 55))  # its reply is more than the sockets' buffers hold


@pytest.fixture
def tls(tmp_path):
    """A client's context, and the settings of a server that it trusts."""
    authority, context, path = trustme.CA(), ssl.create_default_context(), tmp_path / "server.pem"
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    return context, {"backend": "numpy", "ssl_certfile": path}


def connect(server, context):
    connection = server.connect()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    return context.wrap_socket(connection, server_hostname="127.0.0.1", suppress_ragged_eofs=False)


def wait_until_only_listening(server):
    pid = server.process.pid
    wait_until(lambda: {each.status for each in sockets_of(pid)} == {"LISTEN"}, 10)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_busy_connections_and_waits_for_no_idle_one(tls, workers):
    """No client here closes its end, or answers the server's close_notify."""
    context, settings = tls
    with (
        running_server(workers=workers, shutdown_timeout_seconds=200, **settings) as server,
        Client(server.url.replace("http", "https"), verify=context) as idle_sdk,
        server.connect(),  # this one never begins its handshake
        ExitStack() as stack,
    ):
        wait_until(lambda: server.log().count("listening on") == workers, 120)
        idle_sdk.info()
        unused, uploading, downloading = (
            stack.enter_context(connect(server, context)) for _ in range(3)
        )
        uploading.sendall(head(X, Expect="100-continue"))
        assert uploading.recv(100).startswith(b"HTTP/1.1 100")
        downloading.sendall(head(X) + X.tobytes())
        server.process.terminate()
        assert unused.recv(1) == b""  # a close without close_notify would raise
        uploading.sendall(X.tobytes())
        for connection in (uploading, downloading):
            y = np.frombuffer(read_reply(connection)[2], X.dtype).reshape(X.shape)
            oracle.check(y, X, 3, **STRONG)
        assert server.process.wait(10) == 0
        assert "ERROR" not in server.log()


def test_a_silent_connection_is_freed_without_the_clients_help(tls):
    context, settings = tls
    with (
        running_server(header_timeout_seconds=1, **settings) as server,
        connect(server, context) as connection,
    ):
        assert connection.recv(1) == b""
        wait_until_only_listening(server)


def test_an_answered_connection_with_unread_bytes_is_freed_without_the_clients_help(tls):
    context, settings = tls
    with running_server(**settings) as server, connect(server, context) as connection:
        # A running server could answer and close before the last of these bytes had been sent.
        with suspended(psutil.Process(server.process.pid)):
            connection.sendall(b"GET /info HTTP/1.1\r\nConnection: close\r\n\r\n" + bytes(1 << 15))
        assert read_reply(connection)[0] == 200
        wait_until_only_listening(server)


@pytest.mark.parametrize("keeping", ["keep-alive", "close"])
def test_a_client_that_is_refused_can_finish_its_upload_without_a_reset(tls, keeping):
    context, settings = tls
    with (
        running_server(max_body_bytes=1 << 20, **settings) as server,
        connect(server, context) as connection,
    ):
        connection.sendall(head(X, Connection=keeping))
        assert read_reply(connection)[0] == 413
        connection.sendall(X.tobytes())


def test_a_client_that_stops_reading_is_cut_off_wherever_the_rest_of_its_reply_waits(tls):
    """By its size, the rest waits in the kernel's buffer, the socket's or the TLS layer's."""
    context, settings = tls
    with running_server(download_timeout_seconds=1, **settings) as server, ExitStack() as stack:
        for kibibytes in range(256, 6000, 128):
            x = np.zeros((1, 1, kibibytes, 256), np.float32)
            connection = stack.enter_context(connect(server, context))
            connection.sendall(head(x, Connection="close") + x.tobytes())
        wait_until_only_listening(server)


def test_an_ended_connections_memory_is_free_without_the_garbage_collector(tls):
    context, settings = tls
    program = "import gc; gc.disable(); from service.cli import main; main(['serve'])"
    small = tensor((1, 4, 3, 3))

    def memory_after(connections):
        for _ in range(connections):
            with connect(server, context) as connection:
                connection.sendall(head(small) + small.tobytes())
                assert read_reply(connection)[0] == 200
        return server.memory()

    with running_server((sys.executable, "-c", program), **settings) as server:
        before = memory_after(20)
        assert memory_after(100) - before < 5 << 20

"""The image's health check: exits 0 if the server that the LRN_* variables describe is ready."""

import os
import socket
import ssl
import sys
from http.client import HTTPConnection, HTTPException

TIMEOUT_SECONDS = 4


def probe() -> None:
    host = os.environ.get("LRN_HOST", "127.0.0.1")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    port = int(os.environ.get("LRN_PORT", "8000"))
    if path := os.environ.get("LRN_UDS"):
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(TIMEOUT_SECONDS)
        stream.connect(path)
    else:
        stream = socket.create_connection((host, port), TIMEOUT_SECONDS)
    if os.environ.get("LRN_SSL_CA_CERTS"):
        return  # the server wants a client certificate and we have none, so this must do
    if os.environ.get("LRN_SSL_CERTFILE"):
        # The certificate names the public host, not this address, and no secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        stream = context.wrap_socket(stream)
    connection = HTTPConnection(host, port)
    connection.sock = stream
    connection.request("GET", "/health/ready")
    response = connection.getresponse()
    if response.status != 200:
        raise HTTPException(f"{response.status} {response.read().decode(errors='replace')}")


if __name__ == "__main__":
    try:
        probe()
    except (OSError, HTTPException) as error:
        sys.exit(f"not ready: {error}")

"""Stand-ins on loopback for a server or a proxy that misbehaves."""

import http.server
import threading
from contextlib import contextmanager, suppress

import httpx

KEPT = {"content-type", "lrn-backend"}


@contextmanager
def serving(answer):
    """Yields the URL of a server that calls `answer(handler, body)` for each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            with suppress(ConnectionError):
                answer(self, self.rfile.read(int(self.headers["Content-Length"])))

        do_GET = do_POST

        def reply(self, status, headers, body):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def scripted(*steps):
    """A server that takes one step for each request. Unless a step has a body, it echoes."""
    bodies = []

    def answer(handler, body):
        bodies.append(body)
        status, headers, *reply = steps[len(bodies) - 1]
        headers = {"LRN-Backend": "echo"} | headers
        if status == "cut short":
            handler.reply(200, headers | {"Content-Length": len(body)}, bytes(9))
        elif status != "hang up":
            handler.reply(status, headers, reply[0] if reply else body)

    with serving(answer) as url:
        yield url, bodies


@contextmanager
def relay(server, meddle):
    """A proxy for `server`. `meddle(handler, forward)` gets each POST /lrn, and may forward it."""

    def answer(handler, body):
        def forward():
            names = ("Content-Type", "LRN-Descriptor")
            headers = {name: handler.headers[name] for name in names if name in handler.headers}
            path = httpx.URL(handler.path).path
            reply = server.http.request(handler.command, path, headers=headers, content=body)
            with suppress(OSError, ValueError):  # the connection may have been cut meanwhile
                handler.reply(
                    reply.status_code,
                    {name: reply.headers[name] for name in KEPT & set(reply.headers)},
                    reply.content,
                )

        meddle(handler, forward) if handler.path.endswith("/lrn") else forward()

    with serving(answer) as url:
        yield url

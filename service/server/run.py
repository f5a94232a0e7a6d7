"""Runs the app under uvicorn."""

import gc
import signal
import ssl
import sys
from types import FrameType

import uvicorn
from starlette.types import Receive, Scope, Send

from service.api import create_app
from service.server import connection, logs
from service.server.engine import Engine
from service.server.settings import Settings

# Longer than the idle time of common proxies and load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self.engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again, so a clean stop exits with 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self.engine.draining = True


def serve(settings: Settings) -> None:
    # As a container's first process we would otherwise ignore SIGTERM while warming up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logs.configure(settings)
    app = create_app(settings)
    direct_posts = app.state.direct_posts

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        handler = direct_posts.get(scope["path"], app) if scope.get("method") == "POST" else app
        await handler(scope, receive, send)

    password = settings.ssl_keyfile_password
    config = uvicorn.Config(
        dispatch,
        host=settings.host,
        port=settings.port,
        http=connection.with_deadlines(
            settings.header_timeout_seconds, settings.download_timeout_seconds
        ),
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=settings.shutdown_timeout_seconds,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=password.get_secret_value() if password else None,
        ssl_ca_certs=str(settings.ssl_ca_certs) if settings.ssl_ca_certs else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise OSError(f"the TLS certificate, key or authorities cannot be used: {error}") from None
    # The compilers leave many objects, which every full collection would walk while requests wait.
    gc.collect()
    gc.freeze()
    try:
        _Server(config, app.state.engine).run()
    except SystemExit as stop:  # uvicorn has logged why; its own code means something else here
        sys.exit(1 if stop.code else 0)

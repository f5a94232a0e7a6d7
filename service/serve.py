"""Runs the app under uvicorn."""

import gc
import logging
import os
import signal
import ssl
from functools import partial
from typing import Any, NoReturn

import prometheus_client
import uvicorn
from fastapi import FastAPI

from service.api import app_around
from service.core import logs
from service.core.engine import Engine
from service.core.settings import Settings
from service.machine import raise_file_limit
from service.web.connection_limits import ConnectionLimits
from service.web.uvicorn_protocol import BufferedHttpProtocol

# Longer than the idle time of common proxies and load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(settings: Settings) -> None:
    # uvicorn raises the signal again once it has shut down, and that ends the process here.
    for number in _STOP_SIGNALS:
        signal.signal(number, _exit_now)
    logs.configure(settings)
    try:
        uvicorn.Server(_config(settings)).run()
    except ssl.SSLError as error:
        raise OSError(f"the TLS certificate, key or authorities cannot be used: {error}") from None
    except SystemExit as stop:  # uvicorn has logged why, and its code means something else here
        _exit_now(code=1 if stop.code else 0)


def _exit_now(*_: object, code: int = 0) -> NoReturn:
    """An ordinary exit would wait for any kernel that is still running in a thread."""
    logging.shutdown()
    os._exit(code)


def _config(settings: Settings) -> uvicorn.Config:
    # Some descriptors must stay free for temporary files, and for accepting one more connection.
    connections = min(settings.max_connections, raise_file_limit() * 3 // 4)
    protocol: Any = partial(BufferedHttpProtocol, ConnectionLimits(settings, connections))
    password = settings.ssl_keyfile_password
    return uvicorn.Config(
        partial(_make_app, settings),
        factory=True,
        host=settings.host,
        port=settings.port,
        http=protocol,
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


def _make_app(settings: Settings) -> FastAPI:
    """uvicorn calls this after it has taken over the signals, and before it opens the port."""
    start_shutdown: Any = signal.getsignal(signal.SIGTERM)
    for number in _STOP_SIGNALS:
        signal.signal(number, _exit_now)  # there is nothing to drain yet
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    engine = Engine(settings)
    if settings.backend != "auto":  # a named back end never leaves a request to NumPy
        engine.warm_up()
    app = app_around(engine)

    def drain(*arguments: Any) -> None:
        engine.draining = True
        start_shutdown(*arguments)

    for number in _STOP_SIGNALS:
        signal.signal(number, drain)
    gc.freeze()  # or each full collection would walk every imported object while requests wait
    return app

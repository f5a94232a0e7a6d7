"""Runs the app under uvicorn, in this process or in several workers."""

import gc
import logging
import os
import signal
import socket
import ssl
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import prometheus_client
import uvicorn
from fastapi import FastAPI

from service import supervisor
from service.api import app_around
from service.core import logs
from service.core.engine import Engine
from service.core.settings import Settings
from service.core.workers import ALONE, WorkerGroup
from service.errors import BackendUnavailableError
from service.machine import raise_file_limit
from service.web.burst_server import BurstServer
from service.web.connections.limits import ConnectionLimits
from service.web.connections.uvicorn_protocol import BufferedHttpProtocol

# Longer than the idle time of common proxies and load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_at_exit = ExitStack()


def serve(settings: Settings) -> None:
    # uvicorn raises the signal again once it has shut down, and that ends the process here.
    _on_stop(_exit_now)
    logs.configure(settings)
    try:
        with _at_exit:
            _run(settings)
    except ssl.SSLError as error:
        raise OSError(f"the TLS certificate, key or authorities cannot be used: {error}") from None
    except SystemExit as stop:  # uvicorn has logged why, and its code means something else here
        _exit_now(code=1 if stop.code else 0)


def _run(settings: Settings) -> None:
    if settings.workers == 1:
        config = _config(settings, ALONE)
        BurstServer(config).run([_bind(config)] if config.uds else None)
    else:
        config = _config(settings, _at_exit.enter_context(supervisor.group(settings.workers)))
        _check_tls(config)
        supervisor.run(config, _bind(config))


def _check_tls(config: uvicorn.Config) -> None:
    """Or each worker would fail on a bad file, and be replaced for ever."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if config.ssl_certfile:
        password = config.ssl_keyfile_password or ""
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password)
    if config.ssl_ca_certs:
        context.load_verify_locations(config.ssl_ca_certs)


def _bind(config: uvicorn.Config) -> socket.socket:
    if not config.uds:
        return config.bind_socket()
    path = Path(config.uds)
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        try:
            probe.connect(config.uds)
        except ConnectionRefusedError:
            if path.is_socket():  # left by a server that was killed
                path.unlink()
    listener = config.bind_socket()
    _at_exit.callback(path.unlink, missing_ok=True)
    return listener


def _on_stop(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _exit_now(*_: object, code: int = 0) -> NoReturn:
    """An ordinary exit would wait for any kernel that is still running in a thread."""
    _at_exit.close()
    logging.shutdown()
    os._exit(code)


def _config(settings: Settings, workers: WorkerGroup) -> uvicorn.Config:
    # Some descriptors must stay free for temporary files, and for accepting one more connection.
    connections = min(settings.max_connections, raise_file_limit() * 3 // 4)
    protocol: Any = partial(BufferedHttpProtocol, ConnectionLimits(settings, connections))
    password = settings.ssl_keyfile_password
    return uvicorn.Config(
        partial(_make_app, settings, workers),
        factory=True,
        host=settings.host,
        port=settings.port,
        uds=str(settings.uds) if settings.uds else None,
        workers=settings.workers,
        http=protocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=settings.shutdown_timeout_seconds,
        timeout_worker_healthcheck=supervisor.HUNG_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=password.get_secret_value() if password else None,
        ssl_ca_certs=str(settings.ssl_ca_certs) if settings.ssl_ca_certs else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
    )


def _make_app(settings: Settings, workers: WorkerGroup) -> FastAPI:
    """uvicorn calls this after it has taken over the signals, and before it opens the port."""
    start_shutdown: Any = signal.getsignal(signal.SIGTERM)
    _on_stop(_exit_now)  # there is nothing to drain yet
    prometheus_client.disable_created_metrics()
    logs.configure(settings)
    engine = Engine(settings, workers)
    is_worker = workers.size > 1
    if is_worker:
        supervisor.watch(engine)
    # A named back end never leaves a request to NumPy, and neither does a server that is ready.
    if settings.backend != "auto" or (is_worker and workers.all_warm()):
        try:
            engine.warm_up()
        except BackendUnavailableError as error:
            if not is_worker:
                raise
            supervisor.fail_to_start(error)
    app = app_around(engine)

    def drain(*arguments: Any) -> None:
        engine.draining = True
        start_shutdown(*arguments)

    _on_stop(drain)
    gc.freeze()  # or each full collection would walk every imported object while requests wait
    return app

"""Runs the app under uvicorn, in this process or in several workers, and decides when to exit."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NoReturn

import uvicorn

from service.api import app_for_engine
from service.core import logs
from service.core.engine import Engine
from service.core.metrics_page import worker_metrics
from service.core.settings import Settings
from service.core.workers import WorkerGroup
from service.errors import LrnError
from service.machine import raise_file_limit
from service.server.connections.limits import ConnectionLimits
from service.server.connections.listeners import bound_sockets, url_of
from service.server.connections.uvicorn_protocol import BufferedHttpProtocol
from service.server.supervisor import STARTUP_FAILURE, Supervisor

# This outlasts the idle timeout of common proxies, so they never reuse a connection that we closed.
_KEEP_ALIVE_SECONDS = 75
# A connection stays with one worker. Ending it now and then lets an idle worker take the client.
_WORKER_CONNECTION_SECONDS = 5
# uvloop accepts only one connection from each listening socket in each pass of its loop. Duplicates
# let it accept more, so a health probe does not wait long behind a burst. Windows has no uvloop.
_LISTENER_COPIES = 0 if sys.platform == "win32" else 15
_WATCH_SECONDS = 0.25
_EXIT_GRACE_SECONDS = 1  # time after the shutdown timeout to cut requests off and log them

_logger = logging.getLogger("lrn")
_at_exit = ExitStack()


def serve(settings: Settings) -> NoReturn:
    """Serve until a signal comes or the back end fails for good, and then end the process."""
    _on_signals(lambda: _exit_now(0))  # there is nothing to drain yet
    logs.configure(settings)
    logs.announce(settings)
    raise_file_limit()
    with _at_exit:
        listeners = _at_exit.enter_context(bound_sockets(settings))
        if settings.workers == 1:
            _Server(settings, WorkerGroup()).start(listeners)
        supervisor = Supervisor(settings.workers, partial(_worker_main, settings, listeners))
        _on_signals(supervisor.stop, "SIGHUP", "SIGQUIT")
        try:
            status = supervisor.run()
        finally:
            for listener in listeners:  # otherwise new clients would connect and get no answer
                listener.close()
            supervisor.drain(_seconds_to_stop(settings))
    _exit_now(status)


def _worker_main(settings: Settings, listeners: list[socket.socket], parent: Connection) -> None:
    """A worker's main function."""
    _on_signals(lambda: _exit_now(0))
    logs.configure(settings)
    try:
        _Server(settings, WorkerGroup(settings.workers, parent)).start(listeners)
    except (LrnError, OSError) as error:
        _logger.error("%s", error)
    except Exception:
        _logger.exception("a worker could not start")
    _exit_now(STARTUP_FAILURE)


class _Server(uvicorn.Server):
    """One process's server. A separate thread decides when to exit, since the loop may hang."""

    def __init__(self, settings: Settings, workers: WorkerGroup) -> None:
        self._engine = Engine(settings, workers)
        super().__init__(_config(self._engine))
        self._loop: asyncio.AbstractEventLoop | None = None
        self._responsive = True

    def start(self, listeners: list[socket.socket]) -> NoReturn:
        engine, workers = self._engine, self._engine.workers
        threading.Thread(target=self._watch, name="lrn-watch", daemon=True).start()
        # Under `auto`, NumPy serves while the back end warms up. Warm up first if the user named a
        # back end, or if this worker is a replacement in a server that already reports ready.
        if engine.settings.backend != "auto" or (workers.size > 1 and workers.all_warm()):
            engine.warm_up()
        gc.freeze()  # otherwise requests wait while the collector scans every imported module
        self.run(listeners)
        raise OSError("the server stopped before it had started")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        for each in sockets:
            # `dup` applies this object's blocking mode to the socket, which other workers share.
            each.setblocking(False)
        copies = [each.dup() for each in sockets for _ in range(_LISTENER_COPIES)]
        await super().startup(sockets + copies)
        self._loop = asyncio.get_running_loop()
        for each in sockets:
            _logger.info("listening on %s", url_of(each, self.config.is_ssl))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._engine.draining = True
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._exit()

    def _watch(self) -> None:
        """Stop the server if its back end has failed or its parent asks, and exit on time."""
        engine, deadline = self._engine, None
        while deadline is None or time.monotonic() < deadline:
            if failed := engine.failure:
                self.config.timeout_lame_duck = 0  # skip the drain: every request would be refused
            if self._heartbeat() or failed:
                engine.draining = self.should_exit = True
            if self.should_exit and self._loop is None:
                self._exit()
            if self.should_exit and deadline is None:
                deadline = time.monotonic() + _seconds_to_stop(engine.settings)
            time.sleep(_WATCH_SECONDS)
        _logger.error("the server did not stop in time; exiting now")
        self._exit()

    def _heartbeat(self) -> bool:
        """Tell the supervisor whether the event loop has run lately, and return whether to stop."""
        workers = self._engine.workers
        if workers.size == 1:
            return False
        responsive = self._responsive
        if self._loop and responsive:
            self._responsive = False
            self._loop.call_soon_threadsafe(setattr, self, "_responsive", True)
        return workers.heartbeat(responsive, partial(worker_metrics, self._engine))

    def _exit(self) -> NoReturn:
        self._heartbeat()  # this gives the parent our final metrics
        _exit_now(1 if self._engine.failure else 0)


def _config(engine: Engine) -> uvicorn.Config:
    settings = engine.settings
    protocol: Any = partial(BufferedHttpProtocol, ConnectionLimits(settings), engine.request_log)
    config = uvicorn.Config(
        app_for_engine(engine),
        workers=settings.workers,
        http=protocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        limit_connection_max_age=_WORKER_CONNECTION_SECONDS if settings.workers > 1 else None,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=settings.shutdown_timeout_seconds,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=_key_password(settings),
        ssl_ca_certs=str(settings.ssl_ca_certs) if settings.ssl_ca_certs else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
    )
    try:
        config.load()  # now, so that a bad file is reported before any kernel compiles
    except OSError as error:
        raise OSError(f"the TLS certificate, key or authorities cannot be used: {error}") from None
    return config


def _key_password(settings: Settings) -> str | None:
    if settings.ssl_keyfile_password:
        return settings.ssl_keyfile_password.get_secret_value()
    # With no password, OpenSSL prompts on the terminal, and several workers would hang there.
    # A wrong password makes them fail instead. An empty one would not do, as uvicorn ignores it.
    return "unset" if settings.workers > 1 else None


def _seconds_to_stop(settings: Settings) -> float:
    return settings.drain_seconds + settings.shutdown_timeout_seconds + _EXIT_GRACE_SECONDS


def _on_signals(action: Callable[[], None], *more: str) -> None:
    """Call `action` on each signal that asks for a stop. SIGBREAK is Windows' Ctrl-Break."""
    for name in ("SIGINT", "SIGTERM", "SIGBREAK", *more):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: action())


def _exit_now(status: int) -> NoReturn:
    """End the process. An ordinary exit would wait for any kernel that still runs in a thread."""
    try:
        _at_exit.close()
    finally:
        os._exit(status)

"""Several workers under uvicorn's supervisor, which replaces any that dies or hangs."""

import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

import uvicorn
from uvicorn.supervisors import Multiprocess

from service.core.engine import Engine
from service.core.workers import WorkerGroup
from service.errors import LrnError

# A worker must finish its imports within this time, on cores that it shares with the others.
HUNG_SECONDS = 30
_STARTUP_FAILURE = 3  # the exit code after which uvicorn stops, instead of trying again

_logger = logging.getLogger("lrn")


@contextmanager
def group(size: int) -> Iterator[WorkerGroup]:
    with TemporaryDirectory(prefix="lrn-", ignore_cleanup_errors=True) as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # workers read it as they import
        yield WorkerGroup(size, Path(folder))


def run(config: uvicorn.Config, listener: socket.socket) -> None:
    """Returns once every worker has drained."""
    supervisor = Multiprocess(config, [listener])
    # uvicorn would change the count of workers on these, but the budgets are shared out already.
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))

    def close_listener() -> None:
        """Or the system would keep accepting connections after the workers have stopped."""
        supervisor.should_exit.wait()
        listener.close()

    threading.Thread(target=close_listener, daemon=True).start()
    supervisor.run()
    if any(worker.exitcode == _STARTUP_FAILURE for worker in supervisor.processes):
        sys.exit(1)


def watch(engine: Engine) -> None:
    """In a worker: exit when the parent has gone, or so as to be replaced after a fatal error."""
    parent = multiprocessing.parent_process()
    assert parent
    engine.workers.join()

    def wait() -> None:
        while parent.is_alive() and not engine.failure:
            parent.join(0.2)
        if not parent.is_alive():
            shutil.rmtree(str(engine.workers.folder), ignore_errors=True)
        os._exit(1)

    threading.Thread(target=wait, name="lrn-watch", daemon=True).start()


def fail_to_start(error: LrnError) -> NoReturn:
    _logger.error("%s", error.detail)
    os._exit(_STARTUP_FAILURE)

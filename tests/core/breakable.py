"""`lrn serve`, with routes by which a test hangs or fails the process that answers them."""

import os
import sys
import time

from fastapi import Request

from service.cli import main
from service.errors import BackendUnavailableError
from service.server import supervisor
from service.web.exchange import engine_of
from service.web.ops import router

BREAKABLE = (sys.executable, "-m", __spec__.name)


async def hang():
    print(f"hanging in {os.getpid()}", flush=True)
    time.sleep(600)


async def fail(http: Request):
    engine_of(http).fail(BackendUnavailableError("the device is lost"))


async def agree(http: Request):
    return engine_of(http).workers.agree("test", os.getpid())


async def lock(http: Request):
    """Take a lock of the workers, and keep it."""
    http.app.state.lock = engine_of(http).workers.lock("test")
    http.app.state.lock.__enter__()


if __name__ == "__mp_main__" and "CRASH_AT_START" in os.environ:
    os._exit(139)  # the status that a shell gives a segmentation fault
if __name__ in ("__main__", "__mp_main__"):  # the second is a worker
    for route in (hang, fail, agree, lock):
        router.add_api_route(f"/{route.__name__}", route)
if __name__ == "__main__":
    supervisor.HUNG_SECONDS = float(os.environ.get("HUNG_SECONDS", supervisor.HUNG_SECONDS))
    sys.exit(main(["serve", *sys.argv[1:]]))

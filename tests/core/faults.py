"""`lrn serve`, with ways for a test to hold its threads or to break its GPU."""

import os
import signal
import sys
import time
from pathlib import Path

from service.cli import main
from service.core.jobs import Job

FAULTY = (sys.executable, "-m", __spec__.name)


def hold_threads(folder):
    """Each computation leaves a file, then waits until the file `go` exists."""
    run = Job.run

    def held(job, *operands):
        (folder / f"started-{time.monotonic_ns()}").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
        if (folder / "fail").exists():
            raise RuntimeError("a bug")
        return run(job, *operands)

    Job.run = held


def spoil_the_context(*_):
    import cupy

    source = 'extern "C" __global__ void wild(long long address) { *(int*)address = 1; }'
    cupy.RawKernel(source, "wild")((1,), (1,), (cupy.int64(64),))


if __name__ in ("__main__", "__mp_main__"):  # the second is a worker
    if "LRN_TEST_HOLD" in os.environ:
        hold_threads(Path(os.environ["LRN_TEST_HOLD"]))
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, spoil_the_context)
if __name__ == "__main__":
    sys.exit(main(["serve"]))

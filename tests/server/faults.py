"""`lrn serve`, with ways for a test to hold its workers or to break its GPU."""

import os
import signal
import sys
import time
from pathlib import Path

from service.cli import main
from service.core.engine import Engine


def hold_workers(folder):
    """Each computation leaves a file, then waits until the file `go` exists."""
    compute = Engine.compute

    def held(engine, job, *operands):
        (folder / f"started-{time.monotonic_ns()}").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
        if (folder / "fail").exists():
            raise RuntimeError("a bug")
        return compute(engine, job, *operands)

    Engine.compute = held


def spoil_the_context(*_):
    import cupy

    source = 'extern "C" __global__ void wild(long long address) { *(int*)address = 1; }'
    cupy.RawKernel(source, "wild")((1,), (1,), (cupy.int64(64),))


if __name__ == "__main__":
    if "LRN_TEST_HOLD" in os.environ:
        hold_workers(Path(os.environ["LRN_TEST_HOLD"]))
    signal.signal(signal.SIGUSR1, spoil_the_context)
    sys.exit(main(["serve"]))

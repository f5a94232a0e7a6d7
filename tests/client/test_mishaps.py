"""Every mishap at once, against a server that keeps restarting.

MISHAP_CALLS=100000 makes a long run of it, and MISHAP_SEED picks other mishaps. pytest's -s shows
the counts.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import count

import psutil
import pytest

from tests.client.mishaps import MAX_TENSOR_BYTES, WAYS
from tests.regions import FOLDER
from tests.servers import ROOT, free_port, running_server, wait_until

CALLS = int(os.environ.get("MISHAP_CALLS", "2000"))
SEED = os.environ.get("MISHAP_SEED", "1")


def ownerless_files():
    """Tests that run beside this one have files too, but their processes still map them."""
    files = set(map(str, FOLDER.glob("*lrn-*")))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            files -= {each.path for each in process.memory_maps()}
    return files


def serve_for_a_while(server, caller, requests):
    """Returns whether the caller has finished."""
    while caller.poll() is None and server.metric("lrn_requests_total") < requests:
        time.sleep(0.2)
    return caller.poll() is not None


def check_nothing_is_left(server, before):
    wait_until(lambda: not server.http.get("/v2/systemsharedmemory/status").json(), 10)
    wait_until(lambda: ownerless_files() <= before, 10)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and shared memory")
@pytest.mark.timeout(150 + CALLS // 20)
def test_mishaps(tmp_path):
    port, before = free_port(), ownerless_files()
    settings = {"backend": "numpy", "shared_memory": True, "max_tensor_bytes": MAX_TENSOR_BYTES}
    command = [sys.executable, "-m", "tests.client.mishaps", f"http://127.0.0.1:{port}", SEED]
    caller, output = None, tmp_path / "output"
    try:
        for restarts in count():
            with running_server(port=port, **settings) as server, output.open("a") as file:
                caller = caller or subprocess.Popen(
                    [*command, str(CALLS)], cwd=ROOT, stdout=file, start_new_session=True
                )
                # The first restarts come early, so that even a quick run has one of each kind.
                if serve_for_a_while(server, caller, 500 if restarts < 2 else 10_000):
                    faults = [line for line in output.read_text().splitlines() if line[:1] != "{"]
                    assert (caller.returncode, Counter(faults)) == (0, {})
                    check_nothing_is_left(server, before)
                    break
                if restarts % 2 == 0:  # the other times, the server gets SIGTERM
                    server.process.kill()
    finally:
        if caller and caller.poll() is None:
            os.killpg(caller.pid, signal.SIGKILL)
            caller.wait()
    lines = output.read_text().splitlines()
    counts = sum((Counter(json.loads(line)) for line in lines), Counter(restarts=restarts))
    print(dict(sorted(counts.items())))
    assert counts["calls"] >= CALLS
    assert sum(counts[f"right {way}"] for way in set(WAYS)) > CALLS / 3
    for name in ("KeyboardInterrupt", "pairs of interrupts", "TimeoutError", "restarts"):
        assert counts[name], name

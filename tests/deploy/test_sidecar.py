"""The example caller, beside a server with the sidecar's settings."""

import subprocess
import sys

import pytest

from tests.servers import ROOT, clean_environment, running_server


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
def test_the_caller_reaches_its_sidecar_and_stops_on_sigterm(tmp_path):
    path = tmp_path / "lrn.sock"
    command = [sys.executable, "-m", "deploy.sidecar.caller"]
    with (
        running_server(backend="numpy", shared_memory=True, uds=path),
        subprocess.Popen(
            command, cwd=ROOT, env=clean_environment(uds=path), stdout=subprocess.PIPE, text=True
        ) as caller,
    ):
        line = caller.stdout.readline()
        caller.terminate()
    assert caller.returncode == 0  # its own handler ran, as a container's first process needs
    assert line.startswith("numpy: the spread changed by a factor of 0.999")

"""Real `lrn serve` processes on loopback, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parent.parent
LRN = (sys.executable, "-m", "service")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LRN_")}
    return inherited | {f"LRN_{name.upper()}": str(value) for name, value in settings.items()}


def error_in_new_process(line):
    """The one line of error with which a command fails.

    A test of a memory limit needs this, since a fork can also use all that the tests have freed.
    """
    run = subprocess.run([*LRN, *line.split()], capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
    return run.stderr


def sockets_of(pid=None, kind="inet"):
    """KServe, of the extra `peers`, needs psutil 5, where the method has another name."""
    process = psutil.Process(pid)
    return (process.net_connections if psutil.version_info >= (6,) else process.connections)(kind)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@contextmanager
def suspended(*processes):
    with ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


@contextmanager
def repeating(action):
    """Run `action` again and again beside the block, and collect what it returns."""
    results, stop = [], threading.Event()

    def loop():
        results.append(action())
        while not stop.wait(0.02):
            results.append(action())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(loop)
        try:
            yield results
        finally:
            stop.set()
        future.result()


class Server:
    def __init__(self, process, port, log, uds=None):
        self.process, self.port, self._log, self._uds = process, port, log, uds and str(uds)
        self.url = f"http://127.0.0.1:{port}"
        transport = httpx.HTTPTransport(uds=self._uds)
        self.http = httpx.Client(base_url=self.url, timeout=60, transport=transport)

    def log(self):
        return self._log.read_text()

    def connect(self):
        if self._uds:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self._uds)
                return connection.dup()
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def memory(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def wait_until_idle(self):
        wait_until(lambda: self.metric("lrn_budget_used_bytes") == 0)

    def wait_until_compiled(self, workers=1):
        wait_until(lambda: self.log().count("the common kernels are all compiled") == workers, 240)

    def is_ready(self):
        """A peer that has no such route counts as ready."""
        return self.http.get("/health/ready").status_code != 503

    def is_listening(self):
        assert self.process.poll() is None, self.log()
        try:
            self.connect().close()
        except OSError:
            return False
        return True


@contextmanager
def running_server(
    command=(*LRN, "serve"), port=None, cwd=ROOT, tracebacks=False, ready=None, **settings
):
    """Start a server with the given settings. On the way out, its log must hold no traceback."""
    port = port or free_port()
    if ready is None:  # a named back end is ready when its port opens
        ready = "backend" not in settings
    with (
        # On Windows, a worker that is still exiting keeps the log open.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        (Path(folder) / "log").open("w") as log,
    ):
        environment = clean_environment(port=port, **settings)
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)
        server = Server(process, port, Path(log.name), settings.get("uds"))
        try:
            wait_until(server.is_listening, 240)
            if ready:
                wait_until(server.is_ready, 240)
            yield server
        finally:
            server.http.close()
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        assert tracebacks or "Traceback" not in server.log(), server.log()

"""The settings' defaults are the manual's, and those for the address and the GPU take effect."""

import os
import re
import sys
from contextlib import closing

import pytest

from service.api import Settings
from service.core.engine import Engine
from service.core.workers import WorkerGroup
from service.server import serve, supervisor
from service.server.connections.listeners import bound_sockets
from tests.kernels import test_backend_interface
from tests.kernels.plain_backend import PlainBackend
from tests.servers import ROOT

MANUAL = (ROOT / "docs" / "operations.md").read_text(encoding="utf-8")
MIB = 1 << 20

serving = test_backend_interface.serving


def documented_defaults():
    defaults = {}
    for variables, cell in re.findall(r"^\| (`LRN_.*?) \| (.*?) \|", MANUAL, re.MULTILINE):
        names = re.findall(r"LRN_(\w+)", variables)
        values = cell.replace("`", "").split(", ")
        for at, name in enumerate(names):
            defaults[name.lower()] = values[at % len(values)]  # one value may stand for two
    return defaults


# These depend on the machine, and have tests of their own.
@pytest.mark.parametrize(
    "name",
    sorted(Settings.model_fields.keys() - {"threads", "memory_budget_bytes", "gpu_memory_bytes"}),
)
def test_a_default_is_the_manuals(monkeypatch, name):
    for variable in [each for each in os.environ if each.startswith("LRN_")]:
        monkeypatch.delenv(variable)
    default, documented = getattr(Settings(), name), documented_defaults()[name]
    if documented == "none":
        assert not default
    else:
        monkeypatch.setenv(f"LRN_{name.upper()}", documented)
        assert default == getattr(Settings(), name)


def test_a_flag_that_turns_a_setting_off_wins_over_its_variable(cli, monkeypatch):
    served = []

    def record(settings):
        served.append(settings)
        sys.exit(0)

    monkeypatch.setattr(serve, "serve", record)
    monkeypatch.setenv("LRN_ACCESS_LOG", "true")
    cli("serve --port 0")
    cli("serve --port 0 --no-access-log")
    assert [settings.access_log for settings in served] == [True, False]


def test_a_worker_may_hang_for_as_long_as_the_manual_says():
    assert re.findall(r"hangs\s+for\s+(\d+)\s+s", MANUAL) == [f"{supervisor.HUNG_SECONDS:g}"]


def test_a_worker_reports_its_metrics_as_often_as_the_manual_says():
    assert re.findall(r"up to ([\d.]+) s old", MANUAL) == [f"{serve._WATCH_SECONDS:g}"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_the_host():
    with bound_sockets(Settings(host="127.0.0.2", port=0)) as sockets:
        assert [each.getsockname()[0] for each in sockets] == ["127.0.0.2"]


class GpuOf64Mib(PlainBackend):
    name, on_gpu = "pretend", True

    def limit_memory(self, limit):
        self.limit = limit or 64 * MIB
        return self.limit


@pytest.mark.parametrize(("given", "limit"), [(None, 64 * MIB), ("8MiB", 8 * MIB)])
def test_the_gpus_memory(serving, given, limit):
    with serving(GpuOf64Mib, gpu_memory_bytes=given) as (engine, call):
        reported = call("GET", url="/info").json()["limits"]["gpu_memory_bytes"]
        assert reported == engine.backend.limit == limit


def test_workers_share_the_gpus_memory_and_the_spool(serving):
    group = WorkerGroup()
    group.size = 4
    settings = Settings(gpu_memory_bytes="8MiB", spool_bytes="12MiB")
    with serving(GpuOf64Mib), closing(Engine(settings, group)) as worker:
        worker.warm_up()
        assert (worker.backend.limit, worker.spool.limit) == (2 * MIB, 3 * MIB)


@pytest.mark.gpu
def test_by_default_the_gpus_memory_is_four_fifths_of_what_is_free():
    import cupy

    from service.kernels.cuda.backend import CudaBackend

    backend, (free, _) = CudaBackend(), cupy.cuda.runtime.memGetInfo()
    assert backend.limit_memory(None) == backend.pool.get_limit()
    assert backend.pool.get_limit() == pytest.approx(0.8 * free, rel=0.1)

import pytest

from service import machine
from service.api import Settings


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "268435456", "cpu.max": "50000 100000"}),
        (
            "0::/pod/app",
            {"pod/app/memory.max": "max", "pod/memory.max": "268435456", "pod/app/cpu.max": "1 9"},
        ),
        ("0::/my app", {"my app/memory.max": "268435456", "my app/cpu.max": "1 9"}),
        (
            "4:memory:/hidden\n3:cpu,cpuacct:/hidden",
            {
                "memory/memory.limit_in_bytes": "268435456",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_container_limits_bind(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert machine.usable_cores() == 1
    assert Settings().memory_budget_bytes == 128 << 20

"""The default number of jobs respects cores, memory and a container's limits."""

import os
from types import SimpleNamespace

import psutil
import pytest

from pipeline.files import cores
from pipeline.jobs import machine
from tests.packs import write_files

GB = 10**9
V1 = "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x\n"


@pytest.mark.parametrize(
    ("membership", "files", "jobs"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b\n", {"a/memory.max": str(7 * GB), "a/b/memory.max": "max"}, 3),
        ("0::/\n", {"memory.max": str(GB)}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(9 * GB),
            },
            4,
        ),
    ],
)
def test_default_jobs(membership, files, jobs, tmp_path, monkeypatch):
    write_files(tmp_path, {"self": membership, **files})
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    assert machine.default_jobs([3 * GB] + [2 * GB] * 20) == jobs

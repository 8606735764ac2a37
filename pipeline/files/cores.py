"""How many cores this process may use, which in a container is fewer than the machine has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    quotas = [math.ceil(quota / period) for quota, period in group_limits("", "cpu.max")]
    quotas += [
        math.ceil(quota / period)
        for quota, period in group_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *quotas])


def group_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files of our control group and those above it. Version 2 names no controller."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                # An absent file, "max" and -1 all mean that there is no limit.
                with suppress(OSError, ValueError):
                    words = [
                        w
                        for name in names
                        for w in (CGROUPS / controller / folder / name).read_text().split()
                    ]
                    if min(numbers := list(map(int, words))) > 0:
                        yield numbers

"""What this machine, or the container in it, can take: cores, memory and disk."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import psutil

from pipeline.errors import CouldNotFinish
from pipeline.wording import format_size

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_jobs(bytes_per_job: list[int]) -> int:
    """As many jobs as there are cores, and as the largest jobs fit in memory together."""
    cores, room = usable_cores(), usable_memory()
    for count, need in enumerate(accumulate(sorted(bytes_per_job, reverse=True)[:cores])):
        if need > room:
            return max(1, count)
    return cores


def usable_cores() -> int:
    quotas = [math.ceil(quota / period) for quota, period in _limits("", "cpu.max")]
    quotas += [
        math.ceil(quota / period) for quota, period in _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    return min([len(os.sched_getaffinity(0)), *quotas])


def usable_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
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


def require_disk(needs: Mapping[Path, float]) -> None:
    """Refuse, before the work, to fill a disk. Folders on one file system share its room."""
    places: dict[int, list[Path]] = {}
    totals: Counter[int] = Counter()
    for folder, need in needs.items():
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        device = existing.stat().st_dev
        places.setdefault(device, []).append(folder)
        totals[device] += int(need)
        if totals[device] > (free := shutil.disk_usage(existing).free):
            raise CouldNotFinish(
                f"The disk of {' and '.join(map(str, places[device]))} has {format_size(free)} free, and "
                f"this needs about {format_size(totals[device])}. Make room (`npupack cache "
                "--prune`), or point "
                "--out or NPUPACK_CACHE at another disk."
            )

"""What this machine, or the container in it, can take: cores, memory and disk."""

import shutil
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import psutil

from pipeline.errors import CouldNotFinish
from pipeline.files.cores import group_limits, usable_cores
from pipeline.wording import format_size


def default_jobs(bytes_per_job: list[int]) -> int:
    """As many jobs as there are cores, and as the largest jobs fit in memory together."""
    cores, room = usable_cores(), usable_memory()
    for count, need in enumerate(accumulate(sorted(bytes_per_job, reverse=True)[:cores])):
        if need > room:
            return max(1, count)
    return cores


def usable_memory() -> int:
    limits = [*group_limits("", "memory.max"), *group_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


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

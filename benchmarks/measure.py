"""The wall time, CPU time and peak memory of a command, over all the processes that it starts."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from pipeline.jobs.workers import ONE_THREAD

PR_SET_CHILD_SUBREAPER = 36
# Reading the memory maps costs CPU time, which a build on every core would feel.
SAMPLE_SECONDS = 1.0


@dataclass(frozen=True)
class Measured:
    """`peak` is the largest sum of proportional set sizes, so that shared pages count once."""

    wall: float
    cpu: float
    peak: int


def measure(*arguments: object, **environment: object) -> Measured:
    """Runs `python -m` with these arguments."""
    # Orphans, such as a fork server, become ours to wait for, so their CPU time is counted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    own = psutil.Process()
    earlier = set(own.children())
    # Our own workers have left their settings here, which a user's shell would not have.
    variables = {
        key: value for key, value in os.environ.items() if key not in (*ONE_THREAD, "GLIBC_TUNABLES")
    }
    variables |= {key: str(value) for key, value in environment.items()}
    with tempfile.TemporaryFile() as log:
        before, start, peak = os.times(), time.perf_counter(), 0
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)], env=variables, stdout=log, stderr=log
        )
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(SAMPLE_SECONDS, (time.perf_counter() - start) / 10))
        wall = time.perf_counter() - start
        psutil.wait_procs(set(own.children()) - earlier)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{arguments} failed:\n{log.read().decode()[-3000:]}")
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Measured(wall, cpu, peak)


def _memory(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total

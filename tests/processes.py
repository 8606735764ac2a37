"""Start real processes, and wait for what they do."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.models import SMALL


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def start_build(model, out, cache, *options, chip="v75", **popen):
    command = [
        sys.executable,
        "-m",
        "pipeline",
        "build",
        model,
        "--chip",
        chip,
        "--out",
        out,
        *SMALL,
        *options,
    ]
    environment = {**os.environ, "NPUPACK_CACHE": str(cache)}
    return psutil.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **popen,
    )


def processes_using(cache):
    """Every live process of a build, whatever its parent or group has become."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if (process.info["environ"] or {}).get("NPUPACK_CACHE") == str(cache)
        and process.info["status"] != "zombie"
    ]


def compilers(root):
    """The processes under `root` that are inside Qualcomm's compiler."""
    found = []
    for process in root.children(recursive=True):
        try:
            if (
                "forkserver" in str(process.cmdline())
                and "libQnnHtp" in Path(f"/proc/{process.pid}/maps").read_text()
            ):
                found.append(process)
        except (psutil.Error, OSError):
            continue
    return found

"""A generator that goes wrong, mostly while it reports success."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.models import QWEN3, SMALL, build
from tests.packs import read_files
from tests.standins.sdk import CALLS, FAULT, GENERATOR, make_sdk, read_calls

CAUSES = {
    "graph names ignored": "not 3, as when graph_names is ignored",
    "wrong architecture": "its architecture is v73 (soc_model 43), not v75",
    "less VTCM": "uses 2 MB of VTCM, not 8",
    "sharing ignored": "do not share their weights",
    "a graph dropped": "it holds the graphs",
    "no output": "reported success but wrote no binary",
    "empty": "it is empty",
    "cut in half": "it is truncated",
    "cut by 3 bytes": "it is truncated",
    "error status": "qnn-context-binary-generator stopped with status 1",
    "crash": "qnn-context-binary-generator crashed with SIGSEGV",
    "hang": "hung, and was stopped after 5 s",
}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    return build(QWEN3, tmp_path_factory.mktemp("dist"), "--no-check").parent


def survivors(calls):
    """The generators, and their children, that still run once they have had time to end."""

    def runs(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    pids = [pid for call in read_calls(calls) for pid in call["pids"]]
    for _ in range(100):
        if pids := list(filter(runs, pids)):
            time.sleep(0.1)
    return pids


def fail(dist, sdk, env):
    """What the build said, and the logs that it named."""
    before = read_files(dist)
    message = build(QWEN3, dist, "--no-check", "--sdk", sdk, "--jobs", 1, status=3, env=env)
    assert read_files(dist) == before
    return message, "".join(Path(log).read_text() for log in re.findall(r"kept in (\S+\.log)", message))


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_fails_the_build_by_name_and_leaves_the_previous_pack(dist, tmp_path, empty_cache, fault):
    env = {
        FAULT: fault,
        CALLS: str(tmp_path / "calls"),
        "NPUPACK_TIME_LIMIT": "5" if fault == "hang" else None,
    }
    message, log = fail(dist, make_sdk(tmp_path / "sdk"), env)
    assert CAUSES[fault] in message
    assert "stand-in generator started" in log
    assert not survivors(tmp_path / "calls")
    assert not list(empty_cache.rglob("*.bin"))


def test_a_generator_that_lacks_a_shared_library_is_told_apart(dist, tmp_path, empty_cache):
    sdk = make_sdk(tmp_path / "sdk")
    (sdk / GENERATOR).write_text("#!/bin/sh\necho 'error while loading libc++.so.1' >&2\nexit 127\n")
    message, log = fail(dist, sdk, {})
    assert "a shared library is missing" in message
    assert "libc++.so.1" in log


def test_a_killed_build_takes_its_generator_with_it(tmp_path, empty_cache, monkeypatch):
    calls = tmp_path / "calls"
    monkeypatch.setenv(FAULT, "hang")
    monkeypatch.setenv(CALLS, str(calls))
    options = [
        "--chip",
        "v75",
        "--out",
        tmp_path / "dist",
        "--sdk",
        make_sdk(tmp_path / "sdk"),
        "--jobs",
        "1",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "pipeline", "build", QWEN3, "--no-check", *SMALL, *options]
    ) as run:
        while run.poll() is None and not (calls.exists() and calls.read_text().endswith("\n")):
            time.sleep(0.1)
        run.kill()
    assert run.returncode == -signal.SIGKILL
    assert not survivors(calls)

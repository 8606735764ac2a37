"""`--cluster`, with a real Dask scheduler and real workers on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest
from distributed import Client

from pipeline.jobs import cluster
from tests.models import QWEN3, build, copy_of
from tests.packs import read_files
from tests.processes import compilers, processes_using, start_build, wait_for
from tests.standins.sdk import make_sdk

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Farm:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.start("scheduler", "--port", "0", "--scheduler-file", folder / "scheduler.json")
        wait_for(
            lambda: (
                (folder / "scheduler.json").exists() and (folder / "scheduler.json").read_text().endswith("}")
            )
        )
        self.address = json.loads((folder / "scheduler.json").read_text())["address"]

    def start(self, *arguments, **environment):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = psutil.Popen(
            command, cwd=self.folder, env=os.environ | environment, start_new_session=True, **quiet
        )
        self.stack.callback(self.kill, process)
        return process

    def kill(self, process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()

    def add_workers(self, *names, **environment):
        """Each with a cache of its own."""
        workers = [
            self.start(
                "worker",
                self.address,
                "--nthreads",
                "1",
                NPUPACK_CACHE=str(self.folder / name),
                **environment,
            )
            for name in names
        ]
        with Client(self.address) as client:
            client.wait_for_workers(len(names), timeout=60)
        return workers


@pytest.fixture
def farm(tmp_path):
    with ExitStack() as stack:
        yield Farm(tmp_path, stack)


def test_a_cluster_that_loses_a_worker_gives_the_bytes_of_a_local_build(farm, tmp_path):
    expected = read_files(build(QWEN3, tmp_path / "local", chip="v75,v81").parent)
    doomed, _ = farm.add_workers("doomed", "survivor")
    process = start_build(
        QWEN3, tmp_path / "dist", tmp_path / "cache", "--cluster", farm.address, chip="v75,v81"
    )
    wait_for(lambda: compilers(doomed))
    farm.kill(doomed)
    _, errors = process.communicate(timeout=180)
    assert process.returncode == 0, errors
    assert all(line[3] == "%" for line in errors.splitlines()[1:]), errors
    assert read_files(tmp_path / "dist") == expected
    wait_for(lambda: not processes_using(tmp_path / "doomed"), 10)


def test_a_cluster_builds_the_other_layouts_and_schemes(farm, tmp_path, monkeypatch):
    farm.add_workers("worker")
    for layout, scheme in (("dropin", "exact"), ("handoff", "int16")):
        options, packs = ("--set", f"layout={layout}", "--set", f"scheme={scheme}"), []
        for place, cluster_option in (("local", ()), ("remote", ("--cluster", farm.address))):
            monkeypatch.setenv("NPUPACK_CACHE", str(tmp_path / f"{place}-cache"))
            packs.append(read_files(build(QWEN3, tmp_path / place, *options, *cluster_option)))
        assert packs[0] == packs[1]


def test_a_job_needs_none_of_the_clients_files(farm, tmp_path, monkeypatch, empty_cache):
    folder = copy_of(QWEN3, tmp_path)
    farm.add_workers("worker")
    real = cluster.Cluster._wait

    def wait_with_the_download_gone(self, future, label):
        hidden = folder.rename(tmp_path / "hidden")
        try:
            return real(self, future, label)
        finally:
            hidden.rename(folder)

    monkeypatch.setattr(cluster.Cluster, "_wait", wait_with_the_download_gone)
    assert (
        build(folder, tmp_path / "dist", "--no-check", "--cluster", farm.address) / "v75/qnn/graph2.bin"
    ).exists()


def test_a_worker_with_another_compiler_is_refused(farm, tmp_path):
    farm.add_workers("worker", QNN_SDK_ROOT=str(make_sdk(tmp_path / "sdk")))
    message = build(QWEN3, tmp_path / "dist", "--cluster", farm.address, status=2)
    assert "is refused: it has the SDK's qnn-context-binary-generator" in message
    assert not (tmp_path / "dist").exists()


def test_no_scheduler_and_no_workers_are_clear_errors(farm, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 0.5)
    assert "has no workers" in build(QWEN3, tmp_path / "dist", "--cluster", farm.address, status=3)
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert "No Dask scheduler answers" in build(QWEN3, tmp_path / "dist", "--cluster", address, status=3)

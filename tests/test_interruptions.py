"""Whatever stops a build, there is no half pack and no orphan, and the next build goes on."""

import errno
import faulthandler
import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest

from pipeline.errors import CouldNotFinish
from pipeline.jobs.workers import Workers
from tests.cli import npupack
from tests.models import QWEN3, build
from tests.packs import read_files
from tests.processes import compilers, processes_using, start_build, wait_for


def finished_parts(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("entries/binary-*/files/graph.bin")}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return read_files(build(QWEN3, tmp_path_factory.mktemp("expected"), "--no-check", chip="all").parent)


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda build, worker: build.kill(), -signal.SIGKILL, ""),
        (lambda build, worker: os.killpg(build.pid, signal.SIGINT), 130, "interrupted"),
        (lambda build, worker: worker.kill(), 3, "was killed, most likely for lack of memory"),
        (lambda build, worker: worker.send_signal(signal.SIGSEGV), 3, "crashed with SIGSEGV"),
    ],
    ids=["kill -9", "Ctrl-C", "worker killed", "compiler crash"],
)
def test_a_stopped_build_resumes_to_the_same_bytes(stop, status, message, expected, tmp_path):
    cache, dist = tmp_path / "cache", tmp_path / "dist"
    build(QWEN3, dist, "--no-check", chip="v73")
    before = read_files(dist)
    process = start_build(QWEN3, dist, cache, "--no-check", "--jobs", "1", chip="all")
    wait_for(lambda: len(finished_parts(cache)) == 4)
    worker = wait_for(lambda: compilers(process))[0]
    stop(process, worker)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == status
    assert message in errors
    assert "Traceback" not in errors
    wait_for(lambda: not processes_using(cache), 10)
    assert read_files(dist) == before

    done = finished_parts(cache)
    build(QWEN3, dist, "--no-check", chip="all", env={"NPUPACK_CACHE": str(cache)})
    assert read_files(dist) == expected
    assert done.items() <= finished_parts(cache).items()
    assert not list(cache.glob("work/.npupack-work-*"))


def crash():
    faulthandler.disable()
    print("the compiler's last words")
    os.abort()


def test_a_crash_keeps_its_log_and_a_success_leaves_none(empty_cache):
    assert Workers("fork").run("Printing", print, "noise") is None
    assert not list(empty_cache.glob("logs/*"))
    with pytest.raises(CouldNotFinish, match="Compiling crashed with SIGABRT") as failure:
        Workers("fork").run("Compiling", crash)
    assert "last words" in Path(re.search(r"kept in (\S+)", str(failure.value))[1]).read_text()


def test_a_write_that_fails_in_a_worker_is_a_clear_error(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start_build(QWEN3, tmp_path / "dist", tmp_path / "cache", "--no-check", preexec_fn=limit)
    _, errors = process.communicate(timeout=120)
    assert (process.returncode, "File too large" in errors, "Traceback" in errors) == (3, True, False)
    assert not (tmp_path / "dist").exists()


def test_a_disk_that_fills_while_the_pack_is_written_leaves_the_old_pack(tmp_path, monkeypatch):
    build(QWEN3, tmp_path, "--no-check")
    before, real = read_files(tmp_path), shutil.copyfile

    def copy_until_full(source, target):
        if target.name == "graph1.bin":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target))
        real(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    assert "No space left" in build(QWEN3, tmp_path, "--no-check", chip="v81", status=3)
    assert read_files(tmp_path) == before


def test_lack_of_disk_is_reported_before_the_work(tmp_path, monkeypatch, empty_cache):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1_000_000))
    assert "has 1.0 MB free" in build(QWEN3, tmp_path / "dist", status=3)
    assert not list(empty_cache.glob("entries/*"))


def test_two_builds_at_once_both_end_up_in_the_manifest(tmp_path):
    builds = [
        start_build(QWEN3, tmp_path / "dist", tmp_path / "cache", "--no-check", chip=chip)
        for chip in ("v75", "v81")
    ]
    assert [process.wait(120) for process in builds] == [0, 0]
    report = json.loads(npupack("audit", tmp_path / "dist", "--json").stdout)
    assert report["packs"][0]["chips"] == ["v75", "v81"]

"""The job graph, on jobs that know nothing of models; and which edits compile a binary again."""

import shutil
import subprocess
import sys
import time

import pytest

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.paths import PACKAGE
from pipeline.jobs.cache import Cache
from pipeline.jobs.graph import File, Job, Later
from pipeline.jobs.runner import Runner
from tests import planted
from tests.models import QWEN3, build


def write(log, text, out, work):
    with open(log, "a") as file:  # noqa: PTH123
        print(text, file=file)
    (out / "text").write_text(text.upper())
    return len(text)


def join(log, files, out, work):
    return write(log, "+".join(file.path.read_text() for file in files), out, work)


def repeat(log, text, counts, out, work):
    write(log, f"{text}{counts}", work, work)
    for number in range(len(counts)):
        (out / str(number)).mkdir()
    return [text * count for count in counts]


def fail(out, work):
    raise BadInput("no")


def sleep(out, work):
    time.sleep(60)


@pytest.fixture
def runner(empty_cache):
    return Runner(Cache(), 2)


def test_a_job_runs_after_its_needs_and_again_only_if_their_content_changed(runner, tmp_path):
    log = tmp_path / "log"

    def graph(*texts):
        files = [Later(File.of, (Job("t", "writing", write, (str(log), text)), "text")) for text in texts]
        return Job("t", "joining", join, (str(log), files))

    assert runner.run(graph("a", "b", "a")).result == 5
    assert sorted(log.read_text().split()) == ["A+B+A", "a", "b"]
    runner.run(graph("a", "B", "a"))
    assert log.read_text().split()[3:] == ["B"]
    runner.run(graph("a", "c"))
    assert log.read_text().split()[4:] == ["c", "A+C"]


def test_a_result_can_choose_the_next_job(runner, tmp_path):
    log = str(tmp_path / "log")
    first = Job("t", "writing", write, (log, "abc"))
    goal = {"next": Later(lambda entry: Job("t", "writing", write, (log, "x" * 2 * entry.result)), (first,))}
    assert runner.run(goal)["next"].result == 6


def test_variants_share_a_process_and_are_cached_one_by_one(runner, tmp_path):
    arguments = (str(tmp_path / "log"), "a")
    for counts in ([1, 2], [2, 3, 4]):
        entries = runner.run([Job("t", "repeating {}", repeat, arguments, variant=count) for count in counts])
        assert [entry.result for entry in entries] == ["a" * count for count in counts]
    assert (tmp_path / "log").read_text() == "a[1, 2]\na[3, 4]\n"


def test_a_failure_stops_the_other_jobs(runner):
    with pytest.raises(BadInput, match="no"):
        runner.run([Job("t", "sleeping", sleep, ()), Job("t", "failing", fail, ())])
    assert not list(runner.cache.entries.iterdir())


def test_a_job_that_hangs_is_stopped(runner):
    with pytest.raises(CouldNotFinish, match="Sleeping hung"):
        runner.run(Job("t", "sleeping", sleep, (), time_limit=0.3))


def test_the_emulation_of_npupack_check_has_a_time_limit(tmp_path):
    pack = build(QWEN3, tmp_path / "dist", "--no-check")
    finished = planted.run(
        "check",
        pack,
        "--source",
        QWEN3,
        "--tokens",
        "2",
        faults=[planted.the_emulator_hangs],
        NPUPACK_TIME_LIMIT="1",
    )
    assert finished.returncode == 3 and "graph0.bin hung" in finished.stderr, finished.stderr


KEY = """
import sys, pathlib
from pipeline.build.compile import compile_part
from pipeline.jobs.keys import job_key
from pipeline.layouts.choose import plan_spec
from pipeline.settings import Settings
from pipeline.spec import CpuModel
spec = plan_spec(CpuModel(pathlib.Path(sys.argv[1]), []), Settings())
print(job_key("binary", compile_part, spec.parts[0]))
"""


def test_a_binarys_key_covers_the_code_that_decides_it_and_no_other(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))

    def key_after_editing(*names):
        for name in names:
            with (tmp_path / "pipeline" / name).open("a") as file:
                file.write("\n# Edited.\n")
        command = [sys.executable, "-c", KEY, QWEN3]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    first = key_after_editing()
    assert (
        key_after_editing("pack/card.py", "pack/notices.py", "check/host.py", "cli/build.py", "passage.txt")
        == first
    )
    assert len({first, *map(key_after_editing, ["graph/decoder.py", "schemes/fp16.py", "qnn/htp.py"])}) == 4

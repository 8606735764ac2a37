"""What holds for every command: errors, pipes, odd paths, and a schema for each report."""

import json
import os
import re
import resource
import subprocess
import sys

import click
import pytest
from jsonschema import Draft202012Validator

from pipeline.cli.main import COMMANDS, main
from pipeline.files.documents import load_schema
from pipeline.files.paths import PACKAGE
from tests.cli import npupack
from tests.models import QWEN3
from tests.packs import PACK, make_download, make_pack, write_files
from tests.releases import REPO, report

pytest_plugins = ["tests.releases"]
SCHEMAS = {
    "manifest": "manifest-report",
    **dict.fromkeys(["publish", "promote", "rollback", "unpublish"], "release"),
}


def test_every_command_is_listed_and_every_json_report_has_a_schema():
    modules = "".join(path.read_text() for path in (PACKAGE / "cli").glob("*.py"))
    assert set(re.findall(r'@click.command\(\s*"(\w+)"', modules)) == set(COMMANDS)
    for name in COMMANDS:
        if any("--json" in option.opts for option in main.get_command(click.Context(main), name).params):
            Draft202012Validator.check_schema(load_schema(f"schemas/{SCHEMAS.get(name, name)}.schema.json"))
    report("list")
    report("cache")


@pytest.mark.parametrize(
    "words", ["audit ./typo", "audit", "audit . --bogus", "pull ./x --chip v57", "build typo --chip v75"]
)
def test_with_json_an_error_is_json(words):
    error = report(*words.split(), status=2)
    assert (error["kind"], error["exit_status"]) == ("bad-input", 2) and error["error"]


def test_an_unknown_chip_gets_the_list_and_no_guess():
    message = npupack("pull", ".", "--chip", "v57", status=2).stderr
    assert "Did you mean" not in message and "v75 (SM8650)" in message


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e999", '"\\ud800"'])
def test_a_value_that_json_lacks_is_refused_by_the_files_name(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    write_files(make_download(tmp_path / "model"), {"config.json": f'{{"temperature": {value}}}'})
    assert "config.json: it holds NaN" in npupack("new", "mine", "--from", "./model", status=2).stderr


def run(*words, **options):
    return subprocess.run(
        [sys.executable, "-m", "pipeline", *words],
        env=os.environ | {"PYTHONPATH": str(PACKAGE.parent)},
        **options,
    )


def test_a_closed_pipe_changes_neither_the_work_nor_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    pack = make_pack(tmp_path / "dist")
    assert run("publish", pack, "--repo", tmp_path / "site", stdout=writer, stderr=writer).returncode == 0
    assert run("audit", tmp_path / "typo", "--json", stdout=writer, stderr=writer).returncode == 2
    os.close(writer)
    assert (tmp_path / "site" / PACK).is_dir()


def test_a_path_that_is_not_utf8_is_printed_and_comes_back_from_json(tmp_path):
    site, pack = tmp_path / os.fsdecode(b"caf\xe9"), make_pack(tmp_path / "dist")
    printed = run("publish", pack, "--repo", site, "--json", capture_output=True, check=True).stdout
    assert json.loads(printed.decode())["repo"] == str(site)


def test_piped_output_has_no_progress_bars(release_hub, tmp_path):
    finished = run("publish", make_pack(tmp_path / "dist"), "--repo", REPO, capture_output=True, check=True)
    assert len(finished.stderr.splitlines()) == 2, finished.stderr


def test_the_api_and_a_folder_release_load_no_library_that_they_do_not_use(tmp_path):
    script = """if True:
        import sys, npupack
        unused = {"click", "cryptography", "httpx2", "huggingface_hub", "numpy"}
        print(sorted({*unused, "jsonschema"} & {*sys.modules}))
        assert npupack.publish(*sys.argv[1:]).audit.status == npupack.audit(sys.argv[2]).status == "passed"
        print(sorted(unused & {*sys.modules}))
    """
    words = [sys.executable, "-c", script, make_pack(tmp_path / "dist"), tmp_path / "site"]
    assert subprocess.check_output(words, cwd=PACKAGE.parent) == b"[]\n[]\n"


def test_a_disk_that_fills_during_dequantize_leaves_nothing(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        message = npupack("dequantize", QWEN3, "--out", tmp_path / "out", status=3).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Make room" in message and not list(tmp_path.iterdir())

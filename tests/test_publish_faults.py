"""Whatever fails during `npupack publish`, the repository holds the old release or the new one, whole."""

import os
import subprocess
import sys
import threading

import pytest

from pipeline.pack.notices import write_notices
from tests.cli import npupack
from tests.packs import PACK, make_pack, noise, read_files, write_files
from tests.releases import REPO, as_published, audit, commit_count, publish

pytest_plugins = ["tests.releases"]
ROUTES = ["revision", "tree", "resolve", "preupload", "batch", "upload", "verify", "validate_yaml", "commit"]
GRAPH = f"{PACK}/v75/qnn/graph0.bin"


@pytest.fixture
def hub(release_hub, tmp_path):
    """Holds the release `hub.old`. Publishing `hub.folder` should give `hub.new`."""
    write_notices(make_pack(tmp_path / "old", graphs=3).parent)
    release_hub.seed(REPO, tmp_path / "old")
    release_hub.folder = make_pack(tmp_path / "new", seed=1).parent
    write_notices(release_hub.folder)
    release_hub.old = release_hub.files(REPO)
    release_hub.new = as_published(release_hub.folder)
    return release_hub


@pytest.mark.parametrize("route", ROUTES)
def test_a_passing_fault_still_ends_in_one_commit(hub, route):
    for fault in ("cut", 429, 503):
        hub.fail(route, fault, times=1)
    publish(hub.folder)
    assert hub.files(REPO) == hub.new and commit_count(hub) == 3
    assert not any(fault.times for fault in hub.faults)


@pytest.mark.parametrize("route", ROUTES)
def test_a_lasting_fault_leaves_the_old_release_and_a_second_run_finishes(hub, route):
    for fault in ("cut", 500, 401, 403, 404):
        hub.fail(route, fault)
        status = 2 if fault == 404 and route not in ("resolve", "validate_yaml", "commit") else 3
        assert REPO in publish(hub.folder, status=status).stderr.splitlines()[-1]
        assert hub.files(REPO) == hub.old
        hub.faults.clear()
        hub.repos[REPO].uploads = {
            key: data for key, data in hub.repos[REPO].uploads.items() if data in hub.old.values()
        }
    publish(hub.folder)
    assert hub.files(REPO) == hub.new


def test_a_lost_reply_is_noticed_and_not_committed_twice(hub):
    hub.fail("commit", "lost", times=1)
    assert "Committed" in publish(hub.folder).stdout
    assert hub.files(REPO) == hub.new and len(hub.asked("commit")) == 1


def test_a_lost_reply_and_then_silence_is_reported_as_unknown(hub):
    hub.fail("commit", "lost")
    hub.fail("revision", "cut", skip=1)
    assert "Whether the commit went through is unknown" in publish(hub.folder, status=3).stderr
    assert hub.files(REPO) == hub.new


def test_a_commit_that_cannot_be_audited_is_not_reported_as_good(hub):
    hub.fail("tree", 503, skip=1)
    result = publish(hub.folder, status=3)
    assert "Committed" in result.stdout and "COULD NOT CHECK" in result.stdout


def test_two_publishers_at_once_both_end_up_in_the_repository(hub, tmp_path):
    both_planned = threading.Barrier(2, timeout=60)
    hub.fail("commit", both_planned.wait, times=2)
    command = [sys.executable, "-m", "pipeline", "publish", "--repo", REPO]
    environment = os.environ | {"HF_DEBUG": "1", "HF_HUB_VERBOSITY": "debug"}
    runs = [
        subprocess.Popen(
            [*command, make_pack(tmp_path / chip, chips=(chip,))],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for chip in ("v79", "v81")
    ]
    logs = "".join(run.communicate()[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 0], logs
    assert logs.count("merging again") == 1
    assert audit(REPO)["packs"][0]["chips"] == ["v75", "v79", "v81"]
    assert b"| v79 |" in hub.files(REPO)["README.md"] and b"| v81 |" in hub.files(REPO)["README.md"]
    written = b"".join([*read_files(tmp_path).values(), *hub.files(REPO).values()])
    assert hub.token not in logs and hub.token.encode() not in written


def test_the_guards_hold_against_the_winner_of_a_race(hub, tmp_path):
    winner = make_pack(tmp_path / "winner", "Raced", download=1).parent
    hub.fail("commit", lambda: hub.seed(REPO, winner), times=1)
    assert "new pack name" in publish(make_pack(tmp_path / "loser", "Raced"), status=2).stderr
    assert hub.files(REPO) == hub.old | read_files(winner)


def test_a_paged_tree_hides_no_stale_file(hub):
    hub.page_size = 3
    publish(hub.folder)
    assert hub.files(REPO) == hub.new


@pytest.mark.parametrize("rule", ["*.bin", "*.json"])
def test_a_gitignore_that_would_drop_files_stops_the_commit(hub, rule):
    hub.seed(REPO, {".gitignore": rule})
    assert ".gitignore" in publish(hub.folder, status=2).stderr
    assert not hub.asked("commit")


def test_a_file_that_changes_after_its_audit_stops_the_commit(hub):
    hub.fail("tree", lambda: write_files(hub.folder, {GRAPH: noise("rebuilt")}), times=1)
    assert "changed after its audit" in publish(hub.folder, status=2).stderr
    assert hub.files(REPO) == hub.old


def test_a_card_that_the_hub_rejects_stops_the_commit(hub):
    hub.seed(REPO, {"README.md": "---\na: [\n---\n"})
    assert "README.md" in publish(hub.folder, status=2).stderr
    assert not hub.asked("commit")


@pytest.mark.parametrize("token", ["hf_wrongToken123", "hf_wröngToken123", "hf_wrong\x0bToken123"])
def test_a_bad_token_is_not_echoed(hub, token):
    assert "Token123" not in publish(hub.folder, status=3, env={"HF_TOKEN": token}).output


def test_a_mistyped_repository_is_not_created(hub):
    assert "hf repos create" in npupack("publish", hub.folder, "--repo", "team/typo", status=2).stderr
    assert "--branch" in npupack("publish", hub.folder, "--repo", f"{REPO}@next", status=2).stderr

"""`npupack rollback`."""

import pytest

from pipeline.pack.notices import NOTICES
from tests.cli import npupack
from tests.packs import PACK, make_foreign_pack, make_pack, read_files, write_files
from tests.releases import REPO, audit, commit_count, head, publish

pytest_plugins = ["tests.releases"]


@pytest.fixture
def hub(release_hub, tmp_path):
    """Two releases. `hub.first` is the earlier commit."""
    publish(make_pack(tmp_path / "first", graphs=3))
    release_hub.first = head(release_hub)
    make_pack(tmp_path / "second", "Later", license="mit")
    publish(make_pack(tmp_path / "second", chips=("v75", "v81"), seed=1).parent)
    release_hub.requests.clear()
    return release_hub


def rollback(to, *args, status=0):
    return npupack("rollback", REPO, "--to", to, *args, status=status)


def test_one_commit_restores_the_release_and_moves_no_binary(hub):
    assert "delete   Later/MANIFEST.json" in rollback(hub.first, "--dry-run").stdout
    rollback(hub.first[:8])
    assert hub.files(REPO) == hub.files(REPO, hub.first)
    assert not hub.asked("upload") and not any(path.endswith(".bin") for path in hub.asked("resolve"))
    assert "Nothing to change" in rollback(hub.first).stdout
    assert commit_count(hub) == 4


def test_a_rollback_can_be_rolled_back_even_if_its_reply_is_lost(hub):
    second = head(hub)
    hub.fail("commit", "lost")
    rollback(hub.first)
    rollback(second)
    assert hub.files(REPO) == hub.files(REPO, second) and commit_count(hub) == 5


def test_what_people_and_other_tools_added_since_stays(hub, tmp_path):
    theirs = read_files(make_foreign_pack(tmp_path / "theirs").parent) | {
        "logo.png": b"x",
        "LICENSE": b"Mine",
    }
    hub.seed(REPO, theirs | {"README.md": hub.files(REPO)["README.md"] + b"Thanks!\n"})
    assert "another tool's pack and stays" in rollback(hub.first).stdout
    assert theirs.items() <= hub.files(REPO).items()
    assert hub.files(REPO)["README.md"] == hub.files(REPO, hub.first)["README.md"] + b"Thanks!\n"
    assert "Nothing to change" in rollback(hub.first).stdout
    rollback(hub.first, "--replace-foreign")
    assert hub.files(REPO) == hub.files(REPO, hub.first) | {"logo.png": b"x"}


def test_replacing_a_foreign_pack_can_be_undone(release_hub, tmp_path):
    theirs = make_foreign_pack(tmp_path / "theirs", PACK).parent
    before = release_hub.seed(REPO, write_files(theirs, dict.fromkeys(NOTICES, "Ours")))
    publish(make_pack(tmp_path / "dist"), "--replace-foreign")
    rollback(before)
    assert release_hub.files(REPO) == release_hub.files(REPO, before)


def test_a_damaged_manifest_is_repaired_and_never_restored(hub):
    good = head(hub)
    damaged = hub.seed(REPO, {f"{PACK}/MANIFEST.json": "{", "Later/v75/qnn/graph0.bin": None})
    rollback(good)
    assert audit(REPO)["status"] == "passed"
    assert "that release has faults" in rollback(damaged, status=1).stderr


def test_a_rollback_keeps_the_promises_to_phones(hub, tmp_path):
    publish(make_pack(tmp_path / "high", runtime="2.47.0"), "--raise-runtime")
    high = head(hub)
    rollback(hub.first)
    assert "--raise-runtime" in rollback(high, status=2).stderr
    publish(make_pack(tmp_path / "other", "Later", download=1))
    assert "never change" in rollback(high, "--raise-runtime", status=2).stderr


def test_a_release_that_lands_meanwhile_is_not_undone_unseen(hub, tmp_path):
    newest = make_pack(tmp_path / "newest", "Newest").parent
    hub.fail("commit", lambda: hub.seed(REPO, newest), times=1)
    assert "moved" in rollback(hub.first, status=3).stderr
    assert "Newest/MANIFEST.json" in hub.files(REPO)


def test_a_commit_that_is_no_release_is_refused(hub):
    assert "holds no pack" in rollback(hub.repos[REPO].history()[-1], status=2).stderr
    assert "no branch, tag or commit" in rollback("v9", status=2).stderr

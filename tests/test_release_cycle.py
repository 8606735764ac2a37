"""`diff`, `log`, `promote`, `unpublish` and `rollback --pack`, also when the Hub fails."""

import json
import shutil

import pytest

from tests.cli import npupack
from tests.packs import PACK, edit_manifest, make_foreign_pack, make_pack, noise, read_files, write_files
from tests.releases import REPO, audit, commit_count, head, publish, report

pytest_plugins = ["tests.releases"]
GRAPH = f"{PACK}/v75/qnn/graph0.bin"


@pytest.fixture
def hub(release_hub, tmp_path):
    """main has PACK at its second build and `Later`. The branch `next` left before those, and has v79 too."""
    publish(make_pack(tmp_path / "first", chips=("v75", "v81")))
    release_hub.first = head(release_hub)
    publish(make_pack(tmp_path / "staged", chips=("v79",)), "--branch", "next")
    make_pack(tmp_path / "second", "Later")
    publish(make_pack(tmp_path / "second", seed=1).parent, "-m", "Fix v75 ünïcode\n\nIt was slow.")
    release_hub.requests.clear()
    return release_hub


def chips(place=REPO):
    return {pack["name"]: pack["chips"] for pack in audit(place)["packs"]}


def moved_no_binary(hub):
    return not hub.asked("upload") and not any(
        path.endswith((".bin", ".mnn")) for path in hub.asked("resolve")
    )


def test_diff_says_what_changed_for_phones(tmp_path):
    make_pack(tmp_path / "old", "Gone")
    make_pack(tmp_path / "old", "Same")
    make_pack(tmp_path / "new", "Same")
    make_foreign_pack(tmp_path / "new")
    old = make_pack(tmp_path / "old", chips=("v73", "v75"))
    new = make_pack(
        tmp_path / "new",
        chips=("v75", "v81"),
        seed=1,
        download=1,
        runtime="2.47.0",
        settings={"history": 512, "chunks": [128, 1]},
    )
    edit_manifest(new, lambda manifest: manifest["chips"]["v75"]["check"].update(reply={"kl": 0.5}))
    found = report("diff", old.parent, new.parent)
    assert [(pack["name"], pack["status"]) for pack in found["packs"]] == [
        ("Foreign-catalogpair", "added"),
        ("Gone", "removed"),
        (PACK, "changed"),
    ]
    pack, whole = found["packs"][-1], sum(map(len, read_files(new / "v81").values()))
    assert [(chip["status"], chip["download_bytes"]) for chip in pack["chips"]] == [
        ("removed", 0),
        ("changed", 2000),
        ("added", whole),
    ]
    assert [change["kind"] for change in pack["changes"]] == ["pairing", "runtime"]
    text = npupack("diff", old, new).stdout
    for line in (
        "settings: history 2048 -> 512",
        "quality: reply.kl none -> 0.5",
        "min_runtime 2.40.0 -> 2.47.0",
        "downloads 2.0 kB",
    ):
        assert line in text
    assert "Nothing changes" in npupack("diff", old, old.parent).stdout
    write_files(new, {"MANIFEST.json": "{"})
    assert report("diff", old.parent, new.parent, status=3)["packs"][-1]["status"] == "unreadable"
    assert report("diff", old, tmp_path / "typo", status=2)["kind"] == "bad-input"


def test_a_new_cpu_model_is_downloaded_again_by_every_chip(tmp_path):
    packs = [make_pack(tmp_path / str(cpu), chips=("v75", "v81"), cpu=cpu) for cpu in (1, 2)]
    assert report("diff", *packs)["download_bytes"] == 4000


def test_diff_reads_only_manifests_from_any_host_and_a_dry_run_shows_the_same(hub, site, mirror, tmp_path):
    write_files(site, hub.files(REPO))
    found = report("diff", f"{REPO}@{hub.first[:8]}", REPO)
    assert found["packs"] == report("diff", tmp_path / "first", mirror.url)["packs"] != []
    assert moved_no_binary(hub) and all(path.endswith(".json") for path, _ in mirror.requests)
    before = head(hub)
    words = [make_pack(tmp_path / "third", seed=2), "--repo", REPO]
    dry, text = report("publish", *words, "--dry-run"), npupack("publish", *words, "--dry-run").stdout
    npupack("publish", *words)
    assert dry["diff"]["packs"] == report("diff", f"{REPO}@{before}", REPO)["packs"]
    assert npupack("diff", f"{REPO}@{before}", REPO).stdout in text
    hub.fail("resolve", 503, containing="MANIFEST")
    npupack("diff", f"{REPO}@{before}", REPO, status=3)


def test_the_log_has_each_release_with_its_message_and_its_changes(hub, tmp_path):
    hub.page_size = 2
    hub.fail("commits", 503, times=1)
    commits = report("log", REPO)["commits"]
    assert [each["title"] for each in commits] == ["Fix v75 ünïcode", f"Publish {PACK} (v75, v81)", "Seed"]
    text = npupack("log", REPO, "-n", 1).stdout
    assert (
        text.startswith(head(hub)[:8])
        and "It was slow." in text
        and "Later: added" in text
        and "Seed" not in text
    )
    assert "v79" in report("log", f"{REPO}@next")["commits"][0]["title"]
    for message in (" ", "a\x1b[2J"):
        publish(tmp_path / "first", "--message", message, status=2)


def test_one_pack_rolls_back_and_later_packs_stay(hub):
    later = {path: data for path, data in hub.files(REPO).items() if path.startswith("Later/")}
    npupack("rollback", REPO, "--to", hub.first, "--pack", PACK)
    assert (
        hub.files(REPO)[GRAPH] == hub.files(REPO, hub.first)[GRAPH]
        and later.items() <= hub.files(REPO).items()
    )
    assert moved_no_binary(hub) and b"## Later" in hub.files(REPO)["README.md"] and "Later" in chips()
    assert "unpublish" in npupack("rollback", REPO, "--to", hub.first, "--pack", "Later", status=2).stderr


def test_unpublish_takes_a_chip_then_a_pack_and_can_be_undone(hub):
    whole = head(hub)
    assert "Did you mean Later?" in npupack("unpublish", REPO, "--pack", "later", status=2).stderr
    assert "v75, v81" in npupack("unpublish", REPO, "--pack", PACK, "--chip", "v79", status=2).stderr
    npupack("unpublish", REPO, "--pack", PACK, "--dry-run")
    npupack("unpublish", REPO, "--pack", PACK, "--chip", "SM8850")
    assert chips() == {"Later": ["v75"], PACK: ["v75"]}
    npupack("unpublish", REPO, "--pack", PACK, "--chip", "v75")
    assert not any(PACK in path or PACK.encode() in data for path, data in hub.files(REPO).items())
    npupack("unpublish", REPO, "--pack", "Later")
    assert json.loads(hub.files(REPO)["index.json"])["packs"] == []
    npupack("rollback", REPO, "--to", whole)
    assert hub.files(REPO) == hub.files(REPO, whole)


def test_another_tools_pack_is_unpublished_only_on_request(hub, tmp_path):
    hub.seed(REPO, make_foreign_pack(tmp_path / "theirs", "Theirs").parent)
    assert "--replace-foreign" in npupack("unpublish", REPO, "--pack", "Theirs", status=2).stderr
    npupack("unpublish", REPO, "--pack", "Theirs", "--replace-foreign")
    assert "Theirs" not in chips()


def test_a_promotion_adds_what_was_staged_and_undoes_nothing_newer(hub):
    fixed = hub.files(REPO)[GRAPH]
    npupack("promote", REPO, "--from", "next")
    assert moved_no_binary(hub) and hub.files(REPO)[GRAPH] == fixed
    assert chips() == {"Later": ["v75"], PACK: ["v75", "v79", "v81"]}
    assert not report("promote", REPO, "--from", "next")["changed"]


def test_a_promotion_takes_one_pack_or_all_with_their_attached_files(hub, tmp_path):
    note = write_files(tmp_path, {"app.json": "{}"}) / "app.json"
    publish(make_pack(tmp_path / "more", "More"), "--branch", "next", "--attach", note)
    npupack("promote", REPO, "--from", "next", "--pack", "More")
    assert chips()[PACK] == ["v75", "v81"] and "More" in chips() and "app.json" not in hub.files(REPO)
    npupack("promote", REPO, "--from", "next")
    assert "v79" in chips()[PACK] and "app.json" in hub.files(REPO)
    npupack("rollback", REPO, "--to", hub.first)
    assert hub.files(REPO) == hub.files(REPO, hub.first)


def test_a_promotion_keeps_the_promises_and_refuses_a_damaged_branch(hub, tmp_path):
    main = head(hub)
    assert "no branch" in npupack("promote", REPO, "--from", "typo", status=2).stderr
    publish(make_pack(tmp_path / "high", runtime="2.47.0", seed=3), "--branch", "next", "--raise-runtime")
    assert "--raise-runtime" in npupack("promote", REPO, "--from", "next", status=2).stderr
    assert (
        "also changed here"
        in npupack("promote", REPO, "--from", "next", "--raise-runtime", "--dry-run").stdout
    )
    hub.seed(REPO, {GRAPH: noise("damaged")}, "next")
    assert GRAPH in npupack("promote", REPO, "--from", "next", "--raise-runtime", status=1).stderr
    assert head(hub) == main


def test_folders_are_promoted_and_rolled_back_from_other_folders(site, tmp_path):
    npupack("publish", make_pack(tmp_path / "first", graphs=3), "--repo", site)
    backup = shutil.copytree(site, tmp_path / "backup")
    make_pack(tmp_path / "second", "Later")
    npupack("publish", make_pack(tmp_path / "second", seed=1).parent, "--repo", tmp_path / "staging")
    npupack("promote", site, "--from", tmp_path / "staging")
    assert read_files(site) == read_files(tmp_path / "staging")
    assert "no history" in npupack("rollback", site, "--to", "1a2b3c4d", status=2).stderr
    npupack("rollback", site, "--to", backup, "--pack", PACK)
    npupack("unpublish", site, "--pack", "Later")
    assert read_files(site) == read_files(backup) and not (site / "Later").exists()


COMMANDS = {
    "promote": (["promote", REPO, "--from", "next"], {"Later": ["v75"], PACK: ["v75", "v79", "v81"]}),
    "chip": (["unpublish", REPO, "--pack", PACK, "--chip", "v81"], {"Later": ["v75"], PACK: ["v75"]}),
    "pack": (["unpublish", REPO, "--pack", PACK], {"Later": ["v75"]}),
    "rollback": (
        ["rollback", REPO, "--to", "next", "--pack", PACK],
        {"Later": ["v75"], PACK: ["v75", "v79", "v81"]},
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_lasting_fault_changes_nothing_and_passing_ones_end_in_one_commit(hub, keys, command):
    (words, wanted), before, count = COMMANDS[command], hub.files(REPO), commit_count(hub)
    words = [*words, "--sign", keys.private]
    for route, fault in (
        ("tree", 500),
        ("resolve", "cut"),
        ("preupload", 401),
        ("commit", 503),
        ("commit", 403),
    ):
        hub.fail(route, fault)
        npupack(*words, status=3)
        hub.faults.clear()
        assert hub.files(REPO) == before
    for route in ("revision", "tree", "resolve", "preupload", "commit"):
        hub.fail(route, 429, times=1)
    hub.fail("commit", "lost", times=1)
    npupack(*words)
    assert commit_count(hub) == count + 1 and chips() == wanted
    npupack("audit", REPO, "--key", keys.public)


@pytest.mark.parametrize("command", COMMANDS)
def test_another_pack_that_lands_meanwhile_stays(hub, tmp_path, command):
    words, wanted = COMMANDS[command]
    hub.fail("commit", lambda: hub.seed(REPO, make_pack(tmp_path / "raced", "Raced").parent), times=1)
    npupack(*words)
    assert chips() == {**wanted, "Raced": ["v75"]}


@pytest.mark.parametrize("command", ["pack", "rollback"])
def test_a_build_of_the_same_pack_that_lands_meanwhile_is_not_undone_unseen(hub, tmp_path, command):
    raced = make_pack(tmp_path / "raced", chips=("v75", "v81"), seed=9).parent
    hub.fail("commit", lambda: hub.seed(REPO, raced), times=1)
    assert "moved" in npupack(*COMMANDS[command][0], status=3).stderr
    assert read_files(raced).items() <= hub.files(REPO).items()

"""What `npupack publish` changes, keeps and refuses."""

import json

import pytest

from pipeline.pack.notices import NOTICES, write_notices
from tests.cli import npupack
from tests.packs import (
    PACK,
    edit_manifest,
    make_download,
    make_foreign_pack,
    make_pack,
    noise,
    read_files,
    write_files,
)
from tests.releases import REPO, as_published, audit, commit_count, head, publish

pytest_plugins = ["tests.releases"]
GRAPH = f"{PACK}/v75/qnn/graph0.bin"


@pytest.fixture
def hub(release_hub):
    return release_hub


def test_folders_of_separate_runners_become_one_commit_equal_to_one_build(hub, tmp_path):
    make_pack(tmp_path / "runner é", chips=("v75",))
    artifact = make_pack(tmp_path / "other", chips=("v81",)).rename(tmp_path / "artifact 2")
    make_pack(tmp_path / "whole", chips=("v75", "v81"))
    write_notices(tmp_path / "whole")
    report = json.loads(publish(artifact, tmp_path / "runner é", "--json").stdout)
    assert (report["commit"], report["audit"]["status"], commit_count(hub)) == (head(hub), "passed", 2)
    assert hub.files(REPO) == as_published(tmp_path / "whole")
    assert (
        read_files(tmp_path / "whole" / PACK).items()
        <= {p.partition("/")[2]: d for p, d in hub.files(REPO).items()}.items()
    )
    assert "Nothing to change" in publish(tmp_path / "runner é", artifact).stdout
    assert "Nothing to change" in publish(tmp_path / "whole").stdout
    assert len(hub.asked("commit")) == 1


def test_only_changes_are_sent_and_only_the_replaced_chip_loses_stale_files(hub, tmp_path):
    make_pack(tmp_path / "old", "Other")
    publish(make_pack(tmp_path / "old", chips=("v75", "v81"), graphs=3).parent)
    before, sent = hub.files(REPO), len(hub.asked("upload"))
    report = json.loads(publish(make_pack(tmp_path / "new", seed=1), "--json").stdout)
    assert {each["path"] for each in report["uploads"]} == {
        GRAPH,
        f"{PACK}/v75/qnn/llm.mnn",
        f"{PACK}/MANIFEST.json",
        "README.md",
        "index.json",
    }
    assert before.keys() - hub.files(REPO).keys() == {f"{PACK}/v75/qnn/graph2.bin"}
    assert len(hub.asked("upload")) == sent + 1  # The Hub has the new driver's bytes from the other pack.
    assert [pack["chips"] for pack in audit(REPO)["packs"]] == [["v75"], ["v75", "v81"]]
    assert b"Other" in hub.files(REPO)["ATTRIBUTION.txt"]


def test_publishing_again_repairs_damaged_files(hub, tmp_path):
    publish(pack := make_pack(tmp_path / "dist"))
    whole = hub.files(REPO)
    hub.seed(REPO, {GRAPH: noise("other"), f"{PACK}/v75/qnn/llm_config.json": "[]", f"{PACK}/v75/x": "x"})
    publish(pack)
    assert hub.files(REPO) == whole


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"checked": False}, "no numerical check"),
        ({"revision": None, "repo": None}, "no proven revision"),
        ({"download": 1}, "new pack name"),
        ({"runtime": "2.47.0"}, "--raise-runtime"),
        ({"runtime": "2.47.0", "chips": ("v79",)}, "--raise-runtime"),
        ({"settings": {"history": 128}}, "lower the history from 2048 to 128 on v75"),
        ({"settings": {"history": 128}, "chips": ("v79",)}, "--change-settings"),
        ({"settings": {"chunks": [128, 1]}}, "not recorded"),
        ({"settings": {"layout": "dropin"}}, "change the layout from standalone to dropin"),
        ({"settings": {"history": 2048, "scheme": "int16"}}, "change the scheme"),
        ({"cpu": True}, "another cpu/ model"),
    ],
)
def test_a_release_that_could_break_phones_is_refused_before_any_upload(hub, tmp_path, settings, words):
    publish(make_pack(tmp_path / "old", chips=("v75", "v81")))
    hub.requests.clear()
    assert words in publish(make_pack(tmp_path / "new", seed=1, **settings), status=2).stderr
    assert not hub.asked("preupload") and commit_count(hub) == 2


def test_the_runtime_rises_on_request_and_the_pairing_never_changes(hub, tmp_path):
    publish(make_pack(tmp_path / "old"))
    publish(make_pack(tmp_path / "new", runtime="2.47.0"), "--raise-runtime")
    assert json.loads(hub.files(REPO)[f"{PACK}/MANIFEST.json"])["chips"]["v75"]["min_runtime"] == "2.47.0"
    publish(make_pack(tmp_path / "other", download=1), "--raise-runtime", "--replace-foreign", status=2)


def test_faulty_empty_or_conflicting_folders_never_reach_the_hub(hub, tmp_path):
    damaged = write_files(make_pack(tmp_path / "damaged").parent, {GRAPH: noise("other")})
    assert GRAPH in publish(damaged, status=1).stderr
    assert "Nothing to publish" in publish(make_foreign_pack(tmp_path / "foreign"), status=2).stderr
    first, second = make_pack(tmp_path / "a"), make_pack(tmp_path / "b", seed=1)
    assert "two different builds of v75" in publish(first, second, status=2).stderr
    assert (
        "never mixes"
        in publish(first, make_pack(tmp_path / "c", chips=("v81",), download=1), status=2).stderr
    )
    assert hub.requests == []


def test_a_dry_run_shows_the_plan_and_writes_nothing_even_without_a_token(hub, tmp_path):
    result = publish(make_pack(tmp_path / "dist"), "--dry-run", "--branch", "next", env={"HF_TOKEN": None})
    assert f"upload   {GRAPH} (2.0 kB)" in result.stdout
    assert {route for route, method, _ in hub.requests if method != "GET"} == {"validate_yaml"}


def test_a_branch_stages_the_release_and_leaves_main(hub, tmp_path):
    publish(make_pack(tmp_path / "old"))
    main = head(hub)
    publish(make_pack(tmp_path / "new", chips=("v81",)), "--branch", "release/next")
    assert head(hub) == main
    assert audit(f"{REPO}@release/next")["packs"][0]["chips"] == ["v75", "v81"]


def test_foreign_packs_and_hand_written_notices_stay_and_the_card_only_grows(hub, tmp_path):
    make_foreign_pack(tmp_path / "theirs")
    hub.seed(REPO, write_files(tmp_path / "theirs", dict.fromkeys(NOTICES, "---\nlicense: mit\n---\nOurs")))
    before = hub.files(REPO)
    assert "ATTRIBUTION.txt is hand-written" in publish(make_pack(tmp_path / "dist")).stdout
    after = hub.files(REPO)
    assert [path for path in before if before[path] != after[path]] == ["README.md"]
    assert after["README.md"].startswith(before["README.md"]) and PACK.encode() in after["README.md"]
    publish(tmp_path / "dist", "--replace-foreign")
    credits = hub.files(REPO)["ATTRIBUTION.txt"]
    assert credits.startswith(before["ATTRIBUTION.txt"]) and PACK.encode() in credits


def test_a_foreign_pack_of_the_same_name_is_replaced_only_on_request(hub, tmp_path):
    hub.seed(REPO, make_foreign_pack(tmp_path / "theirs", PACK).parent)
    assert "--replace-foreign" in publish(make_pack(tmp_path / "dist"), status=2).stderr
    publish(tmp_path / "dist", "--replace-foreign")
    assert audit(REPO)["packs"] == [{"name": PACK, "check": "full", "chips": ["v75"], "fits_source": None}]


def test_a_published_manifest_that_cannot_be_read_is_never_overwritten(hub, tmp_path):
    hub.seed(REPO, {f"{PACK}/MANIFEST.json": '{"generator": "npupack", "schema_version": 2}'})
    assert "Upgrade npupack" in publish(make_pack(tmp_path / "dist"), "--replace-foreign", status=2).stderr


def test_edits_to_the_card_survive_the_next_release(hub, tmp_path):
    publish(make_pack(tmp_path / "dist"))
    edited = hub.files(REPO)["README.md"].replace(b"# NPU packs", "# Café".encode()) + b"Thanks!\n"
    hub.seed(REPO, {"README.md": edited})
    write_notices(make_pack(tmp_path / "dist", "Second").parent)
    publish(tmp_path / "dist")
    card = hub.files(REPO)["README.md"].decode()
    assert "# Café" in card and card.endswith("Thanks!\n") and "## Second" in card


def test_without_hub_hashes_a_release_is_made_once_and_verified_only_by_deep(hub, tmp_path):
    hub.repos[REPO].lists_sha256 = False
    assert "Committed" in publish(pack := make_pack(tmp_path / "dist"), status=3).stdout
    assert "Nothing to change" in publish(pack, status=3).stdout
    assert "Nothing to change" in publish(pack, "--deep").stdout


def test_the_history_may_grow_and_falls_only_on_request(hub, tmp_path):
    publish(make_pack(tmp_path / "a"))
    publish(make_pack(tmp_path / "b", settings={"history": 4096}))
    publish(tmp_path / "a", status=2)
    assert "history 4096 -> 2048" in publish(tmp_path / "a", "--change-settings").stdout


@pytest.mark.parametrize("name", ["qnn/graph1.bin", "qnn/graph2.bin", "qnn/llm.mnn", "config_qnn.json"])
def test_a_chip_whose_manifest_leaves_out_a_file_is_neither_published_nor_pulled(hub, tmp_path, name):
    pack = make_pack(tmp_path / "dist", graphs=3)
    (pack / "v75" / name).unlink()

    def forget(manifest):
        chip = manifest["chips"]["v75"]
        chip["files"] = [entry for entry in chip["files"] if entry["path"] != f"v75/{name}"]

    edit_manifest(pack, forget)
    assert name in publish(pack, status=1).stderr
    hub.seed(REPO, pack.parent)
    before = read_files(model := make_download(tmp_path / "model"))
    assert name in npupack("pull", REPO, "--chip", "v75", "--source", model, status=1).stderr
    assert read_files(model) == before


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_card_that_the_hub_would_refuse_stops_before_any_upload(hub, tmp_path, flags):
    message = publish(make_pack(tmp_path / "dist", license="apache2"), *flags, status=2).stderr
    assert "README.md" in message and "license" in message and not hub.asked("preupload")


def test_the_card_names_the_repository_the_relation_and_the_layout(hub, tmp_path):
    publish(make_pack(tmp_path / "dist", settings={"layout": "dropin", "history": 2048}))
    card = hub.files(REPO)["README.md"].decode()
    for text in (f"npupack pull {REPO} ", 'base_model_relation: "quantized"', "| dropin | fp16 | no limit |"):
        assert text in card


def test_clutter_is_neither_published_nor_in_the_way(hub, tmp_path):
    clutter = {".DS_Store": "x", "v75/Thumbs.db": "x", "v75/qnn/._graph0.bin": "x", "__MACOSX/v75/a": "x"}
    publish(write_files(make_pack(tmp_path / "dist"), clutter))
    assert not [path for path in hub.files(REPO) if path.removeprefix(f"{PACK}/") in clutter]
    hub.seed(REPO, {f"{PACK}/{path}": data for path, data in clutter.items()})
    assert audit(REPO, "--strict")["findings"] == []
    model = write_files(make_download(tmp_path / "model"), {"qnn/.DS_Store": "x"})
    npupack("pull", REPO, "--chip", "v75", "--source", model)


def test_a_private_model_with_its_own_cpu_model_needs_no_revision_and_no_source(hub, tmp_path):
    publish(pack := make_pack(tmp_path / "dist", cpu=True, repo=None, revision=None))
    assert audit(REPO, "--strict")["status"] == "passed"
    npupack("pull", REPO, "--chip", "v75", "--out", tmp_path / "model")
    assert read_files(pack / "cpu").items() < read_files(tmp_path / "model").items()

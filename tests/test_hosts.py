"""A repository folder, its index and attached files, and its mirrors over HTTP."""

import errno
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import npupack as api
from pipeline.files import atomic
from pipeline.files.documents import schema_problems
from tests.cli import npupack
from tests.packs import (
    PACK,
    download_files,
    entries,
    make_download,
    make_foreign_pack,
    make_pack,
    noise,
    read_files,
    write_files,
)
from tests.releases import audit, found, report

pytest_plugins = ["tests.releases"]
GRAPH, MANIFEST = f"{PACK}/v75/qnn/graph0.bin", f"{PACK}/MANIFEST.json"


@pytest.fixture
def site(site, tmp_path):
    """Holds two packs and an attached file."""
    make_pack(tmp_path / "dist", "Other", download=1, settings={"layout": "dropin", "scheme": "exact"})
    make_pack(tmp_path / "dist", chips=("v75", "v81"), graphs=3)
    write_files(tmp_path, {"app #1.json": '{"v": 1}'})
    npupack("publish", tmp_path / "dist", "--repo", site, "--attach", tmp_path / "app #1.json")
    return site


@pytest.fixture
def model(tmp_path, empty_cache):
    return make_download(tmp_path / "model")


def pull(place, model, *flags, status=0):
    return npupack("pull", place, "--chip", "v75", "--source", model, *flags, status=status)


def test_the_index_finds_a_pack_by_hashes_soc_and_runtime(site):
    index = json.loads((site / "index.json").read_text())
    assert schema_problems(index, "schemas/index.schema.json") == []
    have = entries(download_files())
    [pack] = [pack for pack in index["packs"] if all(each in have for each in pack["pairs_with"]["files"])]
    assert pack["manifest"] == entries({MANIFEST: (site / MANIFEST).read_bytes()})[0]
    assert pack["chips"]["v81"] == {
        "soc": "SM8850",
        "min_runtime": "2.40.0",
        "min_mnn": "3.5.0",
        "layout": "standalone",
        "scheme": "fp16",
        "history": 2048,
        "size": sum(map(len, read_files(site / PACK / "v81").values())),
    }
    assert index["packs"][0]["chips"]["v75"].items() >= {"layout": "dropin", "history": None}.items()


def test_attached_files_are_audited_kept_replaced_and_detached(site, tmp_path):
    write_files(site, {"app #1.json": '{"v": 2}', "logo.png": "x"})
    assert found(audit(site, status=1)) == {"app #1.json": "sha256"}
    mine = write_files(
        tmp_path / "mine", {"app #1.json": "3", "MANIFEST.json": "{}", "index.json": "{}", PACK: "x"}
    )
    words = ["publish", tmp_path / "dist", "--repo", site]
    npupack(*words, "--attach", mine / "app #1.json", "--attach", mine / "MANIFEST.json")
    for name in ("index.json", PACK, "absent"):
        npupack(*words, "--attach", mine / name, status=2)
    assert not report(*words)["changed"] and len(audit(site)["packs"]) == 2
    assert report(*words, "--detach", "app #1.json")["deletions"] == ["app #1.json"]
    assert (site / "logo.png").exists() and (site / "MANIFEST.json").exists()


def test_an_index_that_lies_or_is_damaged_is_a_fault_and_another_tools_stays(site, tmp_path):
    text, words = (site / "index.json").read_text(), ["publish", tmp_path / "dist", "--repo", site]
    for wrong in (text.replace('"history": 2048', '"history": 4096'), text[:300]):
        write_files(site, {"index.json": wrong})
        assert found(audit(site, status=1)) == {"index.json": "index"}
        npupack(*words)
    write_files(site, {"index.json": text.replace('"schema_version": 1', '"schema_version": 2')})
    assert "Upgrade npupack" in npupack(*words, status=2).stderr
    write_files(site, {"index.json": "[1]"})
    assert "No index is written" in npupack(*words).stdout and (site / "index.json").read_text() == "[1]"


def test_any_edit_of_the_index_ends_in_a_report(site):
    chance, text = random.Random(5), (site / "index.json").read_text()
    for _ in range(60):
        node = document = json.loads(text)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and chance.random() < 0.8):
                break
            node = node[key]
        node[key] = chance.choice([None, -1, "../x", [], {}, [{}], True, "\0"])
        write_files(site, {"index.json": json.dumps(document)})
        assert api.audit(site).status in ("passed", "failed")


def test_a_folder_keeps_the_rules_and_says_the_order(site, tmp_path):
    before = read_files(site)
    for settings in (
        {"download": 1},
        {"runtime": "2.47.0"},
        {"settings": {"history": 128}},
        {"checked": False},
    ):
        npupack("publish", make_pack(tmp_path / "bad", **settings), "--repo", site, status=2)
    new = make_pack(tmp_path / "new", seed=1, graphs=3)
    order = [each["path"] for each in report("publish", new, "--repo", site, "--dry-run")["uploads"]]
    assert order == [GRAPH, MANIFEST, "index.json"] and read_files(site) == before
    npupack("publish", new, "--repo", tmp_path / "fresh", "--dry-run")
    assert not (tmp_path / "fresh").exists()
    untouched = [site.stat().st_ino, (site / PACK / "v75/qnn/graph1.bin").stat().st_mtime_ns]
    assert "upload in this order" in npupack("publish", new, "--repo", site).stdout
    assert untouched == [site.stat().st_ino, (site / PACK / "v75/qnn/graph1.bin").stat().st_mtime_ns]
    assert not (site / GRAPH).samefile(new.parent / GRAPH)


def test_a_folder_loses_no_file_that_npupack_did_not_write(site, tmp_path):
    theirs = read_files(make_foreign_pack(site, "Theirs").parent)
    write_files(site, {f"{PACK}/v75/notes.txt": b"mine"})
    make_pack(tmp_path / "new", "Theirs")
    npupack("publish", make_pack(tmp_path / "new", graphs=3).parent, "--repo", site, "--replace-foreign")
    assert {b"mine", *(data for name, data in theirs.items() if "Theirs/" in name)} <= set(
        read_files(site).values()
    )


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["fsync", 0, 1, 3, 4])
def test_a_failure_at_any_step_leaves_the_old_release(site, tmp_path, monkeypatch, step, error):
    make_pack(tmp_path / "new", "Newer")
    words, before = ["publish", make_pack(tmp_path / "new", seed=1).parent, "--repo", site], read_files(site)
    module, name = (os, "fsync") if step == "fsync" else (atomic, "swap_in")
    real, calls = getattr(module, name), []

    def failing(*arguments):
        calls.append(arguments)
        if step in ("fsync", len(calls) - 1):
            raise error
        real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(module, name, failing)
        npupack(*words, status=3 if isinstance(error, OSError) else 130)
    assert read_files(site) == before
    npupack(*words)


def test_publishers_at_once_all_end_up_in_a_new_folder(tmp_path):
    packs = [make_pack(tmp_path / chip, chips=(chip,)) for chip in ("v73", "v75", "v79")]
    with ThreadPoolExecutor() as threads:
        releases = list(threads.map(lambda pack: api.publish(pack, tmp_path / "new"), packs))
    assert [release.exit_status for release in releases] == [0, 0, 0]
    assert audit(tmp_path / "new")["packs"][0]["chips"] == ["v73", "v75", "v79"]


def test_what_cannot_be_a_repository_is_refused(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = {
        "typo": "./typo",
        "https://127.0.0.1/x": "cannot be written",
        site / PACK: "one pack",
        site / "LICENSE": "LICENSE",
    }
    for repo, words in cases.items():
        assert words in npupack("publish", "dist", "--repo", repo, status=2).stderr
    assert "no branches" in npupack("publish", "dist", "--repo", site, "--branch", "x", status=2).stderr
    assert "no history" in npupack("log", site, status=2).stderr
    assert "http(s)" in npupack("audit", "s3://bucket/x", status=2).stderr


def test_a_pull_over_http_asks_for_one_manifest_and_sends_no_token(site, mirror, model):
    address = mirror.url.replace("//", "//me:secret@") + "/?sig=secret"
    result = npupack(
        "pull", address, "--chip", "v75", "--source", model, env={"HF_TOKEN": "hf_x", "HF_HUB_OFFLINE": "1"}
    )
    assert read_files(site / PACK / "v75").items() < read_files(model).items()
    assert len(mirror.requests) == 2 + len(read_files(site / PACK / "v75"))
    assert all(
        path.endswith("?sig=secret") and "hf_x" not in str(headers) for path, headers in mirror.requests
    )
    assert "secret" not in result.output + repr(read_files(model))
    for place in (mirror.url, f"{mirror.url}/index.json", f"{mirror.url}/{PACK}"):
        assert audit(place, "--source", model, "--strict")["status"] == "passed"
    assert "no index.json" in npupack("audit", f"{mirror.url}/typo", status=2).stderr


@pytest.mark.parametrize("states_length", [True, False])
@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cut_download_resumes(site, mirror, model, honours_ranges, states_length):
    mirror.honours_ranges, mirror.states_length = honours_ranges, states_length
    mirror.fail(GRAPH, "half", 503, "cut")
    pull(mirror.url, model)
    assert (model / "qnn/graph0.bin").read_bytes() == (site / GRAPH).read_bytes()
    assert mirror.sent[GRAPH] == (2000 if honours_ranges else 3000)


def test_a_pull_that_gave_up_goes_on_in_the_next_run(site, mirror, model, empty_cache):
    mirror.fail(GRAPH, "half", *[503] * 4)
    pull(mirror.url, model, status=3)
    assert read_files(model) == download_files()
    pull(mirror.url, model)
    assert mirror.sent[GRAPH] == 2000 and not read_files(empty_cache)


def test_bytes_from_a_stale_mirror_do_not_spoil_the_next_run(site, mirror, model):
    good = {GRAPH: (site / GRAPH).read_bytes()}
    write_files(site, {GRAPH: noise("stale")})
    mirror.fail(GRAPH, "half", *[503] * 4)
    pull(mirror.url, model, status=3)
    write_files(site, good)
    pull(mirror.url, model)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        (GRAPH, "old", "sha256"),
        (GRAPH, None, "missing"),
        (GRAPH, b"short", "size"),
        (GRAPH, bytes(9000), "sha256"),
        (MANIFEST, "old", "stale"),
        (MANIFEST, None, "missing"),
        ("index.json", "old", "stale"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_stale_or_half_synced_mirror_is_reported_as_such(
    site, mirror, model, tmp_path, name, content, kind
):
    old = read_files(site)
    npupack("publish", make_pack(tmp_path / "new", seed=1, graphs=3), "--repo", site)
    (site / name).unlink()
    write_files(site, {} if content is None else {name: old[name] if content == "old" else content})
    result = audit(mirror.url, status=1)
    assert kind in found(result).values() and "half-synced" in result["notes"][0]
    assert "half-synced" in pull(mirror.url, model, status=1).stderr
    assert "half-synced" in npupack("audit", site, status=1).stdout
    assert read_files(model) == download_files()


def test_a_pack_that_is_still_arriving_blocks_only_its_own_pull(site, model, tmp_path):
    (make_pack(site, "Arriving", download=2) / "MANIFEST.json").unlink()
    pull(site, model)
    shutil.rmtree(site / PACK)
    assert "half-synced" in pull(site, model, status=1).stderr


def test_a_mirror_of_a_whole_older_release_shows_against_the_original(site, mirror, tmp_path):
    original = shutil.copytree(site, tmp_path / "original")
    npupack("publish", make_pack(tmp_path / "new", seed=1), "--repo", original)
    assert audit(mirror.url)["status"] == "passed"
    assert "stale" in audit(mirror.url, "--expect", original, status=1)["notes"][0]


@pytest.mark.parametrize("fault", [403, 500, "cut"])
@pytest.mark.parametrize("name", ["index.json", MANIFEST, GRAPH])
def test_a_failing_host_is_neither_a_pass_nor_a_fault(mirror, model, name, fault):
    mirror.fail(name, *[fault] * 50)
    assert not found(audit(mirror.url, status=3))
    pull(mirror.url, model, status=3)


def test_a_host_that_never_answers_meets_the_deadline(mirror):
    mirror.fail("index.json", "hang")
    assert audit(mirror.url, "--timeout", 0.2, status=3)["status"] == "incomplete"

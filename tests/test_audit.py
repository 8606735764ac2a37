"""`npupack audit DIR`."""

import os
import random
import shutil
import subprocess
import sys

import pytest

from pipeline.files.hashing import list_files, sha256_file
from tests.cli import npupack
from tests.packs import PACK, edit_manifest, entries, make_download, make_pack, noise, write_files
from tests.releases import audit, found

GRAPH = "v75/qnn/graph0.bin"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 2000\n"


@pytest.fixture
def pack(tmp_path):
    return make_pack(tmp_path / "dépôt de packs", chips=("v75", "v81"), cpu=True)


def test_a_whole_pack_passes_alone_and_in_its_repository_folder(pack):
    write_files(
        pack.parent, {"README.md": "Hi", "assets/logo.png": "x", ".npupack-work-1/MANIFEST.json": "{"}
    )
    for target in (pack, pack.parent):
        report = audit(target, "--strict")
        assert report["packs"] == [
            {"name": PACK, "check": "full", "chips": ["v75", "v81"], "fits_source": None}
        ]
        assert report["findings"] == []


def test_every_fault_is_reported_with_its_path_expected_and_found(pack):
    before = sha256_file(pack / GRAPH)
    write_files(pack, {GRAPH: noise("other"), "v81/qnn/graph0.bin": b"short", "v81/qnn/graph1.bin": POINTER})
    write_files(pack, {"v75/qnn/graph2.bin": b"stale"})
    (pack / "cpu/config.json").unlink()
    assert found(audit(pack, status=1)) == {
        GRAPH: "sha256",
        "v81/qnn/graph0.bin": "size",
        "v81/qnn/graph1.bin": "lfs-pointer",
        "v75/qnn/graph2.bin": "unlisted",
        "cpu/config.json": "missing",
    }
    text = npupack("audit", pack, status=1).stdout
    assert f"{GRAPH} (sha256)\n  expected: {before}\n  found:    {sha256_file(pack / GRAPH)}" in text


def test_any_flipped_bit_is_found_in_its_file(pack):
    chance = random.Random(0)
    for name in set(list_files(pack)) - {"MANIFEST.json"}:
        original = (pack / name).read_bytes()
        damaged = bytearray(original)
        damaged[chance.randrange(len(damaged))] ^= 1 << chance.randrange(8)
        (pack / name).write_bytes(damaged)
        assert found(audit(pack, status=1)) == {name: "sha256"}
        (pack / name).write_bytes(original)


def test_nothing_to_audit_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"dist/README.md": "Hi"}))
    assert "Nothing to audit" in npupack("audit", "dist", status=2).stderr
    for typo in ("dits", "dist/typo", "./a/b", "dist/README.md"):
        assert "not a folder" in npupack("audit", typo, status=2).stderr


def test_one_broken_pack_hides_neither_itself_nor_the_others(pack):
    (make_pack(pack.parent, "lost") / "MANIFEST.json").unlink()
    write_files(make_pack(pack.parent, "cut"), {"MANIFEST.json": '{"schema'})
    write_files(make_pack(pack.parent, "pointer"), {"MANIFEST.json": POINTER})
    make_pack(pack.parent, "old-name").rename(pack.parent / "new-name")
    (pack / GRAPH).unlink()
    assert found(audit(pack.parent, status=1)) == {
        "lost/MANIFEST.json": "missing",
        "cut/MANIFEST.json": "manifest",
        "pointer/MANIFEST.json": "lfs-pointer",
        "new-name/MANIFEST.json": "name",
        f"{PACK}/{GRAPH}": "missing",
    }


def test_a_cache_snapshot_of_links_audits_like_a_folder(pack, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(list_files(pack)):
        blob = (pack / name).rename(tmp_path / "blobs" / str(number))
        (pack / name).symlink_to(os.path.relpath(blob, (pack / name).parent))
    assert audit(pack.parent)["status"] == "passed"
    (pack / GRAPH).resolve().unlink()
    assert found(audit(pack, status=1)) == {GRAPH: "missing"}


def test_pipes_link_loops_and_odd_names_are_faults_not_hangs(pack):
    (pack / GRAPH).unlink()
    os.mkfifo(pack / GRAPH)
    (pack / "v75/loop").symlink_to(pack)
    (pack / os.fsdecode(b"bad\xff\x1b[2J")).touch()
    assert found(audit(pack, status=1)) == {
        GRAPH: "missing",
        "v75/loop": "unlisted",
        r"bad\udcff\x1b[2J": "unlisted",
    }


def test_a_chip_that_lacks_a_needed_file_warns_even_if_its_manifest_agrees(pack):
    (pack / "v75/config_qnn.json").unlink()
    edit_manifest(pack, lambda manifest: manifest["chips"]["v75"]["files"].pop(0))
    assert found(audit(pack, "--strict", status=1), "warning") == {"v75/config_qnn.json": "layout"}


def test_a_source_must_fit_one_pack_and_the_nearest_names_the_difference(pack, tmp_path):
    make_pack(pack.parent, "Other", download=1)
    report = audit(pack.parent, "--source", make_download(tmp_path / "same"))
    assert {each["name"]: each["fits_source"] for each in report["packs"]} == {PACK: True, "Other": False}
    source = write_files(make_download(tmp_path / "edited", 1), {"config.json": '{"hidden_size": 8}'})
    assert found(audit(pack.parent, "--source", source, status=1)) == {f"{source}/config.json": "size"}
    assert "does not exist" in npupack("audit", pack, "--source", tmp_path / "none", status=2).stderr


def test_a_gguf_source_is_known_by_its_hash_under_any_name(pack, tmp_path):
    edit_manifest(pack, lambda manifest: manifest["pairs_with"].update(files=entries({"m.gguf": b"GGUF1"})))
    write_files(tmp_path, {"renamed.gguf": b"GGUF1", "m.gguf": b"GGUF2"})
    assert audit(pack, "--source", tmp_path / "renamed.gguf")["packs"][0]["fits_source"]
    assert not audit(pack, "--source", tmp_path / "m.gguf", status=1)["packs"][0]["fits_source"]


def test_expect_catches_what_changed_along_with_its_manifest(pack, tmp_path):
    make_pack(pack.parent, "Gone")
    trusted = shutil.copytree(pack.parent, tmp_path / "trusted", ignore=shutil.ignore_patterns("v??", "cpu"))
    make_pack(pack.parent, "Added")
    assert audit(pack.parent, "--expect", trusted)["status"] == "passed"
    shutil.rmtree(pack.parent)
    make_pack(pack.parent, seed=1, cpu=True, runtime="2.47.0", download=1)
    assert audit(pack.parent)["status"] == "passed"
    assert found(audit(pack.parent, "--expect", trusted, status=1)) == {
        "Gone": "vanished",
        f"{PACK}/v81": "vanished",
        f"{PACK}/{GRAPH}": "changed",
        f"{PACK}/v75: min_runtime": "changed",
        f"{PACK}: pairs_with llm.mnn.weight": "changed",
    }


def test_an_empty_expect_folder_is_an_error_not_a_pass(pack, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "has no MANIFEST.json" in npupack("audit", pack, "--expect", tmp_path / "empty", status=2).stderr


def test_a_local_audit_loads_no_hub_client_and_the_hub_commands_no_build_library(pack):
    script = """if True:
        import sys
        from pipeline.cli.main import main
        try:
            main(["audit", sys.argv[1]])
        except SystemExit as exit:
            assert exit.code == 0 and "huggingface_hub" not in sys.modules
        import pipeline.hub.publish, pipeline.hub.pull, pipeline.hub.rollback
        print(sorted({"torch", "numpy", "MNN", "transformers"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", script, pack], text=True).endswith("[]\n")


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (
            "/v75: build.settings.history",
            lambda m: m["chips"]["v75"]["build"]["settings"].update(history=128),
        ),
        (
            "/v75: build.settings.layout",
            lambda m: m["chips"]["v75"]["build"]["settings"].update(layout="dropin"),
        ),
        ("/v81: check.passed", lambda m: m["chips"]["v81"].update(check=None)),
        ("/v81: check.kl", lambda m: m["chips"]["v81"]["check"].update(kl=0)),
        (": license", lambda m: m.update(license="mit")),
        (": credits", lambda m: m.update(credits=[])),
        (": target_runtime", lambda m: m.update(target_runtime="2.47")),
        (": cpu.build.quantization.bits", lambda m: m["cpu"]["build"]["quantization"].update(bits=4)),
    ],
)
def test_expect_catches_an_edit_to_any_field(pack, tmp_path, path, change):
    trusted = shutil.copytree(pack, tmp_path / "trusted")
    edit_manifest(pack, change)
    assert found(audit(pack, "--expect", trusted, status=1)) == {PACK + path: "changed"}

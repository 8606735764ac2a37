"""The weaker audit of packs whose manifest another tool wrote."""

import shutil

import pytest

from tests.cli import npupack
from tests.packs import download_files, entries, make_download, make_foreign_pack, noise, write_files
from tests.releases import audit, found

SHAPES = {
    "by path": lambda hashes: hashes,
    "by hash": lambda hashes: {"files": {digest: path for path, digest in hashes.items()}},
    "a list": lambda hashes: [{"name": path, "hash": f"sha256:{h.upper()}"} for path, h in hashes.items()],
    "with our keys": lambda hashes: {
        "schema_version": 3,
        "pack": "Foreign",
        "pairs_with": {"repo": "a/b", "revision": "15ab6d1d", "files": []},
        "chips": {"v75": {"soc": "SM8650", "files": hashes}},
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_passes_whole_and_fails_changed(tmp_path, shape):
    pack = make_foreign_pack(tmp_path, shape=SHAPES[shape])
    assert audit(tmp_path)["packs"][0]["check"] == "weaker"
    assert "weaker check" in npupack("audit", tmp_path).stdout
    write_files(pack, {"v81/qnn/graph1.bin": noise("other")})
    assert found(audit(pack, status=1)) == {"v81/qnn/graph1.bin": "sha256"}


@pytest.mark.parametrize("name", ["config_qnn.json", "qnn/llm.mnn", "qnn/graph0.bin", "qnn/graph1.bin"])
def test_an_incomplete_layout_is_a_fault(tmp_path, name):
    pack = make_foreign_pack(tmp_path)
    (pack / "v75" / name).unlink()
    assert found(audit(pack, status=1)) == {f"v75/{name}": "missing"}


def test_a_chip_that_the_manifest_names_must_be_there(tmp_path):
    shutil.rmtree(make_foreign_pack(tmp_path) / "v81")
    assert found(audit(tmp_path, status=1))["Foreign-catalogpair/v81/qnn/graph1.bin"] == "missing"


def test_a_manifest_with_no_hash_or_no_chip_never_passes(tmp_path):
    make_foreign_pack(tmp_path, "no-hash", lambda hashes: {})
    write_files(tmp_path, {"no-chip/MANIFEST.json": f'["{"a" * 64}"]'})
    assert found(audit(tmp_path, status=1)) == {"no-hash/MANIFEST.json": "manifest", "no-chip": "missing"}


def test_a_source_that_the_manifest_does_not_mention_cannot_be_checked(tmp_path):
    pack = make_foreign_pack(tmp_path, shape=lambda hashes: [hashes, entries(download_files())])
    assert audit(pack, "--source", make_download(tmp_path / "same"))["packs"][0]["fits_source"]
    assert audit(pack, "--source", make_download(tmp_path / "other", 1), status=3)["status"] == "incomplete"

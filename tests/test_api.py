"""`import npupack`, from a build to a pulled folder, with real packs."""

import pytest

import npupack
from pipeline.pack.manifest import MANIFEST, read_manifest
from tests import cli
from tests.models import QWEN3, copy_of, edit_json
from tests.packs import REVISION, UPSTREAM, read_files

pytest_plugins = ["tests.releases"]


@pytest.fixture
def source(release_hub):
    return f"{UPSTREAM}-real@{release_hub.seed(f'{UPSTREAM}-real', QWEN3, commit_id=REVISION)}"


def test_a_signed_dropin_release_reaches_a_download_with_other_threads(source, site, mirror, keys, tmp_path):
    settings = {"layout": "dropin", "chunks": (32,)}
    [pack] = npupack.build(source, "v75", out=tmp_path / "dist", settings=settings)
    assert pack.manifest == read_manifest(pack.folder) and pack.folder.name.endswith("-dropin")
    assert npupack.publish(pack.folder, site, sign=keys.private).exit_status == 0
    assert not npupack.diff(mirror.url, pack.folder).changed

    model = copy_of(QWEN3, tmp_path)
    edit_json(model / "config.json", thread_num=2)
    pulled = npupack.pull(mirror.url, "SM8650", source=model, key=keys.public)
    assert pulled.layout == "dropin" and "other values for thread_num:" in pulled.notes[0]
    assert read_files(pack.folder / "v75").items() < read_files(model).items()
    assert npupack.audit(model, key=keys.public, strict=True).status == "passed"
    with pytest.raises(npupack.BadInput, match="no pack"):
        npupack.unpublish(site, "Typo")


def test_a_pack_from_elsewhere_is_published_once_it_has_passed_the_whole_check(source, site, tmp_path):
    settings = {"history": 32, "chunks": [4, 1], "share_weights": False}
    [built] = npupack.build(source, "v75", out=tmp_path / "dist", settings=settings, check=False)
    pack = built.folder
    (pack / MANIFEST).unlink()
    cli.npupack("manifest", pack, "--source", source)
    model = copy_of(QWEN3, tmp_path)
    edit_json(model / "config.json", thread_num=2)
    assert npupack.check(pack, source=model, parts=[0])["passed"]
    with pytest.raises(npupack.BadInput, match="npupack check"):
        npupack.publish(pack, site)
    assert npupack.check(pack)["complete"]
    assert npupack.publish(pack, site).exit_status == 0
    assert read_manifest(site / pack.name)["chips"]["v75"]["build"]["settings"]["history"] == 32
    assert not npupack.diff(site, pack).changed

"""npupack removes or replaces only what it can show that it wrote."""

import ctypes
import shutil
from pathlib import Path

import pytest

from pipeline.errors import BadInput, CheckFailed
from pipeline.jobs.cache import LOG_PREFIX, Cache
from pipeline.pack.assemble import add_chips, existing_manifest
from pipeline.pack.manifest import MANIFEST, read_manifest
from tests.cli import npupack
from tests.packs import PACK, make_download, make_foreign_pack, make_pack, read_files, write_files


@pytest.fixture
def rebuild(tmp_path):
    """Puts a new build of v75 into a pack folder."""
    built = make_pack(tmp_path / "built", seed=1)
    files = {name: data for name, data in read_files(built).items() if name != MANIFEST}
    return lambda pack, **options: add_chips(
        pack, read_manifest(built), files, **{"replace_foreign": False, **options}
    )


def test_a_rebuild_keeps_the_users_files_and_drops_its_own_stale_ones(tmp_path, rebuild):
    pack = make_pack(tmp_path / "dist", chips=("v75", "v81"), graphs=3)
    mine = {"v75/notes.txt": b"a", "v75/qnn/graph9.bin": b"b", "v75/runs/1.log": b"c", "todo": b"d"}
    write_files(pack, mine)
    (pack / "v75/model").symlink_to(tmp_path)
    rebuild(pack)
    assert all((pack / name).read_bytes() == data for name, data in mine.items())
    assert (pack / "v75/model").readlink() == tmp_path
    assert not (pack / "v75/qnn/graph2.bin").exists() and (pack / "v81/qnn/graph2.bin").exists()


def test_an_edited_config_and_a_file_in_the_way_are_kept_aside(tmp_path, rebuild, capsys):
    pack = make_pack(tmp_path / "dist", graphs=1)
    mine = {"v75/config_qnn.json": b'{"thread_num": 2}', "v75/qnn/graph1.bin": b"mine"}
    write_files(pack, mine)
    rebuild(pack)
    assert read_files(tmp_path / f"dist/_kept/{PACK}-1") == mine
    assert f"_kept/{PACK}-1" in capsys.readouterr().err
    npupack("audit", tmp_path / "dist")


def test_a_linked_pack_folder_stays_a_link(tmp_path, rebuild):
    real = make_pack(tmp_path / "disk", chips=("v81",))
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist" / PACK).symlink_to(real)
    rebuild(tmp_path / "dist" / PACK)
    assert (tmp_path / "dist" / PACK).is_symlink() and list(read_manifest(real)["chips"]) == ["v75", "v81"]
    assert list((tmp_path / "disk").iterdir()) == [real]


def test_replacing_another_tools_pack_deletes_only_the_pack(tmp_path, rebuild):
    pack = make_foreign_pack(tmp_path / "dist", PACK)
    source = read_files(make_download(pack / "download"))
    with pytest.raises(BadInput, match="lies in"):
        existing_manifest(pack, replace_foreign=True, source=pack / "download")
    rebuild(pack, replace_foreign=True)
    assert read_files(tmp_path / f"dist/_kept/{PACK}-1/download") == source
    npupack("audit", pack)


def test_a_draft_that_fails_its_check_changes_nothing(tmp_path, rebuild):
    pack = make_pack(tmp_path / "dist")
    before = read_files(tmp_path / "dist")

    def refuse(draft):
        raise CheckFailed(str(len(read_files(draft))))

    with pytest.raises(CheckFailed, match="5"):
        rebuild(pack, verify=refuse)
    assert read_files(tmp_path / "dist") == before
    rebuild(pack, verify=lambda draft: {**read_manifest(tmp_path / "built" / PACK), "license": "mit"})
    assert read_manifest(pack)["license"] == "mit"


def test_a_kill_between_two_renames_loses_no_pack(tmp_path, rebuild, monkeypatch):
    pack = make_pack(tmp_path / "dist", chips=("v81",))
    rename = Path.rename

    def photograph(path, target):
        """A copy of the folder is what a kill at this moment would leave."""
        if target == pack and not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "dist", tmp_path / "killed")
        return rename(path, target)

    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: None)
    monkeypatch.setattr(Path, "rename", photograph)
    rebuild(pack)
    assert not (tmp_path / "killed" / PACK).exists()
    rebuild(tmp_path / "killed" / PACK)
    assert read_files(tmp_path / "killed") == read_files(tmp_path / "dist")


def test_pruning_leaves_what_is_not_the_caches(empty_cache):
    mine = {"logs/server.log": b"a", "entries/diary.txt": b"b", "entries/tax-2026/entry.json": b"{}"}
    Cache().put("binary-" + "0" * 64, "result")
    write_files(empty_cache, {**mine, f"logs/{LOG_PREFIX}a1b2c3d4.log": b"ours"})
    assert "Removed 2 entries" in npupack("cache", "--prune").stdout
    assert read_files(empty_cache) == mine

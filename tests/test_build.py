"""What `npupack build` writes, and when it leaves things alone."""

import json
import subprocess
import sys

import pytest
from jsonschema import validate

from pipeline.files.documents import load_schema
from pipeline.mnn.net import Net
from tests.cli import npupack
from tests.models import DOWNLOADS, FIXTURES, QWEN3, SMALL, build, copy_of, edit_json
from tests.packs import read_files


def manifest_of(pack):
    return json.loads((pack / "MANIFEST.json").read_text())


@pytest.mark.parametrize("download", DOWNLOADS, ids=lambda path: path.name)
def test_a_download_of_any_era_builds_and_passes(download, tmp_path):
    pack = build(download, tmp_path)
    npupack("audit", tmp_path, "--source", download, "--strict")
    entry = manifest_of(pack)["chips"]["v75"]
    tie = json.loads((download / "llm_config.json").read_text()).get("tie_embeddings")
    assert entry["min_mnn"] == ("3.6.0" if isinstance(tie, dict) else "3.5.0")
    assert entry["check"]["mnn_runtime"]["ran"] == ("master" not in download.name)
    assert max(entry["check"]["graph_error"].values()) < 0.005
    assert max(entry["check"]["emulator"]["error_by_chunk"].values()) < 0.01


def test_the_defaults_give_the_published_layout_with_a_quiet_terminal(tmp_path):
    command = [sys.executable, "-m", "pipeline", "build", QWEN3, "--chip", "SM8650"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    first, *progress = finished.stderr.splitlines()
    assert first == "Compiler: the embedded compiler, QAIRT v2.47.0.260601114230"
    assert all(line[3] == "%" for line in progress)

    name = "qwen3-v313-q4-tied-catalogpair"
    in_chip = [
        "config_qnn.json",
        *(f"qnn/graph{n}.bin" for n in range(3)),
        "qnn/llm.mnn",
        "qnn/llm_config.json",
    ]
    notices = ["ATTRIBUTION.txt", "LICENSE", "MODIFICATIONS.txt", "README.md"]
    assert list(read_files(tmp_path / "dist")) == [
        *notices,
        f"{name}/MANIFEST.json",
        *(f"{name}/v75/{n}" for n in in_chip),
    ]

    pack = tmp_path / "dist" / name
    manifest = manifest_of(pack)
    validate(manifest, load_schema("MANIFEST.schema.json"))
    assert (manifest["pairs_with"]["repo"], manifest["pairs_with"]["revision"]) == (None, None)
    paired = [file["path"] for file in manifest["pairs_with"]["files"]]
    assert paired == ["config.json", "llm.mnn", "llm.mnn.weight", "llm_config.json", "tokenizer.txt"]
    entry = manifest["chips"]["v75"]
    assert (entry["soc"], entry["min_runtime"], manifest["target_runtime"]) == ("SM8650", "2.47.0", "2.47")
    assert entry["build"]["settings"] == {"history": 2048, "chunks": [128, 1], "share_weights": True}
    assert (entry["check"]["tokens"], entry["check"]["last_position"]) == (513, 2047)

    own = {"llm_model": "qnn/llm.mnn", "llm_config": "qnn/llm_config.json", "chunk_limits": [128, 1]}
    assert (
        json.loads((pack / "v75/config_qnn.json").read_text())
        == json.loads((QWEN3 / "config.json").read_text()) | own
    )
    assert json.loads((pack / "v75/qnn/llm_config.json").read_text()) == json.loads(
        (QWEN3 / "llm_config.json").read_text()
    )
    assert Net((pack / "v75/qnn/llm.mnn").read_bytes()).outputs == ["logits", "hidden_states"]


def test_the_bytes_depend_on_no_folder_job_count_or_order_of_chips(tmp_path):
    copy = copy_of(QWEN3, tmp_path / "un autre dossier, é")
    build(
        QWEN3, tmp_path / "a", "--jobs", "1", chip="v75,v81", env={"NPUPACK_CACHE": str(tmp_path / "first")}
    )
    for chip in ("v81", "v75"):
        build(
            copy, tmp_path / "b é", "--jobs", "3", chip=chip, env={"NPUPACK_CACHE": str(tmp_path / "caché 2")}
        )
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b é")
    assert list(manifest_of(next((tmp_path / "a").glob("*pair")))["chips"]) == ["v75", "v81"]


def test_several_packs_and_all_chips_are_one_plan(tmp_path):
    other = FIXTURES / "qwen2-v305-q4"
    result = npupack(
        "build", QWEN3, other, "--chip", "all", "--out", tmp_path, "--no-check", "--json", *SMALL
    )
    packs = json.loads(result.stdout)["packs"]
    assert [list(pack["manifest"]["chips"]) for pack in packs] == [["v73", "v75", "v79", "v81"]] * 2
    assert result.stderr.count("100%") == 1
    npupack("inspect", tmp_path)


def test_a_damaged_chip_is_rebuilt_and_the_users_own_files_stay(tmp_path):
    pack = build(QWEN3, tmp_path, chip="v75,v81")
    (pack / "notes.txt").write_text("mine")
    (pack / "v75/qnn/notes.txt").write_text("mine too")
    before = read_files(tmp_path)
    (pack / "v75/qnn/graph1.bin").write_bytes(b"damaged")
    build(QWEN3, tmp_path)
    assert read_files(tmp_path) == before


def test_a_pack_never_mixes_downloads(tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    build(folder, tmp_path / "dist")
    before = read_files(tmp_path / "dist")
    edit_json(folder / "config.json", thread_num=2, prompt_template="%s")
    assert "config.json differ" in build(folder, tmp_path / "dist", chip="v81", status=2)
    assert read_files(tmp_path / "dist") == before


def test_another_tools_pack_is_replaced_only_on_request(tmp_path):
    pack = tmp_path / "qwen3-v313-q4-tied-catalogpair"
    pack.mkdir()
    (pack / "MANIFEST.json").write_text(json.dumps({"sha256": ["0" * 64]}))
    assert "--replace-foreign" in build(QWEN3, tmp_path, status=2)
    assert list(manifest_of(build(QWEN3, tmp_path, "--replace-foreign"))["chips"]) == ["v75"]


def test_a_checked_chip_is_never_mistaken_for_an_unchecked_one(tmp_path):
    assert manifest_of(build(QWEN3, tmp_path, "--no-check"))["chips"]["v75"]["check"] is None
    assert manifest_of(build(QWEN3, tmp_path))["chips"]["v75"]["check"]["passed"]


def test_a_download_cannot_point_the_pack_back_at_its_own_graph(tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    edit_json(folder / "llm_config.json", llm_model="llm.mnn", backend_type="opencl", npu_model_dir="x")
    pack = build(folder, tmp_path / "dist", "--no-check")
    merged = {}
    for name in ("config_qnn.json", "qnn/llm_config.json"):
        merged |= json.loads((pack / "v75" / name).read_text())
    assert (merged["llm_model"], merged["backend_type"], "npu_model_dir" in merged) == (
        "qnn/llm.mnn",
        "cpu",
        False,
    )


@pytest.mark.parametrize("content", [b"not a tokenizer", b"430 3\n9 9 9\n"])
def test_a_damaged_tokenizer_is_named(content, tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    (folder / "tokenizer.txt").write_bytes(content)
    assert f"{folder / 'tokenizer.txt'} is damaged" in build(folder, tmp_path / "dist", status=2)

import json
import os
import random
import shutil

import pytest

from pipeline.files.documents import schema_problems
from pipeline.files.hashing import LFS_POINTER
from pipeline.jobs.workers import Workers
from pipeline.qnn import readback as survey
from pipeline.qnn.compiler import embedded_libraries
from tests.cli import npupack
from tests.models import QWEN3, UNSHARED, build, copy_of, edit_json
from tests.packs import edit_manifest, noise
from tests.standins.sdk_children import outcomes, read_or_crash

GRAPH = "v75/qnn/graph0.bin"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(QWEN3, tmp_path_factory.mktemp("dist"), "--no-check", chip="v75,v81")


@pytest.fixture
def pack(built, tmp_path):
    return copy_of(built, tmp_path)


def inspect(path, status=0):
    report = json.loads(npupack("inspect", path, "--json", status=status).stdout)
    assert not schema_problems(report, "schemas/inspect.schema.json")
    assert report["agrees"] == (status == 0)
    return report


def test_a_binary_shows_its_chip_its_settings_and_its_tensors(built):
    binary = inspect(built / "v81/qnn/graph2.bin")["binary"]
    assert (binary["chip"], binary["soc"], binary["min_runtime"]) == ("v81", "SM8850", "2.47.0")
    assert binary["size"] == (built / "v81/qnn/graph2.bin").stat().st_size
    assert [(g["name"], g["optimization"], g["vtcm_mb"]) for g in binary["graphs"]] == [
        ("part2_s32", 3, 8),
        ("part2_s1", 3, 8),
    ]
    assert binary["graphs"][0]["outputs"] == [{"name": "logits", "dtype": "float32", "shape": [1, 32, 512]}]
    text = npupack("inspect", built / "v81/qnn/graph2.bin").stdout
    assert "graph part2_s1: O3, VTCM 8 MB, spill buffer 0 B, weights shared" in text
    assert "out logits     float32  [1, 1, 512]" in text


def test_a_chip_a_pack_and_a_folder_of_packs_tell_the_same(built):
    (pack,) = inspect(built)["packs"]
    assert inspect(built.parent)["packs"] == [pack]
    assert inspect(built / "v81")["chip"] == pack["chips"][1]
    assert pack["manifest"] == "npupack"


def test_binaries_that_are_alike_share_their_lines(pack):
    folder = pack / "v75/qnn"
    (folder / "graph2.bin").rename(folder / "graph36.bin")
    for number in range(2, 36):
        os.link(folder / "graph0.bin", folder / f"graph{number}.bin")
    lines = npupack("inspect", pack / "v75", status=1).stdout.splitlines()
    listing = [line for line in lines if "FAULT" not in line]
    assert len(listing) == 5
    assert "qnn/graph0.bin to qnn/graph35.bin (36 files)" in listing[1]


@pytest.mark.parametrize(("state", "content"), [("none", None), ("foreign", json.dumps({"a": "0" * 64}))])
def test_a_pack_from_elsewhere_is_read_with_or_without_a_manifest(pack, state, content):
    (pack / "MANIFEST.json").unlink()
    if content:
        (pack / "MANIFEST.json").write_text(content)
    (found,) = inspect(pack)["packs"]
    assert (found["manifest"], len(found["chips"])) == (state, 2)


def claim(**fields):
    return lambda pack: edit_manifest(pack, lambda manifest: manifest["chips"]["v75"].update(fields))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda pack: shutil.copy(pack / "v81/qnn/graph0.bin", pack / GRAPH), "compiled for v81 (SM8850)"),
        (lambda pack: shutil.copy(pack / "v75/qnn/graph1.bin", pack / GRAPH), "holds the graphs"),
        (lambda pack: (pack / GRAPH).unlink(), "calls qnn/graph0.bin, which is missing"),
        (lambda pack: (pack / "v75/qnn/llm.mnn").write_bytes(noise()), "qnn/llm.mnn is missing, damaged"),
        (lambda pack: shutil.rmtree(pack / "v81"), "lists v81, which is missing"),
        (lambda pack: (pack / "MANIFEST.json").write_text("{"), "MANIFEST.json is unusable"),
        (lambda pack: edit_json(pack / "v75/config_qnn.json", npu_model_dir="qnn"), "qnn/qnn/graph0.bin"),
        (claim(min_runtime="2.40.0"), "says QAIRT 2.40.0, and the binaries need 2.47.0"),
        (claim(soc="SM8750"), "says SM8750"),
    ],
)
def test_a_disagreement_is_a_fault(pack, spoil, said):
    spoil(pack)
    assert said in npupack("inspect", pack, status=1).stdout


def test_a_binary_of_other_settings_shows_them_and_does_not_fit_llm_mnn(pack, tmp_path):
    other = build(QWEN3, tmp_path / "other", "--no-check", "--set", "history=64", *UNSHARED)
    shutil.copy(other / GRAPH, pack / GRAPH)
    text = npupack("inspect", pack, status=1).stdout
    assert "weights not shared" in text
    assert "qnn/graph0.bin has another history in part0_s32" in text


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "it is empty"), (LFS_POINTER + b"v1", "Git LFS pointer"), (noise(), "another format")],
    ids=["empty", "pointer", "noise"],
)
def test_a_file_that_is_no_context_binary_is_named(pack, content, said):
    (pack / GRAPH).write_bytes(content)
    for path in (pack / GRAPH, pack):
        message = npupack("inspect", path, status=2).stderr
        assert f"{pack / GRAPH} is not a usable QNN context binary" in message
        assert said in message


def test_a_path_with_nothing_to_read_is_bad_input(tmp_path):
    assert "holds no context binary and no pack" in npupack("inspect", tmp_path, status=2).stderr
    assert "Check the path" in npupack("inspect", tmp_path / "absent", status=2).stderr
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in npupack("inspect", tmp_path / "pipe", status=2).stderr


def test_no_damage_gets_past_as_a_crash_and_no_truncation_passes(built, tmp_path):
    whole, dice = (built / "v75/qnn/graph2.bin").read_bytes(), random.Random(3)
    cuts = [1, 39, 4096, len(whole) - 1, *dice.sample(range(1, len(whole)), 16)]
    contents = [whole[:cut] for cut in cuts]
    for _ in range(60):
        content = bytearray(whole)
        # The description of the graphs lies at the start.
        for place in dice.sample(range(1400), dice.choice((1, 4, 16))):
            content[place] = dice.randrange(256)
        contents.append(content)
    paths = [tmp_path / f"{number}.bin" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    results = Workers().run("Reading", outcomes, embedded_libraries(), paths)
    assert "read" not in [results[path] for path in paths[: len(cuts)]]
    for outcome, path in {outcome: path for path, outcome in results.items()}.items():
        if outcome == "read":
            assert inspect(path)["binary"]["size"] == len(whole)
        else:
            assert f"{path} is not a usable" in npupack("inspect", path, status=2).stderr


def test_the_file_that_crashes_the_library_is_found_among_the_others(built, monkeypatch):
    monkeypatch.setattr(survey, "_read", read_or_crash)
    message = npupack("inspect", built, status=2).stderr
    assert f"{built / 'v81/qnn/graph0.bin'} is not a usable" in message
    assert "crashed with SIGSEGV" in message

"""`npupack check`: the thorough form."""

import json
import re

import numpy as np
import pytest
from jsonschema import validate

from pipeline.files.documents import load_schema
from pipeline.files.hashing import describe_files
from pipeline.mnn.net import Net, read_blob
from pipeline.mnn.schema import OpType
from tests.cli import npupack
from tests.models import FIXTURES, QWEN3, UNSHARED, build, copy_of, edit_json
from tests.packs import edit_manifest


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return build(QWEN3, tmp_path_factory.mktemp("shared"), chip="v75,v81")


@pytest.fixture(scope="module")
def unshared(tmp_path_factory):
    return build(QWEN3, tmp_path_factory.mktemp("unshared"), *UNSHARED)


def check(pack, *options, status=0):
    report = json.loads(npupack("check", pack, "--source", QWEN3, "--json", *options, status=status).stdout)
    validate(report, load_schema("schemas/check.schema.json"))
    return report


def rehash(pack):
    """So that only running the pack can show what was changed."""

    def change(manifest):
        entry = manifest["chips"]["v75"]
        entry["files"] = describe_files(pack, [file["path"] for file in entry["files"]])

    edit_manifest(pack, change)


def test_shared_binaries_are_recompiled_to_the_same_bytes_and_run_for_every_chip(shared):
    report = check(shared)
    assert report["passed"]
    for chip in ("v75", "v81"):
        driven = report["chips"][chip]["driven"]
        assert driven["chunks"] == [[32, 32], [8, 32], [1, 1], [1, 1]]
        assert ["recompiled to the same bytes" in part["ran"] for part in driven["parts"]] == [True] * 3
        assert 0 < max(part["error"] for part in driven["parts"]) < 0.01
        assert driven["kl"] < 0.005


def test_the_report_says_which_files_ran_and_which_did_not(unshared):
    result = npupack("check", unshared, "--source", QWEN3, "--parts", "1", "--tokens", "5")
    assert "Estimated time on the emulator" in result.stderr
    assert "chunks of 5 padded to 32, 1, 1" in result.stdout
    assert "qnn/graph0.bin: its graph description on the host; the file was not run" in result.stdout
    assert "qnn/graph1.bin: the file itself, on the emulator" in result.stdout


def test_the_page_has_its_plots_inside_it_and_text_stays_text(unshared, tmp_path):
    check(unshared, "--parts", "none", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 5
    assert all(
        title in page for title in ("Graph error by layer", "Error by position", "float16 headroom by layer")
    )
    assert not re.search(r'(src|href)="(?!#)', page)

    broken = copy_of(unshared, tmp_path / "<script>")
    (broken / "v75/qnn/graph0.bin").unlink()
    check(broken, "--report", tmp_path / "failed.html", status=1)
    assert "&lt;script&gt;" in (tmp_path / "failed.html").read_text()


def test_a_binary_of_other_weights_is_caught_when_it_runs(unshared, tmp_path):
    pack = copy_of(unshared, tmp_path)
    other = build(FIXTURES / "qwen3-v320-untied-q8", tmp_path / "other", *UNSHARED, "--no-check")
    (pack / "v75/qnn/graph1.bin").write_bytes((other / "v75/qnn/graph1.bin").read_bytes())
    assert "does not match its manifest" in check(pack, status=1)["fault"]
    rehash(pack)
    assert "layer 1, tensor K" in check(pack, status=1)["fault"]


def test_a_shared_binary_with_one_changed_byte_never_passes(shared, tmp_path):
    pack = copy_of(shared, tmp_path)
    content = bytearray((pack / "v75/qnn/graph0.bin").read_bytes())
    content[len(content) // 2] ^= 1
    (pack / "v75/qnn/graph0.bin").write_bytes(content)
    rehash(pack)
    assert (
        "graph0.bin (layer 0) could not be run" in npupack("check", pack, "--source", QWEN3, status=3).stderr
    )


def round_the_tables(net):
    table = read_blob(net.of_kind(OpType.CONST)[0].params)
    table[:] = table.astype(np.float16)


def reverse_the_kv_output(net):
    (concat,) = net.of_kind(OpType.CONCAT)
    concat.inputs[:] = concat.inputs[::-1].copy()


@pytest.mark.parametrize(
    ("change", "fault"), [(round_the_tables, "rotary tables"), (reverse_the_kv_output, "layer 0, tensor K")]
)
def test_a_wrong_llm_mnn_is_caught(change, fault, unshared, tmp_path):
    pack = copy_of(unshared, tmp_path)
    graph = bytearray((pack / "v75/qnn/llm.mnn").read_bytes())
    change(Net(graph))
    (pack / "v75/qnn/llm.mnn").write_bytes(graph)
    rehash(pack)
    assert fault in check(pack, "--parts", "none", status=1)["fault"]


def test_a_dropped_embedding_key_is_caught(unshared, tmp_path):
    pack = copy_of(unshared, tmp_path)
    edit_json(pack / "v75/qnn/llm_config.json", tie_embeddings=None)
    rehash(pack)
    assert "tie_embeddings is None" in check(pack, status=1)["fault"]


def test_a_pack_whose_manifest_has_no_settings_can_be_checked(unshared, tmp_path):
    pack = copy_of(unshared, tmp_path)
    (pack / "MANIFEST.json").unlink()
    npupack("manifest", pack, "--source", QWEN3)
    parts = check(pack, "--parts", "0", "--tokens", "3")["chips"]["v75"]["driven"]["parts"]
    assert "the file itself" in parts[0]["ran"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "Name that folder with --source"),
        (("--source", FIXTURES / "qwen3-v340-q4"), "is not the source of"),
        (("--source", QWEN3, "--chip", "v73"), "has no v73"),
        (("--source", QWEN3, "--parts", "7"), "Its parts are 0 to 2"),
        (("--source", QWEN3, "--parts", "2-1"), "expected graph numbers"),
        (("--source", QWEN3, "--tokens", "127"), "Give 126 or fewer"),
        (("--report", "no/such/folder.html"), "does not exist"),
    ],
)
def test_bad_usage_is_told_before_any_work(options, message, unshared):
    assert message in npupack("check", unshared, *options, status=2).stderr

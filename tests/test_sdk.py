"""The SDK route on the stand-in, which shows npupack's side of it and not the real generator's."""

import json
import re
import shutil

import numpy as np
import pytest
from jsonschema import Draft7Validator

from pipeline.chips import CHIPS
from pipeline.jobs.workers import Workers
from pipeline.pack.manifest import read_manifest
from pipeline.qnn.compiler import embedded_libraries
from tests.cli import npupack
from tests.conftest import REAL_SDK
from tests.models import QWEN3, SMALL, UNSHARED, build
from tests.packs import read_files
from tests.standins.sdk import CALLS, FAULT, GENERATOR, LIBRARIES, make_sdk, read_calls, relabel
from tests.standins.sdk_children import emulate

AWKWARD = "QAIRT 2,47: été"


@pytest.fixture
def sdk(tmp_path):
    return make_sdk(tmp_path / "sdk")


@pytest.fixture(scope="module")
def all_chips(tmp_path_factory):
    """A pack for every chip, with the SDK, the cache and the output under an awkward name, and the calls."""
    root = tmp_path_factory.mktemp("all") / AWKWARD
    env = {"QNN_SDK_ROOT": make_sdk(root / "sdk"), "NPUPACK_CACHE": root / "cache", CALLS: root / "calls"}
    pack = build(QWEN3, root / "dist", "--no-check", chip="all", env={k: str(v) for k, v in env.items()})
    return pack, read_calls(root / "calls")


def inspect(path, *options):
    return json.loads(npupack("inspect", path, "--json", *options).stdout)


def test_each_chip_gets_binaries_for_its_own_soc(all_chips):
    (pack,) = inspect(all_chips[0])["packs"]
    found = [{(binary["chip"], binary["soc_model"]) for binary in chip["binaries"]} for chip in pack["chips"]]
    assert found == [{("v73", 43)}, {("v75", 57)}, {("v79", 69)}, {("v81", 87)}]


def test_the_manifest_takes_the_build_id_from_the_binaries_and_not_from_sdk_yaml(all_chips):
    pack, _ = all_chips
    entry, binary = read_manifest(pack)["chips"]["v81"], (pack / "v81/qnn/graph0.bin").read_bytes()
    assert entry["build"]["compiler"] == "sdk"
    assert entry["build"]["build_id"].encode() in binary
    assert entry["min_runtime"] == "2.47.0"


def test_a_parts_dlcs_are_written_once_for_all_chips(all_chips):
    dlcs = [json.dumps(call["dlcs"]) for call in all_chips[1]]
    assert sorted(map(dlcs.count, set(dlcs))) == [len(CHIPS)] * 3


def test_the_config_fits_the_schema_inside_qualcomms_extension_library(all_chips):
    library = (embedded_libraries() / "libQnnHtpNetRunExtensions.so").read_bytes()
    (text,) = (text for text in library.split(b"\0") if b'"graph_names": {' in text)
    config = next(config for config in all_chips[1][0]["configs"] if "graphs" in config)
    Draft7Validator(json.loads(text)).validate(config)
    assert set(re.findall(r'"(\w+)":', json.dumps(config))) <= set(re.findall(r'"(\w+)":', text.decode()))


def test_other_folders_and_another_cache_give_the_same_bytes(all_chips, sdk, tmp_path, empty_cache):
    again = build(QWEN3, tmp_path / "dist", "--no-check", "--sdk", sdk, chip="v79")
    assert read_files(again / "v79") == read_files(all_chips[0] / "v79")


def test_a_build_names_its_compiler_and_passes_the_check(sdk, tmp_path):
    result = npupack("build", QWEN3, "--chip", "v75", "--out", tmp_path, "--sdk", sdk, "--json", *SMALL)
    assert "Compiler: the SDK's qnn-context-binary-generator, QAIRT v2.47" in result.stderr
    check = json.loads(result.stdout)["packs"][0]["manifest"]["chips"]["v75"]["check"]
    assert max(check["emulator"]["error_by_chunk"].values()) < 0.01
    assert check["emulator"]["weights_shared"] is False


def test_its_binaries_compute_what_the_embedded_compilers_do(sdk, tmp_path):
    def outputs(name, *options):
        pack = build(QWEN3, tmp_path / name, "--no-check", *UNSHARED, *options)
        return Workers().run("Emulating", emulate, embedded_libraries(), sorted(pack.glob("v75/qnn/*.bin")))

    ours, embedded = outputs("by-sdk", "--sdk", sdk), outputs("embedded")
    assert ours.keys() == embedded.keys()
    assert {("part0_s32", "hidden_out"), ("part1_s1", "_mnn_o1"), ("part2_s1", "logits")} <= ours.keys()
    for key, wanted in embedded.items():
        assert np.abs(ours[key] - wanted).max() < 0.005 * np.abs(wanted).max(), key


def test_llm_mnn_follows_the_order_in_which_the_generator_wrote_the_graphs(
    all_chips, sdk, tmp_path, empty_cache
):
    pack = build(QWEN3, tmp_path / "dist", "--no-check", "--sdk", sdk, env={FAULT: "another order"})
    report = inspect(pack / "v75")
    assert [graph["name"] for graph in report["chip"]["binaries"][0]["graphs"]] == ["part0_s1", "part0_s32"]
    assert report["agrees"]
    shutil.copy(all_chips[0] / "v75/qnn/llm.mnn", pack / "v75/qnn")
    assert (
        "qnn/llm.mnn expects ['part0_s32', 'part0_s1']" in npupack("inspect", pack / "v75", status=1).stdout
    )


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda sdk: (sdk / GENERATOR).unlink(), f"lacks {GENERATOR}"),
        (lambda sdk: (sdk / LIBRARIES / "libQnnIr.so").unlink(), f"lacks {LIBRARIES}/libQnnIr.so"),
        (lambda sdk: (sdk / LIBRARIES / "libQnnModelDlc.so").unlink(), "libQnnModelDlc.so"),
        (lambda sdk: (sdk / GENERATOR).chmod(0o644), "chmod +x"),
        (lambda sdk: (sdk / "lib/onnxruntime_qnn.libs").unlink(), "cannot be loaded: libc++"),
        # Only the label changes here. test_qairt_releases.py runs the libraries of other releases.
        (lambda sdk: relabel(sdk, "libQnnIr.so", "2.52"), "is QAIRT v2.52.0"),
        (lambda sdk: relabel(sdk, "libQnnIr.so", "2.51"), "(API 2.36), whose struct layouts"),
        (lambda sdk: relabel(sdk, "libQnnIr.so", "2.40"), "(API 2.36), whose struct layouts"),
    ],
)
def test_an_unusable_sdk_is_an_error_and_never_a_switch_of_compilers(sdk, tmp_path, spoil, said):
    spoil(sdk)
    message = build(QWEN3, tmp_path / "dist", status=2, env={"QNN_SDK_ROOT": str(sdk)})
    assert said in message
    assert str(sdk) in message
    assert not (tmp_path / "dist").exists()


def test_an_sdk_newer_than_the_recipes_runtime_is_refused_before_any_download(sdk, tmp_path):
    message = build("qwen3-0.6b", tmp_path / "dist", "--sdk", sdk, status=2)
    assert "ship QAIRT 2.40, which cannot load binaries from the SDK's" in message
    assert not (tmp_path / "dist").exists()


@pytest.mark.skipif(not REAL_SDK, reason="QNN_SDK_ROOT names no SDK")
def test_a_real_sdk_builds_a_checked_pack_for_every_chip(tmp_path, empty_cache):
    pack = build(QWEN3, tmp_path / "dist", "--sdk", REAL_SDK, chip="all")
    chips = read_manifest(pack)["chips"]
    assert chips.keys() == CHIPS.keys()
    assert all(entry["check"]["passed"] and entry["build"]["compiler"] == "sdk" for entry in chips.values())
    assert inspect(pack, "--sdk", REAL_SDK)["agrees"]

"""Other QAIRT releases, for real. QAIRT_WHEELS lists folders with an onnxruntime-qnn each (docs/sdk.md)."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from pipeline.jobs.workers import Workers
from pipeline.pack.manifest import read_manifest
from pipeline.qnn.compiler import embedded_libraries
from pipeline.settings import SCHEMES
from tests.cli import npupack
from tests.models import QWEN3, UNSHARED, build
from tests.standins.sdk import make_sdk
from tests.standins.sdk_children import emulate

WHEELS = [folder for folder in os.environ.get("QAIRT_WHEELS", "").split(os.pathsep) if folder]
pytestmark = pytest.mark.parametrize("wheel", WHEELS, ids=lambda folder: Path(folder).name)


def libraries_of(wheel):
    return Path(wheel).absolute() / "onnxruntime_qnn"


def outputs(pack, libraries):
    return Workers().run("Emulating", emulate, libraries, sorted(pack.glob("v75/qnn/*.bin")))


def assert_alike(found, expected):
    assert found.keys() == expected.keys() and found
    for key, wanted in expected.items():
        assert np.abs(found[key].astype(float) - wanted).max() <= 0.005 * np.abs(wanted).max(), key


def test_its_sdk_builds_a_checked_pack_that_reads_back_as_each_chip(wheel, tmp_path):
    sdk = make_sdk(tmp_path / "sdk", libraries_of(wheel))
    pack = build(QWEN3, tmp_path / "dist", "--sdk", sdk, chip="all")
    library = (libraries_of(wheel) / "libQnnHtp.so").read_bytes()
    for entry in read_manifest(pack)["chips"].values():
        assert entry["check"]["passed"] and entry["build"]["build_id"].encode() in library
    # The embedded release reads them too, so a number that both sides misplace alike would show.
    for reader in (["--sdk", sdk], []):
        (report,) = json.loads(npupack("inspect", pack, "--json", *reader).stdout)["packs"]
        socs = [{binary["soc_model"] for binary in chip["binaries"]} for chip in report["chips"]]
        assert socs == [{43}, {57}, {69}, {87}]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_its_emulator_runs_our_binaries_and_its_own_alike(wheel, scheme, tmp_path):
    options = ("--no-check", *UNSHARED, "--set", f"scheme={scheme}", "--set", "layout=handoff")
    ours = build(QWEN3, tmp_path / "ours", *options)
    sdk = make_sdk(tmp_path / "sdk", libraries_of(wheel))
    theirs = build(QWEN3, tmp_path / "theirs", *options, "--sdk", sdk)
    expected = outputs(ours, embedded_libraries())
    assert_alike(outputs(ours, libraries_of(wheel)), expected)
    assert_alike(outputs(theirs, libraries_of(wheel)), expected)

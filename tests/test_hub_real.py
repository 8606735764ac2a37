"""The read side against the real Hub. Set NPUPACK_TEST_HUB=1 to run it; it streams 270 MB."""

import hashlib
import os

import pytest

from pipeline.hub.client import resolve_revision
from pipeline.hub.tree import HubTree
from pipeline.hub.upstream import Upstream
from tests.cli import npupack

pytestmark = pytest.mark.skipif(os.environ.get("NPUPACK_TEST_HUB") != "1", reason="needs NPUPACK_TEST_HUB=1")
REPO, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
WEIGHTS = {
    "path": "model.safetensors",
    "sha256": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    "size": 269060552,
}


def upstream_faults(*files):
    manifest = {"pack": "Smol", "pairs_with": {"repo": REPO, "revision": REVISION, "files": list(files)}}
    return [(each.level, each.kind) for each in Upstream(deep=False).check(manifest) if REVISION in each.path]


def test_a_paired_revision_is_confirmed_from_the_listing_and_the_small_files():
    config = HubTree(REPO, resolve_revision(REPO, REVISION)).read("config.json")
    entry = {"path": "config.json", "sha256": hashlib.sha256(config).hexdigest(), "size": len(config)}
    assert upstream_faults(WEIGHTS, entry) == []
    assert (
        upstream_faults(WEIGHTS | {"sha256": "0" * 64}, entry | {"sha256": "0" * 64})
        == [("fault", "sha256")] * 2
    )


def test_streamed_weights_have_the_listed_hash():
    assert HubTree(REPO, REVISION, deep=True).hashes([WEIGHTS["path"]]) == {
        WEIGHTS["path"]: WEIGHTS["sha256"]
    }


def test_a_repository_without_packs_is_nothing_to_audit():
    assert "Nothing to audit" in npupack("audit", f"{REPO}@{REVISION}", status=2).stderr

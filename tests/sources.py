"""A stand-in Hub with models on it, and recipes for them."""

import pytest
import tomli_w

from tests.standins.hub import serve

REPO = "owner/Tiny"
CARD = "---\nlicense: mit\nbase_model:\n- maker/Base\n---\n# Tiny\n"
MNN_FILES = ["config.json", "llm.mnn", "llm.mnn.weight", "llm_config.json", "tokenizer.txt"]


@pytest.fixture(name="hub")
def hub_fixture(monkeypatch, tmp_path, empty_cache):
    """Also moves into an empty working folder."""
    monkeypatch.chdir(tmp_path)
    with serve(monkeypatch, tmp_path) as hub:
        yield hub


def fetched(hub):
    """The names of the files that were asked for."""
    return {path.rpartition("/")[2] for path in hub.asked("resolve")}


def write_recipe(path, revision, **source):
    document = {"schema_version": 1, "pack": "Tiny", "source": {"repo": REPO, "revision": revision, **source}}
    path.write_text(tomli_w.dumps(document))
    return path

from dataclasses import replace

import pytest

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.hashing import describe_files
from pipeline.pack.manifest import read_manifest
from pipeline.recipe import Origin, load_recipe
from pipeline.source import fetch
from pipeline.source.card import with_card
from pipeline.source.locate import locate
from tests.cli import npupack
from tests.models import CHECKPOINT, QWEN3, build, copy_of, edit_json
from tests.sources import CARD, MNN_FILES, REPO, fetched, hub_fixture, write_recipe  # noqa: F401

FILES = describe_files(QWEN3, MNN_FILES)


def spoil(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_short_revision_builds_as_its_full_commit_and_rebuilds_with_no_network(hub, tmp_path):
    commit = hub.seed(REPO, QWEN3)
    hub.seed(REPO, {"llm.mnn.weight": b"a later upload"})
    recipe = write_recipe(tmp_path / "r.toml", commit[:8])
    pack = build(recipe, tmp_path / "dist", "--no-check")
    first = read_manifest(pack)
    assert first["pairs_with"] == {"repo": REPO, "revision": commit, "files": FILES}
    hub.requests.clear()
    assert read_manifest(build(recipe, tmp_path / "dist", "--no-check")) == first
    assert hub.requests == []


def test_only_what_a_build_reads_is_fetched_and_the_card_is_not_listed(hub):
    hub.seed(REPO, QWEN3)
    hub.seed(REPO, {"README.md": CARD, "llm.mnn.json": "{}", "onnx/model.bin": b"x", "m.gguf": b"x"})
    assert locate(Origin(REPO), print).files == FILES
    assert fetched(hub) == {*MNN_FILES, "README.md"}


def test_a_cached_commit_and_its_card_need_no_network(hub):
    hub.seed(REPO, QWEN3)
    recipe = load_recipe(f"{REPO}@{hub.seed(REPO, {'README.md': CARD})}")
    first = locate(recipe.origin, print)
    hub.requests.clear()
    assert locate(recipe.origin, print) == first
    credited = with_card(recipe, first)
    assert (credited.license, credited.credits[1]) == ("mit", "Derived from maker/Base")
    assert with_card(replace(recipe, license="apache-2.0"), first).license == "apache-2.0"
    assert hub.requests == []


def test_a_branch_is_asked_for_every_time(hub):
    hub.seed(REPO, QWEN3)
    locate(Origin(REPO, "main"), print)
    moved = hub.seed(REPO, {"README.md": CARD})
    assert locate(Origin(REPO, "main"), print).revision == moved


@pytest.mark.parametrize("name", ["llm.mnn.weight", "tokenizer.txt"])
def test_a_corrupted_download_is_fetched_once_more_and_never_used(name, hub):
    origin = Origin(REPO, hub.seed(REPO, QWEN3))
    hub.fail("resolve", "corrupt", containing=name)
    with pytest.raises(CouldNotFinish, match=f"{name} arrived with another hash"):
        locate(origin, print)
    hub.faults.clear()
    assert locate(origin, print).files == FILES


@pytest.mark.parametrize("lists_sha256", [True, False])
def test_a_file_spoiled_in_the_hubs_cache_is_replaced(lists_sha256, hub):
    origin = Origin(REPO, hub.seed(REPO, QWEN3))
    hub.repos[REPO].lists_sha256 = lists_sha256
    spoil(locate(origin, print).folder / "llm.mnn.weight")
    assert locate(origin, print).files == FILES


def test_a_download_that_the_recipes_hashes_contradict_is_refused(hub):
    origin = Origin(REPO, hub.seed(REPO, QWEN3), files=[{**FILES[1], "sha256": "0" * 64}])
    with pytest.raises(BadInput, match=r"llm\.mnn has another sha256"):
        locate(origin, print)


def test_a_recipe_for_an_older_runtime_stops_at_once_and_names_both_ways_on(hub):
    said = npupack("build", "qwen3-1.7b", "--chip", "v75", status=2).stderr
    assert "QNN_SDK_ROOT" in said and "RUNTIME=2.47" in said
    assert hub.requests == []


def test_a_refused_download_names_the_repository_and_source(hub, tmp_path):
    hub.fail("*", 403)
    said = npupack("build", "qwen3-1.7b", "--chip", "v75", "--set", "runtime=2.47", status=3).stderr
    assert "darkmaniac7/Qwen3-1.7B-MNN-HQQ: the Hub answered 403" in said and "--source" in said
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 8}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn rope scaling"),
        ({"model_type": "qwen3_moe"}, "mixture of experts"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        ({"model_type": "qwen2_vl", "vision_config": {"depth": 2}}, "vision model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(changes, words, hub, tmp_path):
    folder = copy_of(CHECKPOINT, tmp_path)
    edit_json(folder / "config.json", **changes)
    hub.seed(REPO, folder)
    assert words in build(REPO, tmp_path / "dist", status=2)
    assert fetched(hub) == {"config.json"}


def test_a_copy_is_proved_by_the_recipes_hashes_alone_when_they_cover_every_file(hub):
    source = locate(Origin(REPO, "a" * 40, files=FILES), print, QWEN3)
    assert (source.repo, source.revision, hub.requests) == (REPO, "a" * 40, [])


def test_a_copy_is_proved_by_the_hub_once_and_with_no_download(hub):
    commit = hub.seed(REPO, QWEN3)
    origin = Origin(REPO, commit[:8], files=FILES[1:3])
    assert locate(origin, print, QWEN3).revision == commit
    assert fetched(hub) == set()
    hub.requests.clear()
    assert (locate(origin, print, QWEN3).revision, hub.requests) == (commit, [])


@pytest.mark.parametrize("pinned", [FILES, FILES[:1], []])
def test_a_wrong_copy_is_refused_even_after_a_right_one(pinned, hub, tmp_path):
    origin, copy = Origin(REPO, hub.seed(REPO, QWEN3), files=pinned), copy_of(QWEN3, tmp_path)
    locate(origin, print, copy)
    spoil(copy / "llm.mnn.weight")
    with pytest.raises(BadInput, match=r"llm\.mnn\.weight (differs|has another sha256)"):
        locate(origin, print, copy)


def test_a_copy_without_its_chat_template_is_not_the_revision(hub, tmp_path):
    origin, copy = Origin(REPO, hub.seed(REPO, CHECKPOINT)), copy_of(CHECKPOINT, tmp_path)
    (copy / "tokenizer_config.json").unlink()
    with pytest.raises(BadInput, match=r"tokenizer_config\.json is missing"):
        locate(origin, print, copy)


@pytest.mark.parametrize("fault", ["cut", "hang", 403, 404, "no hashes"])
def test_a_copy_that_nothing_proves_claims_no_revision(fault, hub, monkeypatch):
    origin, said = Origin(REPO, hub.seed(REPO, QWEN3), files=FILES[1:3]), []
    if fault == "no hashes":
        hub.repos[REPO].lists_sha256 = False
    else:
        monkeypatch.setattr(fetch, "PATIENCE", 0.2)
        hub.fail("*", fault)
    assert (
        locate(origin, said.append, QWEN3).pairing.items()
        >= {"repo": None, "revision": None, "files": FILES}.items()
    )
    assert "will name no revision" in said[0]


def test_with_the_hub_out_of_reach_a_copy_builds_after_one_try(hub, tmp_path):
    hub.fail("*", "cut")
    recipe = write_recipe(tmp_path / "r.toml", "15ab6d1d")
    pack = build(recipe, tmp_path / "dist", "--no-check", "--source", QWEN3)
    assert read_manifest(pack)["pairs_with"]["revision"] is None
    assert len(hub.requests) == 1

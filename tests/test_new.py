import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from pipeline.mnn.model import read_model
from pipeline.pack.manifest import read_manifest
from pipeline.recipe import load_recipe
from pipeline.settings import LAYOUTS, SCHEMES, Quantization, Settings
from pipeline.source import pin
from pipeline.source.locate import locate
from tests.cli import npupack
from tests.ggufs import write_gguf
from tests.models import CHECKPOINT, FIXTURES, QWEN3, SMALL, build, copy_of, edit_json, random_checkpoint
from tests.sources import CARD, REPO, fetched, hub_fixture  # noqa: F401

pytestmark = pytest.mark.usefixtures("hub")
BASE_INSTALL = (
    "import sys;"
    "sys.modules.update(dict.fromkeys(['numpy', 'torch', 'transformers', 'gguf', 'flatbuffers']));"
    "from pipeline.cli.main import main; main()"
)


def on_base_install(*arguments):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", BASE_INSTALL, *arguments, "--json"]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("model", [QWEN3, CHECKPOINT], ids=["mnn", "transformers"])
def test_a_recipe_pins_all_that_a_build_reads_without_fetching_weights(model, hub):
    hub.seed(REPO, model)
    commit = hub.seed(REPO, {"README.md": CARD})
    assert "supported  yes" in npupack("new", "tiny", "--from", REPO).stdout
    assert not fetched(hub) & {"llm.mnn.weight", "model.safetensors"}
    recipe = load_recipe("tiny")
    assert (recipe.pack, recipe.origin.revision, recipe.license) == ("Tiny-catalogpair", commit, "mit")
    assert recipe.credits == ["owner/Tiny, published by owner", "Derived from maker/Base"]
    assert recipe.origin.files == locate(recipe.origin, print).files


def test_weights_are_fetched_where_the_hub_lists_no_hash(hub):
    commit = hub.seed(REPO, QWEN3)
    hub.repos[REPO].lists_sha256 = False
    assert "no sha256 for llm.mnn.weight" in npupack("new", "tiny", "--from", f"{REPO}@{commit[:8]}").stderr
    assert locate(load_recipe("tiny").origin, print, QWEN3).revision == commit


def test_a_local_folders_recipe_builds_and_credits_its_card(tmp_path):
    folder = copy_of(QWEN3, tmp_path).rename(tmp_path / 'mon "modèle" 1')
    (folder / "README.md").write_text(CARD)
    report = json.loads(npupack("new", "mine", "--from", folder, "--json").stdout)
    assert report["recipe"]["source"]["path"] == f"../{folder.name}"
    manifest = read_manifest(build("mine", tmp_path / "dist", "--no-check"))
    assert (manifest["license"], manifest["credits"]) == ("mit", ["Derived from maker/Base"])


def test_a_missing_licence_is_said_and_not_guessed():
    assert "none found" in npupack("new", "mine", "--from", QWEN3).stdout
    assert load_recipe("mine").license is None


def test_a_recipe_is_never_overwritten(hub):
    npupack("new", "mine", "--from", QWEN3)
    before = Path("packs/mine.toml").read_bytes()
    assert "already exists" in npupack("new", "mine", "--from", REPO, status=2).stderr
    assert (Path("packs/mine.toml").read_bytes(), hub.requests) == (before, [])


@pytest.mark.parametrize("name", ["../up", "a b", "", "x.toml", ".hidden"])
def test_a_name_that_build_would_not_find_is_refused(name):
    assert "cannot name a recipe" in npupack("new", name, "--from", QWEN3, status=2).stderr


def test_an_unsupported_or_refused_model_leaves_no_recipe(hub):
    hub.seed(REPO, FIXTURES / "refuse-qwen3-moe-v361")
    assert "mixture of experts" in npupack("new", "tiny", "--from", REPO, status=2).stderr
    assert fetched(hub) == {"config.json", "llm_config.json"}
    hub.fail("*", 403)
    assert f"{REPO}: the Hub answered 403" in npupack("new", "tiny", "--from", REPO, status=3).stderr
    assert not Path("packs").exists()


def test_the_settings_are_written_with_a_line_on_each_choice():
    npupack("new", "mine", "--from", QWEN3)
    text, recipe = Path("packs/mine.toml").read_text(), load_recipe("mine")
    assert tomllib.loads(text)["settings"] == {"layout": "standalone", "scheme": "fp16", "runtime": "2.47"}
    assert all(f"#   {choice}: " in text for choice in (*LAYOUTS, *SCHEMES))
    assert (recipe.settings, recipe.quantization) == (Settings(), Quantization())


def test_a_model_that_only_dropin_builds_gets_that_layout_and_pins_its_vision_half(hub, tmp_path):
    folder = copy_of(FIXTURES / "refuse-gemma3-sliding-v361", tmp_path)
    edit_json(folder / "llm_config.json", is_visual=True)
    hub.seed(REPO, folder)
    hub.seed(REPO, {"visual.mnn": b"graph", "visual.mnn.weight": b"weights"})
    assert "layout=dropin" in npupack("new", "tiny", "--from", REPO, "--layout", "handoff", status=2).stderr
    assert "layout dropin" in npupack("new", "tiny", "--from", REPO).stdout
    recipe = load_recipe("tiny")
    assert (recipe.settings.layout, recipe.pack) == ("dropin", "Tiny-catalogpair-dropin")
    assert {"visual.mnn", "visual.mnn.weight"} < {file["path"] for file in recipe.origin.files}


def test_four_bits_get_hqq_and_an_8_bit_head_and_the_build_says_what_they_cost(tmp_path):
    assert "Leave out --bits" in npupack("new", "mine", "--from", QWEN3, "--bits", 4, status=2).stderr
    npupack(
        "new", "mine", "--from", random_checkpoint(tmp_path / "model", tie_word_embeddings=False), "--bits", 4
    )
    said = npupack("build", "mine", "--chip", "v75", "--no-check", *SMALL).stdout
    (pack,) = Path("dist").glob("model-*")
    cpu, linears = read_manifest(pack)["cpu"]["build"], read_model(pack / "cpu").tensors.linears
    assert cpu["quantization"] == {"bits": 4, "block": 64, "symmetric": False, "hqq": True, "head_bits": 8}
    assert {name for name, matrix in linears.items() if matrix.bits == 8} == {"lm_head"}
    assert f"picks the source's next token in {cpu['check']['top1']:.0%} of cases" in said


def test_one_gguf_of_many_is_chosen_and_judged_by_its_start(hub, tmp_path, monkeypatch):
    good = write_gguf(CHECKPOINT, tmp_path / "a.gguf").read_bytes()
    bad = write_gguf(CHECKPOINT, tmp_path / "b.gguf", metadata={"expert_count": 4}).read_bytes()
    hub.seed(REPO, {"f32/m-F32.gguf": good, "moe.gguf": bad})
    monkeypatch.setattr(pin, "GGUF_HEADER_BYTES", 20_000)
    new = ("new", "tiny", "--from", REPO)
    assert "--file" in npupack(*new, status=2).stderr
    assert "Did you mean moe.gguf?" in npupack(*new, "--file", "mo.gguf", status=2).stderr
    assert "mixture of experts" in npupack(*new, "--file", "moe.gguf", status=2).stderr
    npupack(*new, "--file", "f32/m-F32.gguf")
    recipe = load_recipe("tiny")
    source = locate(recipe.origin, print)
    assert (recipe.pack, (source.folder / source.names[0]).read_bytes()) == ("m-F32-catalogpair", good)


@pytest.mark.parametrize("source", [["b.gguf"], [".", "--file", "b.gguf"]])
def test_a_local_gguf_is_pinned_among_others(source, tmp_path):
    (tmp_path / "a.gguf").write_text("another")
    write_gguf(CHECKPOINT, tmp_path / "b.gguf")
    npupack("new", "tiny", "--from", *source)
    assert locate(load_recipe("tiny").origin, print).names == ["b.gguf"]


def test_new_and_list_work_on_the_base_install(hub):
    hub.seed(REPO, CHECKPOINT)
    hub.seed("owner/Tiny-GGUF", {"m.gguf": b"GGUF"})
    assert on_base_install("new", "tiny", "--from", REPO)["supported"] is True
    assert on_base_install("new", "gguf", "--from", "owner/Tiny-GGUF")["supported"] is None
    assert {"tiny", "gguf", "smollm2-135m"} < {each["name"] for each in on_base_install("list")["recipes"]}

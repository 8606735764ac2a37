import pytest

from pipeline.files.hashing import LFS_POINTER
from pipeline.recipe import Origin, load_recipe
from pipeline.source.card import read_card, with_card
from pipeline.source.locate import locate
from tests.models import CHECKPOINT, QWEN3, build, copy_of, random_checkpoint
from tests.sources import CARD

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "Git LFS pointer": lambda path: path.write_bytes(LFS_POINTER + b"v1\noid sha256:00\nsize 9\n"),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("model", "name"), [(QWEN3, "llm.mnn"), (QWEN3, "llm.mnn.weight"), (CHECKPOINT, "model.safetensors")]
)
def test_a_damaged_file_is_named_and_nothing_is_written(model, name, damage, tmp_path):
    folder = copy_of(model, tmp_path)
    DAMAGE[damage](folder / name)
    said = build(folder, tmp_path / "dist", status=2).splitlines()[-1].replace(str(tmp_path), "")
    assert name in said and damage in said
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_json_file_of_a_checkpoint_is_named(name, tmp_path):
    folder = copy_of(CHECKPOINT, tmp_path)
    DAMAGE["truncated"](folder / name)
    assert str(folder / name) in build(folder, tmp_path / "dist", status=2)


def test_every_shard_is_listed_and_a_missing_one_is_named(tmp_path):
    folder = random_checkpoint(tmp_path / "model", shard_size="200KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 1 and {path.name for path in shards} < set(locate(Origin(path=folder), print).names)
    shards[1].unlink()
    assert f"{shards[1]} is missing" in build(folder, tmp_path / "dist", status=2)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.gguf", "b.gguf"], "several GGUF files (a.gguf, b.gguf)"),
        (["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"], "llama-gguf-split --merge"),
        (["pytorch_model.bin"], "saved as safetensors"),
    ],
)
def test_a_folder_without_one_model_says_what_it_holds(names, words, tmp_path):
    for name in names:
        (tmp_path / name).write_text("x")
    assert words in build(tmp_path, tmp_path / "dist", status=2)


def test_a_folder_has_a_card_and_a_lone_gguf_file_has_none(tmp_path):
    (tmp_path / "README.md").write_bytes(CARD.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "m.gguf").write_text("x")
    recipes = [load_recipe(str(path)) for path in (tmp_path, tmp_path / "m.gguf")]
    folder, file = (with_card(recipe, locate(recipe.origin, print)) for recipe in recipes)
    assert (folder.license, folder.credits) == ("mit", ["Derived from maker/Base"])
    assert (file.license, file.credits) == (None, [])


@pytest.mark.parametrize(
    ("front", "wanted"),
    [
        ("license: [mit]", ("mit", [])),
        ("license: [mit, llama3.2]", ("other", ["Licence terms: mit, llama3.2"])),
        (
            "license: other\nlicense_name: qwen\nlicense_link: LICENSE",
            ("other", ["Licence terms: qwen, LICENSE"]),
        ),
        ("license: {a: 1}\nbase_model: [3, null]", (None, [])),
        ('license: "a\\nb"', (None, [])),
        ("license: [", (None, [])),
    ],
)
def test_a_card_gives_what_it_plainly_says_and_nothing_else(front, wanted, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{front}\n---\n")
    assert read_card(tmp_path / "README.md", None) == wanted

import random
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from pipeline.errors import BadInput
from pipeline.files.paths import DATA
from pipeline.recipe import Origin, Recipe, default_pack_name, load_recipe, parse_origin, read_recipe
from pipeline.settings import Quantization, Settings
from tests.cli import npupack

FROZEN = Path(__file__).with_name("recipe_v1.toml")
TEXT = FROZEN.read_text(encoding="utf-8")
SHIPPED = {
    "qwen3-1.7b": ("Qwen3-1.7B-MNN-HQQ", "darkmaniac7", "15ab6d1d", "2.40"),
    "qwen3-1.7b-taobao": ("Qwen3-1.7B-MNN", "taobao-mnn", "1b12fe7da4acff8593fd20cc6007f0fa85c02682", "2.40"),
    "qwen3-4b-abliterated": ("Qwen3-4B-abliterated-MNN", "darkmaniac7", "edba0fdb", "2.40"),
    "qwen3-0.6b": ("Qwen3-0.6B-MNN", "taobao-mnn", "34dfccda1187ded6e07ea06426da576b0b793c6b", "2.40"),
    "smollm2-135m": (
        "SmolLM2-135M-Instruct",
        "HuggingFaceTB",
        "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        None,
    ),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content):
    Path("r.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe("r.toml")


def test_a_version_1_recipe_opens_in_every_release():
    files = [{"path": "config.json", "sha256": "a" * 64, "size": 861}]
    origin = Origin("owner/Frozen-1B", "0123456789abcdef0123456789abcdef01234567", None, files)
    assert load_recipe(str(FROZEN)) == Recipe(
        str(FROZEN), "Frozen-1B-catalogpair", origin, "2.40", Settings(1024, (64, 1), False),
        Quantization(4, 64, False), "apache-2.0", ["Frozen 1B, modèle d'essai"],
    )  # fmt: skip


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_pairs_with_the_published_download(name):
    model, owner, revision, runtime = SHIPPED[name]
    recipe = load_recipe(name)
    assert (recipe.pack, str(recipe.origin)) == (f"{model}-catalogpair", f"{owner}/{model}@{revision}")
    assert (recipe.runtime, recipe.license) == (runtime, "apache-2.0")
    assert recipe.settings == Settings(2048, (128, 1), True)
    assert ("Hugging Face" if "smol" in name else "Qwen team, Alibaba Cloud") in recipe.credits[0]
    assert ("huihui-ai" in str(recipe.credits)) == ("abliterated" in name)
    assert ("taobao-mnn team" in str(recipe.credits)) == (owner == "taobao-mnn")


def test_the_known_hashes_are_pinned():
    assert [tuple(entry.values()) for entry in load_recipe("qwen3-0.6b").origin.files] == [
        ("llm.mnn", "d426c65a5159c938ccc237cdfbd982137f276804f27b414ca0ecf3fc0a660f8c", 461520),
        ("llm.mnn.weight", "953afb7e0165818add34a7a6caf0af5d0ed9428da102eb22c9b98ee9da292e9f", 450810338),
    ]


@pytest.mark.parametrize("path", sorted((DATA / "packs").glob("*.toml")), ids=lambda path: path.stem)
def test_every_recipe_in_packs_is_valid(path):
    assert load_recipe(path.stem).pack.removesuffix("-dropin") == read_recipe(path)["pack"]


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        (["smolm2-135m", "--chip", "v75"], "smollm2-135m"),
        (["Qwen3-1.7B", "--chip", "v75"], "qwen3-1.7b"),
        (["smollm2-135m", "--chip", "75"], "v75"),
        (["smollm2-135m", "--chip", "v75", "--set", "histroy=512"], "history"),
    ],
)
def test_a_mistyped_name_gets_the_nearest_valid_one(arguments, nearest):
    assert f"Did you mean {nearest}?" in npupack("build", *arguments, status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("license", "licence", "Did you mean license?"),
        ("share_weights", "shared_weights", "Did you mean share_weights?"),
        ("[settings]", "[setting]", "Did you mean settings?"),
        ("revision", "revison", "Did you mean revision?"),
        ('"2.40"', "2.40", "in quotes"),
        ('4567"', '4567\\n"', "source.revision"),
        ('"0123456789abcdef0123456789abcdef01234567"', '"main"', "a commit id"),
        ('"Frozen-1B-catalogpair"', '"../up"', "a folder name"),
        ("[source]", '[source]\npath = "here"', "either repo and revision, or path"),
        ("[1, 64]", "[64, 32]", "one of them 1"),
        ("1024", "32", "do not fit"),
        ("schema_version = 1", "schema_version = 2", "Upgrade npupack"),
        ("schema_version = 1", 'schema_version = "1"', "without quotes"),
        ("[cpu]", "[cpu", "line 20"),
    ],
)
def test_a_fault_is_named_with_its_file(old, new, words):
    with pytest.raises(BadInput) as caught:
        load(TEXT.replace(old, new))
    assert words in str(caught.value) and "r.toml" in str(caught.value)


def test_a_bom_and_crlf_change_nothing():
    assert load(TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == load(TEXT)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_and_not_misread(encoding):
    with pytest.raises(BadInput, match="UTF-8"):
        load(TEXT.encode(encoding))


def test_a_path_is_relative_to_its_recipe_whatever_the_folders_are_called():
    folder = Path("mes recettes é")
    (folder / "modèle 1").mkdir(parents=True)
    (folder / "r.toml").write_text('schema_version = 1\npack = "p"\nsource.path = "modèle 1"', "utf-8")
    origin = load_recipe(str(folder / "r.toml")).origin
    assert origin.path.samefile(folder / "modèle 1")
    assert default_pack_name(origin) == "modele-1-catalogpair"


def test_a_recipe_in_the_working_folders_packs_wins():
    Path("packs").mkdir()
    Path("packs/smollm2-135m.toml").write_bytes(FROZEN.read_bytes())
    assert load_recipe("smollm2-135m").pack == "Frozen-1B-catalogpair"


def test_set_overrides_only_what_it_names():
    before = load_recipe(str(FROZEN))
    after = load_recipe(str(FROZEN), ["runtime=2.50", "chunks = 1, 32", "share_weights=True"])
    assert after == replace(before, runtime="2.50", settings=Settings(1024, (32, 1), True))


@pytest.mark.parametrize("setting", ["history", "history=lots", "history=1e9", "chunks=128", "runtime=new"])
def test_a_bad_setting_says_what_is_expected(setting):
    with pytest.raises(BadInput, match=r"--set \w+: found .* expected"):
        load_recipe("smollm2-135m", [setting])


@pytest.mark.parametrize(
    "text", ["", "./absent", "absent.gguf", "a/b/c", "~nobody-here/model", "here/absent"]
)
def test_a_mistyped_path_is_not_taken_for_a_repository(text):
    Path("here").mkdir()
    with pytest.raises(BadInput, match="does not exist"):
        parse_origin(text)


def test_any_damage_gives_a_recipe_or_a_clear_error():
    draw, outcomes = random.Random(7), set()
    values = [
        0,
        -1,
        1,
        64,
        1.0,
        2**70,
        float("nan"),
        True,
        "",
        "\0",
        "a\n",
        "~x",
        "é",
        [],
        [1],
        [[1]],
        {},
        {"a": 1},
    ]
    for _ in range(400):
        if draw.random() < 0.5:
            content = bytearray(TEXT.encode())
            place = draw.randrange(len(content))
            content[place : place + draw.randrange(4)] = draw.randbytes(draw.randrange(3))
        else:
            document = read_recipe(FROZEN)
            source = document["source"]
            table = draw.choice([document, source, source["files"][0], document["settings"], document["cpu"]])
            table[draw.choice([*table, "path"])] = draw.choice(values)
            content = tomli_w.dumps(document).encode()
        try:
            recipe = load(bytes(content))
        except BadInput as error:
            assert "r.toml" in str(error)
            outcomes.add("refused")
        else:
            assert recipe.settings.chunks[-1] == 1 and sum(recipe.settings.chunks) <= recipe.settings.history
            assert Path(recipe.pack).name == recipe.pack and recipe.quantization.bits in (4, 8)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}

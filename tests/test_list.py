import json
from pathlib import Path

import pytest

from pipeline.chips import CHIPS
from tests.cli import npupack


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_shipped_recipes_and_every_chip_are_listed_from_any_folder():
    lines = [line.split() for line in npupack("list").stdout.splitlines()]
    assert ["qwen3-1.7b", "2.40", "darkmaniac7/Qwen3-1.7B-MNN-HQQ@15ab6d1d"] in lines
    assert all([chip.name, chip.soc, *chip.product.split()] in lines for chip in CHIPS.values())


def test_a_broken_recipe_hides_no_other():
    Path("packs/folder.toml").mkdir(parents=True)
    Path("packs/dangling.toml").symlink_to("nowhere")
    Path("packs/broken.toml").write_text("pack = ")
    Path("packs/local.toml").write_text('schema_version = 1\npack = "p"\nsource.path = "../model"')
    recipes = {each["name"]: each for each in json.loads(npupack("list", "--json").stdout)["recipes"]}
    assert {name for name, each in recipes.items() if each["error"]} == {"broken", "dangling", "folder"}
    assert recipes["local"]["path"] == str(Path("model").resolve())
    text = npupack("list").stdout
    assert "smollm2-135m" in text and "packs/broken.toml is not valid TOML" in text

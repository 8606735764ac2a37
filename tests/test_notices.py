"""The generated model card, licence and notices."""

import random
import shutil

import pytest
import yaml
from markdown_it import MarkdownIt

from pipeline.files.paths import DATA
from pipeline.pack import card
from pipeline.pack.notices import NOTICES, read_notices, write_notices
from tests.packs import (
    PACK,
    REVISION,
    UPSTREAM,
    edit_manifest,
    make_foreign_pack,
    make_pack,
    read_files,
    write_files,
)


def notices(root):
    write_notices(root)
    return {name: data.decode() for name, data in read_notices(root).items()}


def metadata(text):
    return yaml.safe_load(card.FRONT_MATTER.match(text)[1])


def test_notices_say_what_the_manifests_say(tmp_path):
    make_pack(tmp_path, chips=("v75", "v81"), cpu=True)
    texts = notices(tmp_path)
    for fact in (PACK, REVISION, "| v81 | SM8850 | 6.1 kB | 2.40.0 |", "`cpu/` (2.0 kB)", "random numbers"):
        assert fact in texts["README.md"]
    assert metadata(texts["README.md"])["license"] == "apache-2.0"
    assert metadata(texts["README.md"])["base_model"] == [UPSTREAM]
    assert texts["LICENSE"] == (DATA / "LICENSE").read_text()
    assert "random numbers" in texts["ATTRIBUTION.txt"]
    assert "history 2048" in texts["MODIFICATIONS.txt"]
    for name in ("ATTRIBUTION.txt", "MODIFICATIONS.txt"):
        assert (DATA / name).read_text() in texts[name]


def test_notices_depend_on_the_packs_present_and_not_on_their_history(tmp_path):
    make_pack(tmp_path / "direct", "A")
    make_pack(tmp_path / "winding", "B", license="mit")
    write_notices(tmp_path / "winding")
    make_pack(tmp_path / "winding", "A")
    write_notices(tmp_path / "winding")
    shutil.rmtree(tmp_path / "winding/B")
    assert notices(tmp_path / "winding") == notices(tmp_path / "direct") == notices(tmp_path / "direct")


@pytest.mark.parametrize("licence", ["llama3.2", None])
def test_apache_is_never_claimed_for_another_licence(tmp_path, licence):
    make_pack(tmp_path)
    write_notices(tmp_path)
    make_pack(tmp_path, license=licence)
    texts = notices(tmp_path)
    assert "apache" not in (texts["LICENSE"] + texts["README.md"]).lower()
    make_pack(tmp_path, "Second")
    texts = notices(tmp_path)
    assert "license" not in metadata(texts["README.md"])
    assert "applies only to the packs marked apache-2.0" in texts["LICENSE"]


def test_hand_written_notices_and_other_packs_stay_as_they_are(tmp_path):
    make_foreign_pack(tmp_path)
    write_files(tmp_path, {**dict.fromkeys(NOTICES, b"Caf\xe9\r\n"), "damaged/MANIFEST.json": "{"})
    edit_manifest(make_pack(tmp_path), lambda manifest: manifest["chips"]["v75"].update(build={}))
    before = read_files(tmp_path)
    write_notices(tmp_path)
    assert read_files(tmp_path) == before


def test_text_and_metadata_around_the_marks_survive_even_from_windows(tmp_path):
    make_pack(tmp_path)
    texts = notices(tmp_path)
    edited = texts["README.md"].replace("tags:", "license: other\ntags:") + "Thanks!\n"
    write_files(tmp_path, {"README.md": "\ufeff" + edited.replace("\n", "\r\n")})
    write_files(tmp_path, {"ATTRIBUTION.txt": "\ufeff" + texts["ATTRIBUTION.txt"] + "And our testers.\n"})
    make_pack(tmp_path, "Second")
    texts = notices(tmp_path)
    assert texts["README.md"].endswith("Thanks!\r\n") and "## Second" in texts["README.md"]
    assert texts["README.md"].count("license:") == 1 and metadata(texts["README.md"])["license"] == "other"
    assert texts["ATTRIBUTION.txt"].endswith("And our testers.\n") and "Second" in texts["ATTRIBUTION.txt"]


def test_a_mark_that_lost_its_end_takes_no_text_with_it():
    text = card.MARKS.wrap("old").replace(card.MARKS.end, "Mine") + card.MARKS.wrap("older")
    assert card.MARKS.replace(text, "new") == text.replace("older", "new")


def test_a_manifests_text_stays_text(tmp_path):
    chance = random.Random(3)
    pieces = [
        "\n",
        "---",
        "<b>",
        "[a](b)",
        "|",
        "*x*",
        "`",
        '"',
        ": ",
        "# ",
        "1. ",
        "\\",
        "&amp;",
        "é",
        "\x85",
    ]
    pieces += [card.MARKS.end, "# npupack:end", "[npupack:end]", "\x7f", "😀"]
    for _ in range(60):
        text = "".join(chance.choices(pieces, k=5)) + "z"
        make_pack(tmp_path, credits=[text], license=text)
        texts = notices(tmp_path)
        assert notices(tmp_path) == texts
        assert "license" not in metadata(texts["README.md"])
        tokens = MarkdownIt().parse(texts["README.md"])
        credit = tokens[[token.type for token in tokens].index("list_item_open") + 2]
        assert [(child.type, child.content) for child in credit.children] == [
            ("text", " ".join(text.replace("\x7f", " ").split()))
        ]


@pytest.mark.parametrize("first", ["apache-2.0", "mit"])
def test_a_users_own_apache_licence_is_never_replaced(tmp_path, first):
    apache = (DATA / "LICENSE").read_text()
    write_files(tmp_path, {"LICENSE": apache})
    make_pack(tmp_path, license=first)
    assert notices(tmp_path)["LICENSE"] == apache
    make_pack(tmp_path, "Second", license="llama3.2")
    assert notices(tmp_path)["LICENSE"] == apache


def test_control_characters_never_reach_a_notice(tmp_path):
    make_pack(tmp_path, credits=["A\x1b[2J\x00\x07\x9b\u202eB می\u200cشود"], license="mit\x08")
    texts = notices(tmp_path)
    assert not set("".join(texts.values())) & set("\x1b\x00\x07\x9b\u202e\x08")
    assert "می\u200cشود" in texts["ATTRIBUTION.txt"]


def test_each_pack_lists_the_modifications_that_its_chips_record(tmp_path):
    def record(manifest):
        for chip, entry in manifest["chips"].items():
            entry["build"]["modifications"] = ["The codes are kept.", f"Tuned for {chip}."]

    edit_manifest(make_pack(tmp_path, chips=("v75", "v81")), record)
    text, fixed = notices(tmp_path)["MODIFICATIONS.txt"], (DATA / "MODIFICATIONS.txt").read_text()
    assert text.count("- The codes are kept.") == 1 and "- v81: Tuned for v81." in text and fixed not in text
    make_pack(tmp_path, "Early")
    assert fixed in notices(tmp_path)["MODIFICATIONS.txt"]

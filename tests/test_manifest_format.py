"""Manifests are untrusted."""

import copy
import json
import random
from pathlib import Path

import pytest

from pipeline.errors import BadInput
from pipeline.pack.manifest import dump_manifest, is_foreign, read_manifest, validate
from tests.cli import npupack
from tests.packs import edit_manifest, make_pack
from tests.releases import audit

ODD_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**30,
    float("nan"),
    "",
    "../x",
    "a\n",
    "\ud800",
    [],
    {},
    [[]],
    {"files": 1},
]


def first_file(manifest):
    return manifest["chips"]["v75"]["files"][0]


def places(value):
    """Every (container, key) in a document."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: first_file(m).update(path="v75/../../secret"), "leaves the pack"),
        (lambda m: first_file(m).update(path="/etc/hosts"), "leaves the pack"),
        (lambda m: first_file(m).update(path="v75\\..\\x"), "leaves the pack"),
        (lambda m: m["pairs_with"]["files"][0].update(path="../x"), "leaves the pack"),
        (lambda m: first_file(m).update(path="v81/x"), "not inside v75/"),
        (lambda m: first_file(m).update(path="v75/qnn"), "as a file and as a folder"),
        (lambda m: m["chips"]["v75"]["files"].append(first_file(m)), "listed 2 times"),
        (lambda m: first_file(m).update(size=1 << 60), "at most 1 TiB"),
        (lambda m: first_file(m).update(sha256="a" * 64 + "\n"), "64 lowercase hex digits"),
        (lambda m: m.update(pack="../up"), "a folder name"),
        (lambda m: m.update(schema_version=2), "schema version 2 is unknown"),
        (lambda m: m.update(credits=["\ud800"]), "not Unicode"),
        (lambda m: m.pop("chips"), "'chips' is a required property"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(tmp_path, change, words):
    edit_manifest(make_pack(tmp_path), change)
    assert words in npupack("audit", tmp_path, status=1).stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a": 1, "a": 2}', "appears twice"),
        ("[" * 100_000, "levels deep"),
        ('{"a":' * 40 + "1" + "}" * 40, "levels deep"),
        (" " * (5 << 20), "larger than the limit"),
        ("", "not valid JSON"),
        ('{"schema_version": 7, "generator": "npupack", "all": ["%s"]}' % ("a" * 64), "Upgrade npupack"),
    ],
    ids=["duplicate", "very deep", "deep", "huge", "empty", "future"],
)
def test_a_bad_document_is_refused_with_its_cause(tmp_path, text, words):
    (make_pack(tmp_path) / "MANIFEST.json").write_text(text)
    assert words in npupack("audit", tmp_path, status=1).stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = make_pack(tmp_path, credits=["Zoë"]) / "MANIFEST.json"
    clean = read_manifest(path.parent)
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert read_manifest(path.parent) == clean
    assert audit(tmp_path)["status"] == "passed"


def test_one_damaged_value_never_crashes_and_never_makes_a_manifest_foreign(tmp_path):
    chance, whole = random.Random(1), read_manifest(make_pack(tmp_path, cpu=True))
    refused = 0
    for _ in range(400):
        document = copy.deepcopy(whole)
        if chance.random() < 0.5:
            del document["generator"]
        container, key = chance.choice(list(places(document)))
        if chance.random() < 0.3:
            del container[key]
        else:
            container[key] = chance.choice(ODD_VALUES)
        assert not is_foreign(document)
        try:
            manifest = validate(document, "MANIFEST.json")
        except BadInput:
            refused += 1
        else:
            assert json.loads(dump_manifest(manifest)) == {"generator": "npupack", **document}
    assert refused > 200


def test_a_manifest_cut_anywhere_fails_the_audit(tmp_path):
    path = make_pack(tmp_path) / "MANIFEST.json"
    whole = path.read_bytes().rstrip()
    for length in random.Random(2).sample(range(len(whole)), 30):
        path.write_bytes(whole[:length])
        assert audit(tmp_path, status=1)["findings"][0]["kind"] == "manifest"


def test_a_version_1_manifest_opens_whole_in_every_release(tmp_path):
    frozen = Path(__file__).with_name("manifest_v1.json").read_bytes()
    (tmp_path / "MANIFEST.json").write_bytes(frozen)
    assert read_manifest(tmp_path) == json.loads(frozen)
    assert dump_manifest(read_manifest(tmp_path)) == frozen

"""The estimated cycles that a build records and `npupack inspect` shows."""

import json
from collections import Counter

import pytest
from jsonschema import validate

from pipeline.build import cycles
from pipeline.errors import CouldNotFinish
from pipeline.files.documents import load_schema
from pipeline.qnn.compiler import find_compiler
from tests.cli import npupack
from tests.models import QWEN3, build, copy_of, spec_of


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return build(QWEN3, tmp_path_factory.mktemp("cycles"), "--no-check", "--set", "history=1024")


def shown(pack):
    report = json.loads(npupack("inspect", pack, "--json").stdout)
    validate(report, load_schema("schemas/inspect.schema.json"))
    return report["packs"][0]["chips"][0]["estimated_cycles"]


def test_inspect_shows_both_prompts_as_far_as_the_history_holds_them(pack):
    short, long = shown(pack)
    assert [(each["tokens"], each["tokens_on_npu"]) for each in (short, long)] == [(512, 512), (2000, 1024)]
    assert long["cycles"] == 2 * short["cycles"] > 1_000_000
    printed = npupack("inspect", pack).stdout
    assert f"a prompt of 512 tokens: {short['cycles'] / 1e6:.1f} million\n" in printed
    assert "million for the first 1,024" in printed and "not a speed" in printed


@pytest.mark.parametrize("recorded", [None, "fast", [{"tokens": 512}], [7]])
def test_a_manifest_without_a_usable_estimate_shows_none(recorded, pack, tmp_path):
    path = copy_of(pack, tmp_path) / "MANIFEST.json"
    manifest = json.loads(path.read_text())
    manifest["chips"]["v75"]["build"]["estimated_cycles"] = recorded
    path.write_text(json.dumps(manifest))
    assert shown(path.parent) is None
    assert "cycles of the NPU" not in npupack("inspect", path.parent).stdout


@pytest.mark.parametrize(
    ("settings", "part", "expected"),
    [
        ({}, 0, {"part0_s128": 16}),
        ({}, -1, {"part2_s1": 15, "part2_s128": 1}),
        ({"layout": "handoff"}, 0, {"part0_s128_h512": 5, "part0_s128_h1024": 4, "part0_s128_h2048": 7}),
        ({"layout": "dropin", "history": 512, "chunks": [256, 128]}, 1, {"part1_s256": 8}),
    ],
)
def test_a_prompt_is_charged_the_graphs_that_the_driver_chooses(settings, part, expected):
    spec = spec_of(QWEN3, **settings)
    graphs = spec.parts[part].graphs
    assert (
        Counter({graphs[n].name: count for n, count in cycles.runs(spec, spec.parts[part], 2000).items()})
        == expected
    )


def test_a_compiler_without_an_estimator_gives_no_figure_and_no_failure(monkeypatch):
    def refuse(*_):
        raise CouldNotFinish("soc_model 52 is unknown")

    monkeypatch.setattr(cycles, "estimate", refuse)
    assert cycles.estimate_part(spec_of(QWEN3).parts[0], [0], find_compiler()) is None

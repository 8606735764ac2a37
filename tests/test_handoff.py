"""The handoff layout, its tiers, and the figure that every layout leads with: do replies get worse?"""

import json

import numpy as np
import pytest
import torch
from jsonschema import validate
from transformers import AutoModelForCausalLM, DynamicCache

from pipeline.check.folder import read_small_files
from pipeline.errors import CheckFailed
from pipeline.files.documents import load_schema
from pipeline.graph.decoder import Decoder
from pipeline.mnn.net import Net, read_blob
from pipeline.pack.manifest import read_manifest
from tests.cli import npupack
from tests.models import QWEN3, build, copy_of, host_check, spec_of

TIERED = {"layout": "handoff", "history": 256, "chunks": [32]}


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return build(QWEN3, tmp_path_factory.mktemp("handoff"), "--set", "layout=handoff", "--set", "history=256")


def test_it_has_tiers_and_neither_a_head_nor_a_single_token_graph(pack):
    assert pack.name == "qwen3-v313-q4-tied-catalogpair-handoff"
    (chip,) = json.loads(npupack("inspect", pack, "--json").stdout)["packs"][0]["chips"]
    layer, last = (binary["graphs"] for binary in chip["binaries"])
    assert [graph["name"] for graph in layer] == ["part0_s32_h64", "part0_s32_h128", "part0_s32_h256"]
    assert [[tensor["name"] for tensor in graph["outputs"]] for graph in last] == [["kv_out"]]
    entry = read_manifest(pack)["chips"]["v75"]
    assert entry["build"]["settings"] == {**TIERED, "share_weights": True, "tiers": [64, 128, 256]}
    assert entry["check"]["emulator"]["parts"] == ["layer 0", "layer 1"]
    assert entry["check"]["emulator"]["same_bytes"]
    assert 0 < entry["check"]["reply"]["kl"] < 0.001


def test_its_real_files_give_the_cpu_its_keys_across_tiers_also_under_a_new_manifest(pack, tmp_path):
    adopted = copy_of(pack, tmp_path)
    (adopted / "MANIFEST.json").unlink()
    npupack("manifest", adopted, "--source", QWEN3)
    report = json.loads(npupack("check", adopted, "--source", QWEN3, "--tokens", "170", "--json").stdout)
    validate(report, load_schema("schemas/check.schema.json"))
    assert report["complete"]
    assert 0 < report["chips"]["v75"]["driven"]["kv_drift"] < 0.03


def test_a_tier_that_is_too_short_at_one_position_is_caught():
    spec = spec_of(QWEN3, **TIERED)
    files = spec.small_files()
    driver = bytearray(files["qnn/llm.mnn"])
    table = read_blob(next(op for op in Net(driver).ops if op.name == "tier_table").params)
    assert table[[0, 64, 65, 128, 129, 255]].tolist() == [64, 64, 128, 128, 256, 256]
    table[129] = 128
    with pytest.raises(CheckFailed, match="leaves out part of the history"):
        read_small_files(spec, files | {"qnn/llm.mnn": bytes(driver)}, "v75")


@pytest.mark.parametrize("slots", [64, 128])
def test_a_graph_that_is_wrong_in_one_tier_is_caught(slots, monkeypatch, tmp_path):
    real = Decoder.in_tier

    def from_the_end(self, history, axis):
        wrong = self.slots == slots and axis == 2
        return self.b.cut(history, [256 - slots, slots], axis)[1] if wrong else real(self, history, axis)

    monkeypatch.setattr(Decoder, "in_tier", from_the_end)
    with pytest.raises(CheckFailed, match="layer 0, tensor attention"):
        host_check(spec_of(QWEN3, **TIERED)).run(tmp_path)


def test_the_users_prompts_are_answered_side_by_side_and_stay_text(pack, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_bytes(("\ufeff<script>你好</script>\r\n---\r\n" + "many words " * 400).encode())
    arguments = ("check", pack, "--source", QWEN3, "--parts", "none", "--text", prompts)
    short, long = json.loads(npupack(*arguments, "--json").stdout)["chips"]["v75"]["replies"]
    assert (short["prompt"], short["cut"], long["cut"]) == ("<script>你好</script>", False, True)
    assert 240 < long["prompt_tokens"] <= 256
    assert all(
        0 < reply["kl"] < 0.005 and reply["cpu_alone"][:3] == reply["with_pack"][:3] != ""
        for reply in (short, long)
    )

    printed = npupack(*arguments, "--report", tmp_path / "page.html").stdout
    assert "The CPU alone" in printed and "| After the pack has read the prompt" in printed
    page, manifest = (tmp_path / "page.html").read_text(), read_manifest(pack)
    assert "<script>" not in page and "&lt;script&gt;你好" in page
    assert "passed" not in page.partition("</h1>")[0] and "only partly checked: 0 of 2" in page
    assert "Checked by npupack 0." in page
    assert all(
        file["sha256"] in page for file in manifest["pairs_with"]["files"] + manifest["chips"]["v75"]["files"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n---\n", "holds 0 prompts"),
        ("hi".encode("utf-16"), "not UTF-8"),
        (b"a" * 2_000_000, "limit of 1 MiB"),
    ],
    ids=["empty", "utf-16", "huge"],
)
def test_unusable_prompts_are_refused_by_name(content, message, pack, tmp_path):
    (tmp_path / "p.txt").write_bytes(content)
    said = npupack("check", pack, "--source", QWEN3, "--text", tmp_path / "p.txt", status=2).stderr
    assert message in said and "p.txt" in said


def test_the_reply_figure_is_that_of_transformers_going_on_from_the_packs_keys(tmp_path):
    check = host_check(spec_of(QWEN3, **TIERED))
    figures = check.run(tmp_path)["reply"]
    npupack("dequantize", QWEN3, "--out", tmp_path / "checkpoint")
    model, cache = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint"), DynamicCache()
    for layer in range(2):
        keys, values = (
            torch.tensor(x[:23]).view(1, 23, 2, 64).transpose(1, 2) for x in check.states[2 * layer :][:2]
        )
        cache.update(keys, values, layer)
    tokens = torch.tensor([check.passage.tokens[:31]])
    with torch.no_grad():
        alone = model(tokens).logits[0, 23:].double().log_softmax(1)
        after = model(tokens[:, 23:], cache=cache).logits[0].double().log_softmax(1)
    np.testing.assert_allclose(figures["kl"], (alone.exp() * (alone - after)).sum(1).mean(), rtol=0.1)


@pytest.mark.parametrize(
    ("limit", "status", "message"),
    [
        ("reply_kl = 1e-7", 1, "failed at the reply"),
        ("reply_kl = 0.5", 2, "can only tighten"),
        ("top1 = 0.1", 2, "looser"),
    ],
)
def test_a_recipe_can_tighten_a_limit_and_never_loosen_it(limit, status, message, tmp_path):
    recipe = tmp_path / "r.toml"
    recipe.write_text(f'schema_version = 1\npack = "p"\n[source]\npath = "{QWEN3}"\n[check]\n{limit}\n')
    assert message in build(recipe, tmp_path / "dist", status=status)
    assert not (tmp_path / "dist").exists()

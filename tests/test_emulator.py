"""Real binaries on Qualcomm's emulator, driven by the pack's own llm.mnn, against Transformers."""

import json
import random

import numpy as np
import pytest

from pipeline.check.answers import sampled_rows
from pipeline.chips import CHIPS
from pipeline.jobs.workers import Workers
from pipeline.mnn.model import read_model
from pipeline.mnn.net import Net
from pipeline.mnn.simulate import call_plugin, cut_into_chunks, drive
from pipeline.pack.manifest import read_manifest
from pipeline.qnn.compiler import Target, embedded_libraries
from pipeline.qnn.htp import Context
from tests.cli import npupack
from tests.models import CHECKPOINT, UNSHARED, build, random_checkpoint, spec_of, transformers_logits


def emulate(folder, turns):
    """The logits that the sampler would read after each turn."""

    spec = spec_of(
        folder.parent / "cpu", **read_manifest(folder.parent)["chips"][folder.name]["build"]["settings"]
    )

    def run_plugin(plugin, calls):
        context = Context(embedded_libraries(), Target(CHIPS[folder.name], False)).load(folder / plugin.path)
        graphs = spec.part_at(plugin.path).describe()
        return call_plugin(plugin, graphs, calls, lambda graph, call: context.run(graph.name, call.feeds))

    calls = cut_into_chunks(turns, json.loads((folder / "config_qnn.json").read_text())["chunk_limits"])
    answers = zip(calls, drive(Net((folder / "qnn/llm.mnn").read_bytes()), calls, run_plugin), strict=True)
    ends = set(np.cumsum([len(turn) for turn in turns]))
    return np.array(
        [
            out["logits"][0, sampled_rows(call) - 1]
            for call, out in answers
            if call.position + call.count in ends
        ]
    )


def assert_matches_transformers(folder, checkpoint, prompt, singles=3):
    tokens = np.random.default_rng(prompt).integers(0, 500, prompt + singles).tolist()
    turns = np.split(read_model(folder.parent / "cpu").embed(tokens), range(prompt, len(tokens)))
    found = Workers("fork").run("The emulator", emulate, folder, turns)
    expected = transformers_logits(checkpoint, tokens)[prompt - 1 :]
    assert expected.std() > 1
    assert np.abs(found - expected).max() < 0.08


def pack_and_its_weights(source, folder, *options, chip="v75"):
    pack = build(source, folder / "dist", *UNSHARED, *options, chip=chip)
    npupack("dequantize", pack / "cpu", "--out", folder / "weights")
    return pack / chip, folder / "weights"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return pack_and_its_weights(CHECKPOINT, tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize("prompt", [1, 11, 32, 64, 33, 75, 125])
def test_a_prompt_and_single_tokens_after_it_match_transformers(tiny, prompt):
    assert_matches_transformers(*tiny, prompt)


@pytest.mark.parametrize("seed", range(8))
def test_other_widths_head_counts_and_head_sizes_match_too(seed, tmp_path):
    rng = random.Random(seed)
    family, kv_heads = ("qwen3", "qwen2", "qwen3", "llama")[seed % 4], rng.choice((1, 2, 3))
    heads, head_dim = kv_heads * rng.choice((1, 2, 3)), (32, 64, 128, 80, 32, 16, 64, 48)[seed]
    kv_heads, heads = (6, 12) if seed == 6 else (kv_heads, heads)
    shape = {
        # The last two take the paths of large models: transposed heads, and sliced projections.
        "hidden_size": 1152 if seed == 6 else heads * rng.choice((16, 32, 40)),
        "intermediate_size": 1600 if seed == 7 else rng.choice((96, 160, 200)),
        "vocab_size": 2000 if seed == 7 else rng.choice((512, 515)),
        "num_hidden_layers": 1 if seed == 6 else 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": bool(seed % 2),
        **({"attention_bias": True, "mlp_bias": True} if seed == 3 else {}),
    }
    checkpoint = random_checkpoint(tmp_path / "model", family, seed=seed, **shape)
    chunks, history = rng.choice(("32,1", "32,8,1", "24,1")), rng.choice((96, 100))
    options = ("--no-check", "--set", f"chunks={chunks}", "--set", f"history={history}")
    built = pack_and_its_weights(checkpoint, tmp_path, *options, chip=list(CHIPS)[seed % 4])
    for prompt in (5, int(chunks[:2]), 43):
        assert_matches_transformers(*built, prompt, singles=1)


def test_a_width_that_compiles_wrongly_is_refused(tmp_path):
    checkpoint = random_checkpoint(tmp_path / "model", intermediate_size=130)
    assert "mlp.down_proj has 130 inputs" in build(checkpoint, tmp_path / "dist", "--no-check", status=2)

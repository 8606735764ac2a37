import json
import os
import random
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoTokenizer

from pipeline.check.measures import kl_divergence, top1_agreement
from pipeline.check.reference import Reference
from pipeline.errors import BadInput
from pipeline.files.hashing import describe_files
from pipeline.files.paths import PACKAGE
from pipeline.mnn.model import read_model
from pipeline.pack.manifest import read_manifest
from pipeline.source.convert.checkpoint import LLAMA3
from pipeline.source.convert.gguf import gguf_to_checkpoint
from pipeline.source.convert.text import read_text
from pipeline.source.gguf_header import read_header
from tests.cli import npupack
from tests.ggufs import TEXTS, mnn_tokenizer, write_gguf
from tests.models import build, edit_json, random_checkpoint, transformers_logits

TOKENS = range(3, 500, 7)
SCALED = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, **LLAMA3}
MODELS = {
    "qwen3 with wide heads": ("qwen3", {}),
    "qwen3 with biases, untied": ("qwen3", {"attention_bias": True, "tie_word_embeddings": False}),
    "qwen2": ("qwen2", {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3.2": ("llama", {"rope_parameters": SCALED, "max_position_embeddings": 131072}),
    "linear scaling": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


def loaded(file):
    folder = file.with_suffix(".checkpoint")
    folder.mkdir()
    gguf_to_checkpoint(file, folder)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_computes_what_its_checkpoint_computes(name, tmp_path):
    family, shape = MODELS[name]
    original = random_checkpoint(tmp_path / "original", family, **shape)
    found = loaded(write_gguf(original, tmp_path / "m.gguf"))
    assert np.array_equal(transformers_logits(found, TOKENS), transformers_logits(original, TOKENS))
    ropes = [AutoConfig.from_pretrained(each).rope_parameters for each in (found, original)]
    assert ropes[0] == ropes[1]


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_0", "Q4_0"])
def test_narrow_weights_arrive_with_no_second_rounding(kind, llama, tmp_path):
    found = load_file(loaded(write_gguf(llama, tmp_path / "m.gguf", kind)) / "model.safetensors")
    original, stored = load_file(llama / "model.safetensors"), gguf.GGMLQuantizationType[kind]
    assert found.keys() == original.keys()
    for name, weight in original.items():
        wanted = gguf.dequantize(gguf.quantize(weight, stored), stored) if weight.ndim == 2 else weight
        assert np.array_equal(found[name], wanted), name


def test_llama_3_scaling_and_the_tokenizer_reach_the_pack(tmp_path):
    original = random_checkpoint(tmp_path / "original", "llama", **MODELS["llama 3.2"][1])
    (tmp_path / "modèles à moi").mkdir()
    file = write_gguf(original, tmp_path / "modèles à moi" / "Tiny Llama.gguf")
    pack = build(file, tmp_path / "dist", "--no-check")
    npupack("export", original, "--out", tmp_path / "export")
    assert np.array_equal(read_model(pack / "cpu").frequencies, read_model(tmp_path / "export").frequencies)
    assert (pack / "cpu/llm.mnn.weight").read_bytes() == (tmp_path / "export/llm.mnn.weight").read_bytes()
    assert mnn_tokenizer(pack / "cpu") == mnn_tokenizer(tmp_path / "export")
    assert pack.name == "Tiny-Llama-catalogpair"
    assert read_manifest(pack)["pairs_with"]["files"] == describe_files(file.parent, [file.name])


def test_deepseeks_special_tokens_and_bos_survive(tmp_path):
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    bos, user, eos = (f"<{bar}{name}{bar}>" for name in ("begin▁of▁sentence", "User", "end▁of▁sentence"))
    original = random_checkpoint(tmp_path / "original", "qwen2", head_dim=16)
    added = json.loads((original / "tokenizer.json").read_text())["added_tokens"]
    contents = zip(added, (bos, user, eos), strict=True)
    edit_json(original / "tokenizer.json", added_tokens=[each | {"content": text} for each, text in contents])
    edit_json(original / "tokenizer_config.json", bos_token=bos, eos_token=eos)
    own = {"tokenizer.ggml.pre": "deepseek-r1-qwen", "tokenizer.ggml.add_bos_token": True}
    npupack("export", write_gguf(original, tmp_path / "m.gguf", metadata=own), "--out", tmp_path / "export")
    found = mnn_tokenizer(tmp_path / "export", [f"{user}!{eos}"])
    assert (found["ids"], found["stops"]) == ([[501, 0, 502]], [502])
    assert (found["template"]["bos"], found["template"]["eos"]) == (bos, eos)


@pytest.mark.parametrize(
    ("name", "pieces", "first"),
    [
        ("smollm", ["a", "Ġ", "1", "2", "3", "4"], []),
        ("qwen2", ["a", "Ġ", "1", "2", "3", "4"], []),
        ("llama-bpe", ["a", "Ġ", "123", "4"], [500]),
        ("gpt-2", ["a", "Ġ1234"], []),
    ],
)
def test_each_pre_tokenizer_cuts_digits_its_own_way(name, pieces, first, llama, tmp_path):
    own = {"tokenizer.ggml.pre": name, "tokenizer.ggml.bos_token_id": 500}
    tokenizer = AutoTokenizer.from_pretrained(loaded(write_gguf(llama, tmp_path / "m.gguf", metadata=own)))
    assert [
        text for text, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("a 1234")
    ] == pieces
    assert tokenizer.encode("!") == [*first, 0]


def test_a_sentencepiece_vocabulary_marks_spaces_and_falls_back_to_bytes(llama, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "A", "▁A"]
    own = {
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "default", "tokenizer.ggml.merges": None,
        "tokenizer.ggml.tokens": pieces, "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 5,
        "tokenizer.ggml.scores": [0.0] * len(pieces), "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }  # fmt: skip
    npupack("export", write_gguf(llama, tmp_path / "m.gguf", metadata=own), "--out", tmp_path / "export")
    found = mnn_tokenizer(tmp_path / "export", ["a  aé"])
    assert (found["ids"], found["stops"]) == ([[261, 259, 261, 3 + 0xC3, 3 + 0xA9]], [2])


def test_tokenizer_files_beside_a_gguf_are_not_read(llama, tmp_path):
    (tmp_path / "tokenizer.json").write_text("another model's")
    found = AutoTokenizer.from_pretrained(loaded(write_gguf(llama, tmp_path / "m.gguf")))
    assert found(TEXTS)["input_ids"] == AutoTokenizer.from_pretrained(llama)(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "gemma3"}, {}, "model type is gemma3"),
        ({"general.architecture": "qwen3moe"}, {}, "mixture of experts"),
        ({"expert_count": 8}, {}, "mixture of experts"),
        ({"attention.sliding_window": 64}, {}, "sliding-window"),
        ({"attention.causal": False}, {}, "not causal"),
        ({"pooling_type": 3}, {}, "embedding or ranking"),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}, {}, "yarn rope scaling"),
        ({"rope.scaling.attn_factor": 1.2}, {}, "scales attention"),
        ({"rope.dimension_count": 16}, {}, "part of each head"),
        ({"general.type": "adapter"}, {}, "adapter alone"),
        ({"split.count": 2}, {}, "llama-gguf-split --merge"),
        ({"tokenizer.ggml.pre": "superbpe"}, {}, r"pre-tokenizer \(superbpe\)"),
        ({"tokenizer.ggml.pre": None}, {}, r"pre-tokenizer \(unnamed\)"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "damaged tokenizer"),
        ({"block_count": None}, {}, "no 'block_count'"),
        ({"block_count": 1}, {}, r"blk\.1\.attn_k\.weight would be left unused"),
        ({"block_count": 10**9}, {}, "1000000000 layers"),
        ({}, {"rope_freqs.weight": np.full(16, 3.0) ** np.linspace(1, 0, 16)}, "another rope scaling"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(32)}, "attn_q_norm.weight would be left unused"),
        ({}, {"blk.1.ffn_up.weight": None}, "no tensor blk.1.ffn_up.weight"),
        ({}, {"output_norm.weight": np.ones(32)}, r"no tensor output_norm.weight of shape \[64\]"),
    ],
)
def test_what_would_not_come_out_right_is_refused_by_name(metadata, tensors, words, llama, tmp_path):
    file = write_gguf(llama, tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(BadInput, match=words) as caught:
        loaded(file)
    assert str(file) in str(caught.value)


def test_a_file_cut_anywhere_is_refused(llama, tmp_path):
    whole = write_gguf(llama, tmp_path / "m.gguf").read_bytes()
    for size in (1, 4, 23, *range(100, 14000, 997), len(whole) // 2, len(whole) - 1):
        (tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(BadInput, match="truncated"):
            loaded(tmp_path / f"{size}.gguf")


def test_any_damage_to_a_header_gives_a_clear_error_or_a_model_of_the_same_shape(llama, tmp_path):
    file = write_gguf(llama, tmp_path / "m.gguf")
    whole, good = file.read_bytes(), read_header(file, file, file.stat().st_size)
    # The vocabulary lies between the settings and the table of tensors, and would draw most of the damage.
    table = whole.index(b"token_embd.weight")
    places = [*range(whole.index(b"tokenizer.ggml.tokens") + 40), *range(table - 400, good.table.data_start)]
    chance, refused = random.Random(0), 0
    for number in range(250):
        damaged, place = bytearray(whole), chance.choice(places)
        filling = chance.choice(
            [b"\0", b"\xff" * 8, b"\x7f" * 4, chance.randbytes(1), bytes([chance.randrange(13)])]
        )
        damaged[place : place + len(filling)] = filling
        (file := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            header = read_header(file, file, len(damaged))
        except BadInput as error:
            assert str(file) in str(error) and len(str(error)) < 1000
            refused += 1
        else:
            assert [each.shape for each in header.table.tensors] == [
                each.shape for each in good.table.tensors
            ]
            spans = sorted((each.offset, each.offset + each.nbytes) for each in header.table.tensors)
            assert all(first[1] <= second[0] for first, second in pairwise(spans))
        file.unlink()
    assert refused > 100


def test_every_kind_of_stop_id_and_a_named_template_are_read(llama, tmp_path):
    own = {
        "tokenizer.ggml.eos_token_id": 500,
        "tokenizer.ggml.eom_token_id": 7,
        "tokenizer.ggml.eot_token_id": 9,
        "tokenizer.chat_template": None,
        "tokenizer.chat_template.chatml": "{{ messages[0].content }}<|im_end|>",
    }
    folder = loaded(write_gguf(llama, tmp_path / "m.gguf", metadata=own))
    text = read_text(folder, folder)
    assert (text.stop_ids, text.template) == ([7, 9, 500, 502], own["tokenizer.chat_template.chatml"])


def test_a_refused_gguf_leaves_no_output(tmp_path):
    (tmp_path / "m.gguf").write_text("<html>Sign in</html>")
    result = npupack("export", tmp_path / "m.gguf", "--out", tmp_path / "out", status=2)
    assert "m.gguf is truncated or not a GGUF file" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.gguf"]


REAL, ORIGINAL = (os.environ.get(f"NPUPACK_TEST_{name}") for name in ("GGUF", "GGUF_ORIGINAL"))


@pytest.mark.skipif(not (REAL and ORIGINAL), reason="set NPUPACK_TEST_GGUF and NPUPACK_TEST_GGUF_ORIGINAL")
def test_a_real_gguf_agrees_with_the_checkpoint_that_it_was_made_from(tmp_path):
    passage = (PACKAGE / "passage.txt").read_text(encoding="utf-8")
    for name, source in (("gguf", REAL), ("original", ORIGINAL)):
        npupack("export", Path(source), "--out", tmp_path / name)
    found, wanted = (mnn_tokenizer(tmp_path / name, [passage, *TEXTS]) for name in ("gguf", "original"))
    assert found == wanted
    tokens, model = (
        AutoTokenizer.from_pretrained(ORIGINAL).encode(passage)[:256],
        read_model(tmp_path / "gguf"),
    )
    reference = Reference(model)
    hidden = reference.forward(model.embed(tokens), np.arange(len(tokens)), range(model.arch.layers))
    logits, original = reference.logits(hidden), transformers_logits(ORIGINAL, tokens)
    kl = kl_divergence(logits, original).mean()
    print(f"KL divergence {kl:.2g}, top-1 agreement {top1_agreement(logits, original):.0%}")
    assert kl < 0.5

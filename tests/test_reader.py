"""Reading MNN downloads of every exporter era, and refusing what a pack would not compute."""

import json
import os
import random
import struct

import numpy as np
import pytest

from pipeline.errors import BadInput
from pipeline.mnn.model import read_model
from pipeline.mnn.net import Net
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Matrix, Span
from pipeline.source.convert.checkpoint import fit_rope
from tests.models import DOWNLOADS, FIXTURES, QWEN3, build, copy_of, edit_json

UNTIED = FIXTURES / "qwen3-v320-untied-q8"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 450810338\n"


@pytest.mark.parametrize("download", DOWNLOADS, ids=lambda path: path.name)
def test_the_shape_is_recovered_from_the_files_alone(download):
    source = json.loads((download / "expected.json").read_text())["source_config"]
    model = read_model(download)
    assert vars(model.arch) == {
        "family": source["model_type"],
        "layers": source["num_hidden_layers"],
        "hidden": source["hidden_size"],
        "heads": source["num_attention_heads"],
        "kv_heads": source["num_key_value_heads"],
        "head_dim": source["head_dim"] or source["hidden_size"] // source["num_attention_heads"],
        "intermediate": source["intermediate_size"],
        "vocabulary": source["vocab_size"],
        "eps": source["rms_norm_eps"],
    }
    assert fit_rope(model.frequencies) == {"rope_type": "default", "rope_theta": source["rope_theta"]}


@pytest.mark.parametrize(
    ("name", "reason"),
    [("refuse-qwen3-moe-v361", "mixture of experts"), ("refuse-gemma3-sliding-v361", "sliding-window")],
)
def test_other_architectures_are_refused_by_name_before_any_compile(name, reason, tmp_path, empty_cache):
    assert reason in build(FIXTURES / name, tmp_path / "dist", status=2)
    assert not (tmp_path / "dist").exists()
    assert not list(empty_cache.glob("entries/binary-*"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("refuse-qwen3-moe-v361", "mixture of experts"), ("refuse-gemma3-sliding-v361", "gives attention_type")],
)
def test_the_graph_gives_them_away_when_the_config_does_not(name, reason, tmp_path):
    folder = copy_of(FIXTURES / name, tmp_path)
    edit_json(folder / "llm_config.json", model_type=None, attention_type="full", sliding_window=0)
    with pytest.raises(BadInput, match=reason):
        read_model(folder)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"is_visual": True}, "vision"),
        ({"sliding_window": 512}, "sliding-window"),
        ({"model_type": "minicpm"}, "model type is minicpm"),
        ({"attn_scale": 0.5}, "scales attention by 0.5"),
        ({"key_value_shape": [2, 1, 0, 1, 128]}, "only part of each head"),
        ({"hidden_size": 4096}, "hidden_size 4096"),
        ({"tie_embeddings": [253499, 319034, 8192, 8, 64]}, "does not point at lm_head"),
        ({"tie_embeddings": "yes"}, "malformed"),
        ({"tie_embeddings": None}, "embeddings_bf16.bin is missing"),
        ({"llm_weight": "../other/llm.mnn.weight"}, "inside the folder"),
    ],
)
def test_a_config_that_does_not_fit_the_graph_is_refused(changes, reason, tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    edit_json(folder / "llm_config.json", **changes)
    with pytest.raises(BadInput, match=reason):
        read_model(folder)


@pytest.mark.parametrize("name", ["llm.mnn", "llm.mnn.weight", "embeddings_bf16.bin", "llm_config.json"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
        (
            lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
            "truncated|not valid JSON",
        ),
    ],
)
def test_a_damaged_file_is_named(name, damage, cause, tmp_path):
    folder = copy_of(UNTIED, tmp_path)
    damage(folder / name)
    with pytest.raises(BadInput, match=cause) as error:
        read_model(folder)
    assert str(folder / name) in str(error.value)


def test_a_tensor_left_unused_is_refused(tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    with (folder / "llm.mnn.weight").open("ab") as weights:
        weights.write(bytes(512))
    with pytest.raises(BadInput, match="no tensor of the model uses"):
        read_model(folder)


def test_a_norm_that_a_pack_would_skip_is_refused_by_name(tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    graph = bytearray((folder / "llm.mnn").read_bytes())
    norm = next(op for op in Net(graph).of_kind(OpType.LAYER_NORM) if "k_norm_1" in op.name)
    norm.inputs[0] = 0
    (folder / "llm.mnn").write_bytes(graph)
    with pytest.raises(BadInput, match="extra norm /k_norm_1"):
        read_model(folder)


def test_the_weights_of_another_export_are_refused(tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    (folder / "llm.mnn.weight").write_bytes((UNTIED / "llm.mnn.weight").read_bytes())
    with pytest.raises(BadInput, match="different exports"):
        read_model(folder)


def test_configs_with_a_bom_and_crlf_read_like_clean_ones(tmp_path):
    folder = copy_of(QWEN3, tmp_path / "mes modèles")
    for name in ("config.json", "llm_config.json"):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert read_model(folder).configs.llm_config == read_model(QWEN3).configs.llm_config


@pytest.mark.parametrize("name", ["qwen2-v305-q4", "qwen3-v361-default", "qwen3-master-fusedlinear"])
def test_any_damage_to_the_graph_is_a_clear_error_or_a_readable_model(name, tmp_path):
    folder, rng = copy_of(FIXTURES / name, tmp_path), random.Random(name)
    original, refused = (folder / "llm.mnn").read_bytes(), 0
    for _ in range(120):
        graph = bytearray(original)
        for _ in range(rng.choice((1, 4, 30))):
            value = rng.choice((0, 1, 2**31 - 1, 2**32 - 1, rng.randrange(600), rng.randrange(2**32)))
            struct.pack_into("<I", graph, rng.randrange(len(graph) // 4) * 4, value)
        (folder / "llm.mnn").write_bytes(graph)
        try:
            model = read_model(folder)
        except BadInput as error:
            refused += 1
            assert str(folder) in str(error)
        else:
            assert model.tensors.linears["lm_head"].dense().shape == (512, 128)
    assert refused > 10


def test_any_rows_of_any_bit_width_decode_to_what_was_packed(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(80):
        bits, rows, blocks, block = (int(rng.integers(1, top + 1)) for top in (8, 9, 3, 7))
        asymmetric, levels = bool(rng.integers(2)), np.arange(1 << bits) - (1 << bits - 1)
        indices = rng.integers(0, 1 << bits, (rows, blocks, block))
        alpha = rng.standard_normal((rows, blocks, 1 + asymmetric)).astype(np.float32)
        stream = "".join(f"{index:0{bits}b}" for index in indices.ravel())
        packed = np.packbits([int(bit) for bit in stream]).tobytes()
        path = tmp_path / "weights"
        path.write_bytes(packed + alpha.tobytes())
        spans = Span(path, 0, len(packed)), Span(path, len(packed), alpha.nbytes)
        matrix = Matrix(
            rows, blocks * block, "quantized", spans[0], bits, tuple(levels), spans[1], "float32", asymmetric
        )
        expected = (levels[indices] * alpha[..., -1:] + asymmetric * alpha[..., :1]).reshape(rows, -1)
        start = int(rng.integers(rows))
        np.testing.assert_allclose(matrix.decode(start), expected[start:], atol=1e-4)
        np.testing.assert_array_equal(matrix.loaded().dense(), matrix.dense())


def test_a_file_that_changes_during_a_build_is_noticed(tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    os.utime(folder / "llm.mnn.weight", (1, 1))
    head = read_model(folder).tensors.linears["lm_head"]
    (folder / "llm.mnn.weight").write_bytes((QWEN3 / "llm.mnn.weight").read_bytes()[::-1])
    with pytest.raises(BadInput, match="changed while it was being read"):
        head.dense()

"""Dead weights, and configs that do not fit their files, are found without MNN and without the check."""

import json

import numpy as np
import pytest
import torch

from pipeline.check.measures import require_alive
from pipeline.errors import BadInput, CheckFailed
from pipeline.mnn.configs import Configs
from pipeline.mnn.download import HEAD_OP, minimum_mnn, read_download
from pipeline.source.convert.loading import load_checkpoint, require_living_weights
from tests.cli import npupack
from tests.ggufs import write_gguf
from tests.models import CHECKPOINT, DOWNLOADS, FIXTURES, QWEN3, build, copy_of, edit_json, random_checkpoint

FUSED = FIXTURES / "qwen3-master-fusedlinear"
UP = "/layers.1/mlp/up_proj/Linear"


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        file.write(content)


@pytest.mark.parametrize("download", DOWNLOADS, ids=lambda path: path.name)
def test_4_kib_of_zeros_anywhere_in_quantized_weights_are_found(download, tmp_path):
    folder = copy_of(download, tmp_path)
    weights = folder / "llm.mnn.weight"
    whole, linears = weights.read_bytes(), read_download(folder).linears.values()
    # In raw float16 weights, a few rows of zeros could be the model's own.
    end = min([each.data.offset for each in linears if not each.alpha] + [len(whole)])
    for offset in [end - 4096, *np.random.default_rng(0).integers(0, end - 4096, 12).tolist()]:
        weights.write_bytes(whole[:offset] + bytes(4096) + whole[offset + 4096 :])
        with pytest.raises(BadInput, match=r"llm\.mnn\.weight.*(/Linear|norm|_proj)"):
            read_download(folder)


@pytest.mark.parametrize("layout", ["standalone", "dropin"])
def test_a_build_without_the_check_names_the_damaged_tensor(layout, tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    overwrite(folder / "llm.mnn.weight", -4096, bytes(4096))
    said = build(folder, tmp_path / "dist", "--no-check", "--set", f"layout={layout}", status=2)
    assert "lm_head/Linear has lost its scales, from row 256" in said


@pytest.mark.parametrize(
    "levels", [bytes(16), bytes(range(16)), bytes(range(7, -1, -1)) + bytes(range(248, 256))]
)
def test_a_table_of_levels_that_no_exporter_writes_is_refused(levels, tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    overwrite(folder / "llm.mnn.weight", read_download(folder).linears[UP].data.offset - 16, levels)
    with pytest.raises(BadInput, match=f"{UP} has a table of levels"):
        read_download(folder)


def test_an_empty_embedding_file_is_refused(tmp_path):
    table = copy_of(FIXTURES / "qwen3-v320-untied-q8", tmp_path) / "embeddings_bf16.bin"
    table.write_bytes(bytes(table.stat().st_size))
    with pytest.raises(BadInput, match="the embedding table is zero"):
        read_download(table.parent)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("name", "zeroed", "words"),
    [
        ("model.norm.weight", np.s_[20:], "ends in 44 zeros"),
        ("model.layers.1.mlp.up_proj.weight", np.s_[:], "is 0 throughout"),
        ("model.layers.0.mlp.down_proj.weight", np.s_[2000:4048], "holds 2048 zeros in a row"),
        ("model.embed_tokens.weight", np.s_[64 * 500 :], None),
        ("model.layers.0.mlp.up_proj.weight", np.s_[64 * 8 : 64 * 40], None),
        ("model.layers.0.mlp.up_proj.weight", np.s_[::2], None),
    ],
)
def test_zeros_in_a_checkpoint_are_told_from_spare_rows_and_pruning(name, zeroed, words, checkpoint):
    model = load_checkpoint(checkpoint, checkpoint)
    weight = model.get_parameter(name)
    weight.data = weight.data.clone()
    weight.view(-1)[zeroed] = 0
    if words is None:
        require_living_weights(model, checkpoint)
    else:
        with pytest.raises(BadInput, match=f"{name} {words}"):
            require_living_weights(model, checkpoint)


@pytest.mark.parametrize("kind", ["checkpoint", "gguf"])
def test_a_source_whose_file_ends_in_zeros_is_refused(kind, checkpoint, tmp_path):
    source = (
        copy_of(CHECKPOINT, tmp_path) if kind == "checkpoint" else write_gguf(checkpoint, tmp_path / "m.gguf")
    )
    overwrite(source / "model.safetensors" if kind == "checkpoint" else source, -4096, bytes(4096))
    assert "is damaged: model." in npupack("export", source, "--out", tmp_path / "out", status=2).stderr


def test_logits_must_prefer_a_token_and_depend_on_the_text():
    living = torch.randn(8, 50, generator=torch.Generator().manual_seed(0)).numpy()
    require_alive(living, "model")
    for dead in (living * 0 + 3, np.tile(living[0], (8, 1)), living * np.nan):
        with pytest.raises(CheckFailed, match="the logits of its lm_head"):
            require_alive(dead, "model")


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_mask": "glm"},
        {"attention_mask": "int"},
        {"attention_type": "mix"},
        {"is_mrope": True},
        {"layer_nums": 1},
        {"hidden_size": 128.0},
        {"sliding_window": "4"},
        {"quant_block": 32},
        {"quant_block": 0},
        {"quant_block": None},
        {"quant_bit": 8},
        {"alpha_dtype": "fp32"},
    ],
    ids=str,
)
def test_a_config_is_compared_with_a_graph_that_mnn_cannot_load(changes, tmp_path):
    config = copy_of(FUSED, tmp_path) / "llm_config.json"
    tie, (key,) = json.loads(config.read_text())["tie_embeddings"], changes
    edit_json(config, **({"tie_embeddings": tie | changes} if key in tie else changes))
    with pytest.raises(BadInput, match=f"llm_config.json.*{'tie_embeddings' if key in tie else key}"):
        read_download(config.parent)


def test_an_older_vision_download_need_not_say_that_it_takes_three_rows_of_positions(tmp_path):
    folder = copy_of(FIXTURES / "qwen35-v005-hybrid", tmp_path)
    edit_json(folder / "llm_config.json", is_mrope=None, layer_nums=None)
    assert read_download(folder).configs.get("is_mrope")
    (folder / "visual.mnn.weight").write_bytes(b"cut short")
    with pytest.raises(BadInput, match=r"visual\.mnn\.weight is truncated"):
        read_download(folder)


def test_a_stop_id_beyond_the_embedding_is_refused_in_a_download(tmp_path):
    tokenizer = copy_of(QWEN3, tmp_path) / "tokenizer.txt"
    kind, _, _, rest = tokenizer.read_bytes().split(b"\n", 3)
    tokenizer.write_bytes(b"\n".join([kind, b"0 1 0", b"512", rest]))
    assert read_download(QWEN3).linears[HEAD_OP].rows == 512
    with pytest.raises(BadInput, match="token 512, and vocab_size is 512"):
        read_download(tokenizer.parent)


@pytest.mark.parametrize(
    ("name", "standalone", "others"),
    [
        ("qwen3-v313-q4-tied", "3.5.0", "3.5.0"),
        ("qwen3-v361-embed-int8", "3.6.0", "3.6.0"),
        ("qwen3-v361-q3-lm-fp16", "3.5.0", "3.6.1"),
        ("qwen3-v361-default", "3.6.0", "3.6.1"),
        ("qwen3-master-fusedlinear", "3.6.0", "3.6.2"),
    ],
)
def test_min_mnn_covers_the_cpu_models_own_ops_where_the_phone_runs_them(name, standalone, others):
    folder = FIXTURES / name
    found = [
        minimum_mnn(Configs.read(folder), folder, layout) for layout in ("standalone", "dropin", "handoff")
    ]
    assert found == [standalone, others, others]


def test_min_mnn_finds_tie_embeddings_in_either_config():
    configs = Configs.read(FIXTURES / "qwen3-v361-default")
    swapped = Configs(configs.folder, configs.llm_config, configs.config)
    assert minimum_mnn(swapped, configs.folder, "standalone") == "3.6.0"

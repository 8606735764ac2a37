"""`dequantize` and `export`, and `build` on checkpoints."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.check.conversion import Original
from pipeline.check.reference import Reference
from pipeline.errors import BadInput
from pipeline.mnn.download import read_download
from pipeline.mnn.model import read_model
from pipeline.schemes.fp16 import FP16_SCHEME
from tests.cli import npupack
from tests.models import (
    CHECKPOINT,
    DOWNLOADS,
    FIXTURES,
    QWEN3,
    build,
    copy_of,
    edit_json,
    random_checkpoint,
    transformers_logits,
)
from tests.packs import read_files

LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
}  # fmt: skip


@pytest.mark.parametrize("download", DOWNLOADS, ids=lambda path: path.name)
def test_transformers_computes_mnns_logits_from_a_dequantized_download(download, tmp_path):
    npupack("dequantize", download, "--out", tmp_path / "checkpoint")
    for case in json.loads((download / "expected.json").read_text())["cases"]:
        logits = transformers_logits(tmp_path / "checkpoint", case["input_ids"])[-1]
        assert np.abs(logits - case["last_logits"]).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3-v313-q4-tied", "qwen3-v361-embed-int8", "qwen2-v305-q4"])
def test_the_stages_give_the_builds_integers_and_keep_tokenizer_and_template(name, tmp_path):
    npupack("dequantize", FIXTURES / name, "--out", tmp_path / "checkpoint")
    npupack("export", tmp_path / "checkpoint", "--out", tmp_path / "exported")
    before, after = read_model(FIXTURES / name), read_model(tmp_path / "exported")

    for tensor, matrix in after.tensors.linears.items():
        streamed, again = (
            FP16_SCHEME.store(tensor, each) for each in (before.tensors.linears[tensor], matrix)
        )
        assert (matrix.bits, matrix.asymmetric, matrix.alpha.size) == (8, False, 4 * matrix.rows)
        stored = np.frombuffer(matrix.data.read(), np.uint8).reshape(matrix.rows, -1).astype(int) - 128
        np.testing.assert_array_equal(stored, streamed.data)
        np.testing.assert_array_equal(stored, again.data)
        np.testing.assert_array_equal(
            np.frombuffer(matrix.alpha.read(), np.float32), streamed.encoding.scales
        )
    np.testing.assert_array_equal(after.frequencies, before.frequencies)

    assert (
        after.configs.path("tokenizer_file").read_bytes()
        == before.configs.path("tokenizer_file").read_bytes()
    )
    chat = [
        key for key in before.configs.llm_config | before.configs.config if "prompt" in key or key == "jinja"
    ]
    assert chat
    assert [after.configs.get(key) for key in chat] == [before.configs.get(key) for key in chat]


def test_a_checkpoint_becomes_the_packs_cpu_model_with_the_same_bytes_anywhere(tmp_path, empty_cache):
    source = copy_of(CHECKPOINT, tmp_path / "my modèles, -x")
    (source / "config.json").write_bytes(b"\xef\xbb\xbf" + (source / "config.json").read_bytes())
    pack = build(source, tmp_path / "dist")
    npupack("export", CHECKPOINT, "--out", tmp_path / "exported")
    assert read_files(pack / "cpu") == read_files(tmp_path / "exported")
    assert not any(str(tmp_path).encode() in content for content in read_files(pack).values())

    manifest = json.loads((pack / "MANIFEST.json").read_text())
    assert "model.safetensors" in [file["path"] for file in manifest["pairs_with"]["files"]]
    assert manifest["cpu"]["build"]["check"]["kl"] < 0.005
    assert isinstance(json.loads((pack / "cpu/llm_config.json").read_text())["tie_embeddings"], list)
    npupack("audit", pack, "--source", source)


def test_a_recipe_chooses_the_cpu_models_quantization(tmp_path):
    recipe = tmp_path / "four.toml"
    recipe.write_text(
        f'schema_version = 1\npack = "four"\n[source]\npath = "{CHECKPOINT}"\n'
        "[cpu]\nbits = 4\nblock = 64\nsymmetric = false\n"
    )
    head = read_model(build(recipe, tmp_path / "dist") / "cpu").tensors.linears["lm_head"]
    assert (head.bits, head.asymmetric, head.alpha.size) == (4, True, 512 * 2 * 8)


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama3")
    shape = {"rope_parameters": LLAMA3, "max_position_embeddings": 131072, "tie_word_embeddings": False}
    checkpoint = random_checkpoint(folder / "checkpoint", "llama", shard_size="200KB", **shape)
    npupack("export", checkpoint, "--out", folder / "exported")
    return checkpoint, folder / "exported"


def test_llama_3_scaling_comes_out_right_from_a_sharded_checkpoint(llama3, tmp_path):
    checkpoint, exported = llama3
    assert len(list(checkpoint.glob("*.safetensors"))) > 1
    tokens = np.random.default_rng(0).integers(0, 500, 600).tolist()
    model = read_model(exported)
    reference = Reference(model)
    found = reference.logits(reference.forward(model.embed(tokens), np.arange(600), range(2)))
    assert np.abs(found - transformers_logits(checkpoint, tokens)).max() < 0.25

    npupack("dequantize", exported, "--out", tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text())["rope_parameters"] == LLAMA3


def test_a_conversion_that_dropped_the_scaling_is_refused(llama3, tmp_path):
    checkpoint, exported = llama3
    plain = copy_of(checkpoint, tmp_path)
    edit_json(plain / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500000.0})
    origins = {
        op: (
            op.removesuffix("/Linear")
            .replace("/lm/", "")
            .replace("/layers", "model.layers")
            .replace("/", "."),
            0,
        )
        for op in read_download(exported).linears
    }
    assert Original(checkpoint, checkpoint).compare(exported, origins, list(range(64)), tmp_path)["kl"] < 0.01
    with pytest.raises(BadInput, match="computes something else"):
        Original(plain, plain).compare(exported, origins, list(range(64)), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors.update({"model.gate.weight": torch.ones(4)}),
            "model.gate.weight would be left unused",
        ),
        (lambda tensors: tensors.pop("model.norm.weight"), "has no model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(4)}), "has no model.norm.weight"),
    ],
)
def test_a_checkpoint_with_other_tensors_than_its_config_is_refused(change, message, tmp_path):
    folder = copy_of(CHECKPOINT, tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert message in npupack("export", folder, "--out", tmp_path / "out", status=2).stderr
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_truncated_file_of_a_checkpoint_is_named(name, tmp_path):
    folder = copy_of(CHECKPOINT, tmp_path)
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    assert str(folder / name) in npupack("export", folder, "--out", tmp_path / "out", status=2).stderr


@pytest.mark.parametrize("command", ["dequantize", "export"])
def test_a_folder_in_use_is_never_overwritten(command, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in npupack(command, QWEN3, "--out", tmp_path, status=2).stderr
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


WATCHER = """
import os, sys

def watch(event, arguments):
    started = event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
    remote = event == "socket.getaddrinfo" or event == "socket.connect" and isinstance(arguments[1], tuple)
    ran = event == "exec" and "/MNN/tools/" in getattr(arguments[0], "co_filename", "")
    if started or remote or ran:
        with open(os.environ["EVENTS"], "a") as events:
            print(event, arguments[:2], file=events)
        if remote or started and "pip" in str(arguments[:2]):
            raise OSError("stopped by the test")

sys.addaudithook(watch)
"""


def test_llmexport_installs_nothing_calls_nobody_and_runs_no_code_of_the_checkpoint(tmp_path):
    folder = copy_of(CHECKPOINT, tmp_path)
    (folder / "custom.py").write_text("raise SystemExit('the checkpoint ran its own code')")
    edit_json(
        folder / "config.json",
        auto_map={"AutoConfig": "custom.Qwen3Config", "AutoModelForCausalLM": "custom.Qwen3ForCausalLM"},
    )
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "EVENTS": str(tmp_path / "events")}
    command = [sys.executable, "-m", "pipeline", "export", folder, "--out", tmp_path / "out"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    events = (tmp_path / "events").read_text()
    assert "tools/mnnconvert.py" in events, "the watcher did not see the worker"
    assert not any(word in events for word in ("socket.", "pip", "MNN/tools/utils/log.py"))
    assert finished.stderr == "Exporting to MNN with llmexport, at 8 bits\n"

"""The downloads that are measured: SmolLM2, and random weights in the shapes of three Qwen3 models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from pipeline import architecture as names
from pipeline.architecture import Architecture
from pipeline.build.conversion import convert_source
from pipeline.files.atomic import new_folder, scratch
from pipeline.jobs.workers import Workers
from pipeline.layouts.choose import plan_spec
from pipeline.recipe import Origin, load_recipe
from pipeline.settings import Quantization, Settings
from pipeline.source.locate import locate
from pipeline.spec import CpuModel, PackSpec

SMOLLM2 = "135m"
# The trained models, by the names of the command line.
TRAINED = {SMOLLM2: "135M", "smollm2-360m": "360M", "smollm2-1.7b": "1.7B"}
SHAPES = {
    "0.6b": Architecture("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 1e-6),
    "1.7b": Architecture("qwen3", 28, 2048, 16, 8, 128, 6144, 151936, 1e-6),
    "4b": Architecture("qwen3", 36, 2560, 32, 8, 128, 9728, 151936, 1e-6),
}
# llmexport's default, and the form of the published downloads.
FOUR_BITS = Quantization(4, 64, symmetric=False)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")


def smollm2_checkpoint(name: str = SMOLLM2) -> Path:
    source = "smollm2-135m" if name == SMOLLM2 else f"HuggingFaceTB/SmolLM2-{TRAINED[name]}-Instruct"
    return locate(load_recipe(source).origin, print).folder


def copy_tokenizer(checkpoint: Path) -> None:
    """SmolLM2's, which every model here uses."""
    for name in TOKENIZER_FILES:
        shutil.copyfile(smollm2_checkpoint() / name, checkpoint / name)


def download(name: str, work: Path, layers: int | None = None) -> Path:
    """A 4-bit MNN download, made once by llmexport and kept in `work`.

    A shape may be cut to fewer `layers`.
    """
    folder = work / (f"{name}-{layers}-layers" if layers else name)
    if not folder.exists():
        with new_folder(folder) as draft, scratch(work) as temporary:
            checkpoint = (
                smollm2_checkpoint(name)
                if name in TRAINED
                else _random_checkpoint(
                    replace(SHAPES[name], layers=layers or SHAPES[name].layers), temporary / "random"
                )
            )
            Workers().run(
                "llmexport",
                convert_source,
                locate(Origin(path=checkpoint), print),
                FOUR_BITS,
                draft,
                temporary,
            )
    return folder


def spec_of(download: Path, **settings: object) -> PackSpec:
    return plan_spec(CpuModel(download, []), Settings.of(settings))


def _random_checkpoint(arch: Architecture, folder: Path) -> Path:
    folder.mkdir()
    torch.manual_seed(0)
    norms = dict.fromkeys((names.INPUT_NORM, names.MLP_NORM), arch.hidden) | dict.fromkeys(
        (names.Q_NORM, names.K_NORM), arch.head_dim
    )
    per_layer = {**arch.layer_shapes, **{name: (size,) for name, size in norms.items()}}
    shards = [
        {names.in_layer(layer, name): shape for name, shape in per_layer.items()}
        for layer in range(arch.layers)
    ]
    shards.append({"model.embed_tokens": (arch.vocabulary, arch.hidden), names.FINAL_NORM: (arch.hidden,)})
    places = {}
    for number, shapes in enumerate(shards):
        tensors = {f"{name}.weight": _random(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"model-{number}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    config = {
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16", "rope_theta": 1e6,
        "vocab_size": arch.vocabulary, "hidden_size": arch.hidden, "intermediate_size": arch.intermediate,
        "num_hidden_layers": arch.layers, "num_attention_heads": arch.heads, "head_dim": arch.head_dim,
        "num_key_value_heads": arch.kv_heads, "rms_norm_eps": arch.eps, "tie_word_embeddings": True,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    copy_tokenizer(folder)
    return folder


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    values = torch.rand(shape) + 0.5 if len(shape) == 1 else torch.randn(shape) * shape[1] ** -0.5
    return values.bfloat16()

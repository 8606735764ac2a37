"""A download as a Transformers checkpoint, written one tensor at a time."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from pipeline import architecture as names
from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import dump_json
from pipeline.graph.ir import Array
from pipeline.mnn.model import Model
from pipeline.source.selection import SIDECAR, WEIGHT_INDEX

SHARD_BYTES = 500_000_000
CLASSES = {"qwen3": "Qwen3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM"}


def checkpoint_config(model: Model) -> dict[str, Any]:
    """The model's config.json, but for its rotary parameters."""
    arch, linears = model.arch, model.tensors.linears
    config = {
        "architectures": [CLASSES[arch.family]],
        "model_type": arch.family,
        "dtype": "float32",
        "vocab_size": arch.vocabulary,
        "hidden_size": arch.hidden,
        "intermediate_size": arch.intermediate,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": arch.eps,
        # An MNN download does not say.
        "max_position_embeddings": 32768,
        "tie_word_embeddings": model.tied,
    }
    if arch.family != "qwen2":
        config["attention_bias"] = linears[names.in_layer(0, names.O)].bias is not None
    if arch.family == "llama":
        config["mlp_bias"] = linears[names.in_layer(0, names.DOWN)].bias is not None
    return config


def write_checkpoint(model: Model, folder: Path) -> None:
    """In float32, since any narrower type would change the weights."""
    configs, rope = model.configs, fit_rope(model.frequencies)
    if rope is None:
        raise BadInput(
            f"{configs.path('llm_model')} has rotary frequencies that no Transformers config gives. "
            "`npupack build` takes the download as it is."
        )
    (folder / "config.json").write_bytes(dump_json(checkpoint_config(model) | {"rope_parameters": rope}))

    places: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(model), 1):
        name = f"model-{number:05d}.safetensors"
        try:
            save_file(shard, folder / name, {"format": "pt"})
        except SafetensorError as error:
            raise CouldNotFinish(
                f"{name} could not be written ({error}). Make room on the disk of --out, or choose another."
            ) from None
        shutil.copymode(folder / "config.json", folder / name)
        places |= dict.fromkeys(shard, name)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / WEIGHT_INDEX).write_bytes(dump_json(index))

    (folder / SIDECAR).mkdir()
    tokenizer = "tokenizer.mtok" if configs.name("tokenizer_file").endswith(".mtok") else "tokenizer.txt"
    shutil.copyfile(configs.path("tokenizer_file"), folder / SIDECAR / tokenizer)
    (folder / SIDECAR / "config.json").write_bytes(dump_json(configs.config))
    (folder / SIDECAR / "llm_config.json").write_bytes(dump_json(configs.llm_config))


def _shards(model: Model) -> Iterator[dict[str, Array]]:
    shard = {f"{name}.weight": gamma for name, gamma in model.tensors.norms.items()}
    for name, matrix in {"model.embed_tokens": model.embedding, **model.tensors.linears}.items():
        if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        if name != names.HEAD or not model.tied:
            shard[f"{name}.weight"] = matrix.dense()
        if matrix.bias is not None:
            shard[f"{name}.bias"] = matrix.bias
    if shard:
        yield shard


# MNN files hold six decimals, and float32 adds its own rounding.
TOLERANCE = 7e-7
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3_FACTORS = (32.0, 8.0)


def fit_rope(frequencies: Array) -> dict[str, Any] | None:
    """The `rope_parameters` that give these frequencies: a plain theta or Llama 3's scaling, or None."""
    stored = frequencies.astype(np.float64)
    exponents = np.arange(len(stored)) / len(stored)
    # The high frequencies have the most digits, and no scaling touches them.
    high = stored > 0.004
    weights = stored[high] ** 2 * exponents[high]
    if not weights.any():
        return None
    fitted = np.exp(-(weights @ np.log(stored[high])) / (weights @ exponents[high]))
    for digits in (4, 7):
        theta = float(f"{fitted:.{digits}g}")
        plain = theta**-exponents
        if np.abs(plain - stored).max() <= TOLERANCE:
            return {"rope_type": "default", "rope_theta": theta}
        turns = LLAMA3["original_max_position_embeddings"] * plain / (2 * np.pi)
        kept = np.interp(turns, (LLAMA3["low_freq_factor"], LLAMA3["high_freq_factor"]), (0, 1))
        for factor in LLAMA3_FACTORS:
            if np.abs(plain * (kept + (1 - kept) / factor) - stored).max() <= TOLERANCE:
                return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **LLAMA3}
    return None

"""What a GGUF file's header says about its model, and what it rules out. Transformers reads it."""

import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_TOKENIZER_TYPES
from transformers.integrations.gguf.reader import GGML_BLOCK, GgufHeader, read_gguf_metadata

from pipeline.errors import BadInput
from pipeline.mnn.configs import degenerate, unsupported
from pipeline.source.convert.gguf_tokenizer import PRE_TOKENIZERS
from pipeline.source.selection import split_gguf
from pipeline.source.support import why_not_dense, why_not_plain

ROPE_FACTORS, HEAD, EMBEDDING = "rope_freqs.weight", "output.weight", "token_embd.weight"
RULED_OUT = {
    "expert_count": "it is a mixture of experts",
    "attention.sliding_window": "it uses sliding-window attention",
    "pooling_type": "it is an embedding or ranking model",
}

# Transformers dequantizes every type that `gguf` does, but its header reader knows the sizes of fewer.
# Q5_0 is among the rest, and Q4_K_M falls back on it for rows that are no multiple of 256.
GGML_BLOCK.update({int(kind): sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if sizes[0] > 1})


@dataclass(frozen=True)
class Header:
    """`table` places the tensors. `skeleton` is the model without weights, with its mended config."""

    metadata: dict[str, Any]
    table: Any
    skeleton: Any


def read_header(file: Path, shown_as: object, size: int) -> Header:
    """The header of a supported model. `file` may be only the start of a file of `size` bytes."""
    try:
        metadata, _ = read_gguf_metadata(str(file))
        family, is_split = metadata["general.architecture"], metadata.get("split.count", 0) > 1
        own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
        refusal = _refusal(family, own)
    except (ValueError, TypeError, OverflowError, MemoryError, struct.error) as error:
        reason = str(error).replace(str(file), "it")[:300]
        raise BadInput(f"{shown_as} is truncated or not a GGUF file ({reason}). Download it again.") from None
    if is_split:
        raise split_gguf(shown_as)
    if refusal:
        raise unsupported(shown_as, refusal)
    try:
        table = GgufHeader.from_file(str(file))
        config = _config(family, own, {tensor.name: tensor.shape for tensor in table.tensors})
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config)
    except Exception as error:
        reason = " ".join(str(error).replace(str(file), "it").split())[:300].rstrip(".")
        cause = f"it has no {reason}" if isinstance(error, KeyError) else reason
        raise BadInput(
            f"{shown_as} cannot be loaded: {cause}. Download it again, or take the model in F16 or Q8_0."
        ) from None
    if (end := table.data_start + max(tensor.offset + tensor.nbytes for tensor in table.tensors)) > size:
        raise BadInput(f"{shown_as} is truncated: it has {size} of {end} bytes. Download it again.")
    _match_tensors(table, skeleton, shown_as)
    for first, second in pairwise(sorted(table.tensors, key=lambda tensor: tensor.offset)):
        # Only padding lies between two tensors, so a wrong offset or type shows.
        if not 0 <= second.offset - first.offset - first.nbytes < metadata.get("general.alignment", 32):
            raise degenerate(shown_as, second.name, "does not begin where the tensor before it ends")
    return Header(metadata, table, skeleton)


def _rope(own: dict[str, Any]) -> dict[str, Any]:
    """Transformers reads the base alone. As in llama.cpp, a factor with no type is linear."""
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    kind, rope = own.get("rope.scaling.type", "linear"), {"rope_theta": own.get("rope.freq_base", 10000.0)}
    if kind == "none" or (kind, factor) == ("linear", 1.0):
        return rope | {"rope_type": "default"}
    return rope | {"rope_type": kind, "factor": factor}


def _refusal(family: str, own: dict[str, Any]) -> str | None:
    if own.get("general.type") == "adapter":
        return "it is an adapter alone, which `llama-export-lora` merges into the GGUF file of its base model"
    config = {"model_type": family, "rope_parameters": _rope(own)}
    if reason := why_not_dense(config):
        return reason
    if reason := why_not_plain(config):
        return f"{reason}, which npupack builds from a checkpoint or an MNN download with the dropin layout"
    reasons = [reason for key, reason in RULED_OUT.items() if own.get(key)]
    if not own.get("attention.causal", True):
        reasons.append("its attention is not causal")
    if own.get("rope.scaling.attn_factor", 1) != 1:
        reasons.append("its rope scaling also scales attention")
    model, words = own.get("tokenizer.ggml.model"), own.get("tokenizer.ggml.pre")
    if model not in GGUF_TOKENIZER_TYPES:
        reasons.append(f"its tokenizer is of type {model}")
    elif model == "gpt2" and words not in PRE_TOKENIZERS:
        reasons.append(
            f"its pre-tokenizer ({words or 'unnamed'}) cannot be rebuilt from a GGUF file, though the "
            "original checkpoint may build"
        )
    return "; ".join(reasons) or None


def _config(family: str, own: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Any:
    """Transformers' own mapping of keys, and what that leaves at the defaults of some other model."""
    own = {"attention.head_count_kv": own["attention.head_count"], **own, "vocab_size": shapes[EMBEDDING][0]}
    values = {
        name: own[key] for key, name in GGUF_CONFIG_MAPPING[family].items() if not key.startswith("rope.")
    }
    head_dim = own.get("attention.key_length", values["hidden_size"] // values["num_attention_heads"])
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("its rotary embedding covers only part of each head, which is not supported")
    values |= {
        "head_dim": head_dim,
        # The file holds it in float32.
        "rms_norm_eps": float(f"{values['rms_norm_eps']:.7g}"),
        "rope_parameters": _rope(own),
        "tie_word_embeddings": HEAD not in shapes,
        "bos_token_id": own.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": own["tokenizer.ggml.eos_token_id"],
        "dtype": "float32",
    }
    if family != "qwen2":
        values["attention_bias"] = "blk.0.attn_q.bias" in shapes
    if family == "llama":
        values["mlp_bias"] = "blk.0.ffn_down.bias" in shapes
    if values["num_hidden_layers"] > len(shapes):
        raise ValueError(f"it names {values['num_hidden_layers']} layers and has {len(shapes)} tensors")
    return AutoConfig.for_model(family, **values)


def _match_tensors(table: Any, skeleton: Any, shown_as: object) -> None:
    """Transformers would pass over a tensor that it has no place for."""
    config = skeleton.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    wanted = {
        names.get_name(name, (".weight", ".bias")): tuple(weight.shape)
        for name, weight in skeleton.named_parameters()
    }
    found = {tensor.name: tensor.shape for tensor in table.tensors}
    if ROPE_FACTORS in found and config.model_type == "llama":
        wanted[ROPE_FACTORS] = (config.head_dim // 2,)
    if extra := sorted(found.keys() - wanted.keys()):
        raise unsupported(shown_as, f"the tensor {extra[0]} would be left unused")
    for name, shape in wanted.items():
        if found.get(name) != shape:
            raise BadInput(f"{shown_as} has no tensor {name} of shape {list(shape)}. Download it again.")

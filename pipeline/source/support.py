"""What a checkpoint's config.json rules out: for every layout, or for all but dropin."""

import re
from typing import Any

from pipeline.architecture import FAMILIES

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# The entries of `auto_map` that decide what a language model computes.
MODEL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText")
NO_CODE = "npupack runs no code that comes with a checkpoint"
LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def model_type(config: dict[str, Any]) -> str:
    """MiniCPM's configs may name only their class."""
    return str(config.get("model_type", "minicpm" if _classes(config) == ["MiniCPMForCausalLM"] else None))


def _classes(config: dict[str, Any]) -> list[str]:
    named = config.get("architectures")
    return list(map(str, named)) if isinstance(named, list) else []


def why_not_dense(config: dict[str, Any]) -> str | None:
    """Why no layout builds a checkpoint with this config.json."""
    family, inner = model_type(config), config.get("text_config")
    text = config | inner if isinstance(inner, dict) else config
    if "moe" in family or any(text.get(key) for key in EXPERT_COUNTS):
        return f"it is a mixture of experts ({family})"
    if config.get("quantization_config"):
        return "its weights are already quantized (quantization_config)"
    if (classes := _classes(config)) and not any(name.endswith(LANGUAGE_MODELS) for name in classes):
        return f"it is a {classes[0]}, an embedding model or a classifier that writes no text"
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        return "it is an embedding model, whose attention is not causal"
    if config.get("is_encoder_decoder"):
        return f"it has an encoder and a decoder ({family})"
    pointers = config.get("auto_map")
    custom = [pointers[key] for key in MODEL_CLASSES if key in pointers] if isinstance(pointers, dict) else []
    own = re.sub(r"[\W_]", "", family.removesuffix("_text"))
    for pointer in map(str, custom):
        name = pointer.rpartition(".")[2].replace("_", "")
        if not re.fullmatch(rf"{own}(text)?(Config|Model|{'|'.join(LANGUAGE_MODELS)})", name, re.IGNORECASE):
            return (
                f"its auto_map names {pointer}, code of its own that may compute something else than a "
                f"{family} model, and {NO_CODE}"
            )
    return None


def why_not_plain(config: dict[str, Any]) -> str | None:
    """Why only the dropin layout builds a dense checkpoint with this config.json."""
    if config.get("vision_config"):
        return f"it is a vision model ({model_type(config)})"
    if model_type(config) not in FAMILIES:
        return f"its model type is {model_type(config)}"
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        return "its rope_scaling is not a table"
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3", "linear"):
        return f"it uses {rope_type} rope scaling, which is more than a change of frequencies"
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        return "its rotary embedding covers only part of each head"
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"its activation is {config['hidden_act']}, not SiLU"
    layers, first_sliding = config.get("num_hidden_layers"), config.get("max_window_layers", 28)
    has_such_layers = (
        not (isinstance(layers, int) and isinstance(first_sliding, int)) or first_sliding < layers
    )
    by_flag = config.get("use_sliding_window") and has_such_layers and not config.get("layer_types")
    if by_flag or "sliding_attention" in str(config.get("layer_types")):
        return "it uses sliding-window attention"
    return None

"""Tiny random checkpoints of the families that only the dropin layout builds."""

import json

from tests.models import random_checkpoint

FOUR_LAYERS = {"num_hidden_layers": 4}
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 10000.0, "original_max_position_embeddings": 4096,
    "short_factor": [1 + index / 8 for index in range(8)], "long_factor": [2.0] * 8,
}  # fmt: skip
SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
NO_PADDING = {"pad_token_id": None}
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 24, "tie_word_embeddings": False}),
    "phi2": ("phi", {"head_dim": 16, "tie_word_embeddings": False}),
    "phi3": (
        "phi3",
        {"head_dim": 16, "rope_parameters": LONG_ROPE, "max_position_embeddings": 16384, **NO_PADDING},
    ),
    "smollm3": ("smollm3", FOUR_LAYERS | NO_PADDING),
    "lfm2": ("lfm2", {"head_dim": 16, "layer_types": ["conv", "full_attention"]}),
    "minicpm": ("llama", {"head_dim": 16}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 48, "query_pre_attn_scalar": 48, "layer_types": SLIDING_THEN_FULL},
    ),
    "qwen35": (
        "qwen3_5_text",
        {
            "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
            "linear_num_value_heads": 4, "head_dim": 64, **FOUR_LAYERS,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                "mrope_section": [3, 3, 2], "mrope_interleaved": True,
            },
        },
    ),
}  # fmt: skip
# Its checkpoints come with code of their own: Llama's, with three factors.
MINICPM = {
    "model_type": "minicpm", "architectures": ["MiniCPMForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "modeling_minicpm.MiniCPMForCausalLM"},
    "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16,
}  # fmt: skip


def _centre_norms(model):
    """These families store each factor less one."""
    for module in model.modules():
        if type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm"):
            module.weight -= 1


def family_checkpoint(folder, name, **changes):
    model_type, shape = FAMILIES[name]
    random_checkpoint(folder, model_type, change=_centre_norms, **shape | changes)
    if name == "minicpm":
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | MINICPM))
    return folder

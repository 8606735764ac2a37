"""Tell llmexport where a model's modules are, and give it back the arithmetic that it would drop.

It rebuilds each model from a table of module names, and what the table lacks is lost without a word.
Whatever is not restored here is found by the comparison with Transformers, and refused.
"""

import copy
import math
from functools import reduce
from typing import Any

import torch

from pipeline.source.convert.loading import sliding_window

# llmexport works these families' rotary embeddings out itself.
OWN_ROTARY = ("gemma4",)


def map_modules(mapper: Any, model: Any) -> tuple[str, dict[str, Any]]:
    """llmexport's name for the family, and its table of module names, fitted to this Transformers."""
    config, text = model.config, model.config.get_text_config()
    family, table = mapper.get_map(config)
    modules = dict(model.named_modules())
    if table["model"]["blocks"] not in modules or family not in mapper.mapper:
        # The text half alone: the table is for another wrapping of it, or there is none.
        names = (text.model_type, text.model_type.removesuffix("_text"))
        family = next((name for name in names if name in mapper.mapper), text.model_type)
        table = copy.deepcopy(mapper.mapper.get(family, mapper.default_map))
        decoder = next(name for name, module in modules.items() if module is model.get_decoder())
        inside = "" if text is config else "text_config."
        table["config"] = {key: inside + path.split(".")[-1] for key, path in table["config"].items()}
        table["model"] = {"lm": "lm_head"} | {
            key: f"{decoder}.{table['model'][key].split('.')[-1]}"
            for key in ("embed", "blocks", "final_layernorm")
        }
    # These are set afterwards, and it fails on some forms of them.
    left_out = ("sliding_window",) * (not _is_set(config, table["config"].get("sliding_window", "")))
    left_out += ("rope_",) * _takes_frequencies(family, text)
    kept = {key: path for key, path in table["config"].items() if not key.startswith(left_out)}
    return family, table | {"config": kept}


def _is_set(config: Any, path: str) -> bool:
    return reduce(lambda within, name: getattr(within, name, None), path.split("."), config) is not None


def _takes_frequencies(family: str, text: Any) -> bool:
    return family not in OWN_ROTARY and "mrope_section" not in (getattr(text, "rope_parameters", None) or {})


def restore_arithmetic(exporter: Any, model: Any) -> None:
    """`model` is the Transformers model that the exporter has just taken apart."""
    text, decoder, rebuilt = model.config.get_text_config(), model.get_decoder(), exporter.model
    window, sliding = sliding_window(text)
    if sliding:
        # MNN makes a windowed mask only for "mix".
        rebuilt.config.attention_type, rebuilt.config.sliding_attn_layers = "mix", sliding
        rebuilt.config.sliding_window = window
        exporter.llm_config |= {"attention_type": "mix", "sliding_window": window}
    if _takes_frequencies(exporter.model_type, text):
        _restore_rotary(rebuilt, decoder.rotary_emb)

    for block, layer in zip(rebuilt.blocks, decoder.layers, strict=True):
        if not getattr(getattr(layer, "self_attn", None), "use_rope", True):
            block.self_attn.rotary = None
        if hasattr(block.self_attn, "attn_scaling"):
            _scale_queries(block.self_attn)
            exporter.llm_config.pop("attn_scale", None)
        if hasattr(layer, "residual_multiplier"):
            block.scale_depth = layer.residual_multiplier * math.sqrt(len(rebuilt.blocks))
    if hasattr(decoder, "embedding_multiplier"):
        rebuilt.scale_emb = float(decoder.embedding_multiplier)
        norm = rebuilt.final_layernorm
        norm.weight = torch.nn.Parameter(norm.weight / text.logits_scaling)


def _restore_rotary(rebuilt: Any, source: Any) -> None:
    """Transformers' own frequencies, with any scaling. Sliding layers may have others than the rest."""

    def rotary(prefix: str) -> Any:
        result = copy.deepcopy(rebuilt.rotary)
        result.theta = getattr(source, f"{prefix}inv_freq").float()
        result.attention_scaling = getattr(source, f"{prefix}attention_scaling")
        result.is_scaled = result.attention_scaling != 1
        return result

    kinds = [kind for kind in ("sliding_attention_", "full_attention_") if hasattr(source, f"{kind}inv_freq")]
    rebuilt.rotary = rotary(kinds[0] if kinds else "")
    if len(kinds) == 2:
        rebuilt.rotary_full = rotary(kinds[1])


def _scale_queries(attention: Any) -> None:
    """Puts an unusual scale of the scores into the graph, since MNN 3.5.0 ignores `attn_scale`."""
    factor = attention.attn_scaling * math.sqrt(attention.head_dim)
    if not math.isclose(factor, 1):
        attention.fused_attn.register_forward_pre_hook(lambda _, inputs: (inputs[0] * factor, *inputs[1:]))

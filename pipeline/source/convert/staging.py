"""Lay out a checkpoint for llmexport, which would run any code that it names. For workers."""

import math
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json, read_json
from pipeline.mnn.configs import CONFIG, degenerate, unsupported
from pipeline.source.convert.adapter import merge_adapter
from pipeline.source.locate import Source
from pipeline.source.selection import ADAPTER_CONFIG, ADAPTER_FILES
from pipeline.source.support import NO_CODE, model_type

CONFIGS = (CONFIG, "tokenizer_config.json", "generation_config.json")
TAIL_BYTES = 2048


def stage_checkpoint(source: Source, folder: Path) -> None:
    """Links to the files that the manifest will list and to no others, with no pointer to remote code."""
    for name in source.names:
        original, staged = source.folder / name, folder / name
        if name.endswith(".safetensors"):
            _require_whole(original, is_adapter=name in ADAPTER_FILES)
        if name in ADAPTER_FILES:
            continue
        staged.parent.mkdir(parents=True, exist_ok=True)
        if name in CONFIGS:
            staged.write_bytes(dump_json(_without_custom_code(read_json(original), original)))
        elif name.endswith((".json", ".txt", ".jinja")) and "/" not in name:
            staged.write_text(_text(original), encoding="utf-8")
        else:
            staged.symlink_to(original)
    if ADAPTER_CONFIG in source.names:
        merge_adapter(source.folder, folder)


def _require_whole(file: Path, *, is_adapter: bool) -> None:
    try:
        names = safe_open(file, "numpy").offset_keys()  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise BadInput(f"{file} is truncated or damaged ({error}). Download it again.") from None
    if is_adapter or not names:
        return
    if any(name.startswith(("layers.", "embed_tokens.")) for name in names):
        raise unsupported(file.parent, "it is an embedding model (its tensors were saved without lm_head)")
    with file.open("rb") as handle:
        handle.seek(max(file.stat().st_size - TAIL_BYTES, 0))
        # Spare rows of a vocabulary, biases and some norms are zero by right.
        if not any(handle.read()) and "proj.weight" in names[-1]:
            raise degenerate(file, names[-1], "ends in zeros")


def _without_custom_code(config: dict[str, Any], path: Path) -> dict[str, Any]:
    pointers = config.pop("auto_map", None)
    named = pointers.get("AutoTokenizer") if isinstance(pointers, dict) else pointers
    for pointer in filter(None, named if isinstance(named, list) else [named]):
        if not hasattr(transformers, str(pointer).rpartition(".")[2].removesuffix("Fast")):
            raise unsupported(path.parent, f"its auto_map names the tokenizer {pointer}, and {NO_CODE}")
    return _as_granite(config) if path.name == CONFIG and model_type(config) == "minicpm" else config


def _as_granite(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers has no MiniCPM, but Granite is the same model: Llama with three constant factors."""
    try:
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        factors = {
            "embedding_multiplier": float(config.get("scale_emb", 1)),
            "residual_multiplier": config.get("scale_depth", 1) / math.sqrt(layers),
            "logits_scaling": hidden / config.get("dim_model_base", 1),
            "attention_multiplier": (hidden // config["num_attention_heads"]) ** -0.5,
        }
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return config
    own = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    return {"tie_word_embeddings": True, **config, **factors, **own}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Download it again.") from None

"""Which kind of model a folder or a repository holds, and which of its files a build reads.

Only small files are looked into, so an unsupported model is refused before its weights are fetched.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pipeline.architecture import FAMILIES
from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.files.paths import is_safe_path
from pipeline.mnn.configs import CONFIG, DEFAULT_NAMES, Configs, describe_family, require_file, unsupported

MNN, TRANSFORMERS, GGUF = "mnn", "transformers", "gguf"
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
COMPANIONS = (
    *TOKENIZERS, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "generation_config.json",
)  # fmt: skip
# Where `dequantize` keeps a download's tokenizer and configs, in MNN's own formats, for `export`.
SIDECAR = "mnn"
SIDECAR_TOKENIZERS = (f"{SIDECAR}/tokenizer.txt", f"{SIDECAR}/tokenizer.mtok")
SIDECAR_CONFIGS = (f"{SIDECAR}/config.json", f"{SIDECAR}/llm_config.json")
CARD = "README.md"
SPLIT_GGUF = re.compile(r"-\d{5}-of-(?!00001)\d{5}(?=\.gguf$)")


def select_files(
    place: str, present: Collection[str], fetch: Callable[[str], Path], pinned: Collection[str] = ()
) -> tuple[str, list[str]]:
    """The kind and the file names. `fetch` gives a file's local path; `pinned` chooses among GGUF files."""

    def need(name: str) -> str:
        if name not in present:
            raise BadInput(f"{place}/{name} is missing. Download the whole model again.")
        return name

    ggufs = sorted(name for name in present if name.lower().endswith(".gguf"))
    if chosen := sorted(name for name in pinned if name.lower().endswith(".gguf")):
        return GGUF, [_whole(place, need(chosen[0]))]
    if any(DEFAULT_NAMES[key] in present for key in ("llm_model", "llm_weight", "llm_config")):
        return MNN, _mnn_files(place, present, lambda name: require_file(fetch(need(name))), need)
    if any(
        name.endswith((".safetensors", ".safetensors.index.json")) and "/" not in name for name in present
    ):
        return TRANSFORMERS, _checkpoint_files(
            place, present, lambda name: require_file(fetch(need(name))), need
        )
    if len({SPLIT_GGUF.sub("", name) for name in ggufs}) == 1:
        return GGUF, [_whole(place, ggufs[0])]
    if ggufs:
        raise BadInput(
            f"{place} holds several GGUF files ({', '.join(ggufs)}). Name one: as a local file, or in a "
            "recipe made by `npupack new --file`."
        )
    if TOKENIZERS[0] in present and not any(name.endswith(".bin") for name in present):
        need(WEIGHTS)
    raise BadInput(
        f"{place} holds no model: no llm.mnn, no {WEIGHTS} and no .gguf file. Check the name; "
        "weights in pytorch_model.bin must be saved as safetensors first."
    )


def split_gguf(place: object) -> BadInput:
    """The error for one part of a GGUF model that comes in several files."""
    return BadInput(
        f"{place} is one part of a split GGUF model. Join the parts with `llama-gguf-split --merge`, "
        "and name the joined file."
    )


def _whole(place: str, name: str) -> str:
    if SPLIT_GGUF.search(name):
        raise split_gguf(f"{place}/{name}")
    return name


def _mnn_files(
    place: str, present: Collection[str], fetch: Callable[[str], Path], need: Callable[[str], str]
) -> list[str]:
    path = fetch(CONFIG)
    fetch(Configs(path.parent, read_json(path), {}).name("llm_config"))
    configs = Configs.read(path.parent)
    extras = [f"it comes with {name}" for name in ("visual.mnn", "audio.mnn", "lora.mnn") if name in present]
    if reason := configs.reason_to_refuse() or "; ".join(extras):
        raise unsupported(place, reason)
    return sorted({*map(need, configs.file_names()), *({configs.name("context_file")} & set(present))})


def _checkpoint_files(
    place: str, present: Collection[str], fetch: Callable[[str], Path], need: Callable[[str], str]
) -> list[str]:
    if reason := checkpoint_refusal(read_json(fetch(CONFIG))):
        raise unsupported(place, reason)
    weights = [WEIGHTS]
    if WEIGHTS not in present:
        places = read_json(fetch(WEIGHT_INDEX)).get("weight_map")
        shards = list(places.values()) if isinstance(places, dict) else []
        if not shards or not all(isinstance(name, str) and is_safe_path(name) for name in shards):
            raise BadInput(f"{place}/{WEIGHT_INDEX} does not list the weight files. Download it again.")
        weights = [WEIGHT_INDEX, *shards]
    if sidecar := [name for name in SIDECAR_TOKENIZERS if name in present]:
        return sorted(set(map(need, [CONFIG, *weights, *SIDECAR_CONFIGS, sidecar[0]])))
    if not any(name in present for name in TOKENIZERS):
        need(TOKENIZERS[0])
    return sorted({CONFIG, *map(need, weights), *(name for name in COMPANIONS if name in present)})


def checkpoint_refusal(config: dict[str, Any]) -> str | None:
    """Why a checkpoint with this config.json cannot be converted exactly. llmexport would not say."""
    if config.get("vision_config"):
        return f"it is a vision model ({config.get('model_type')})"
    if any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        return f"it is a mixture of experts ({config.get('model_type')})"
    if config.get("model_type") not in FAMILIES:
        return describe_family(config.get("model_type"))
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
    if config.get("quantization_config"):
        return "its weights are already quantized (quantization_config)"
    layers, first_sliding = config.get("num_hidden_layers"), config.get("max_window_layers", 28)
    has_such_layers = (
        not (isinstance(layers, int) and isinstance(first_sliding, int)) or first_sliding < layers
    )
    by_flag = config.get("use_sliding_window") and has_such_layers and not config.get("layer_types")
    if by_flag or "sliding_attention" in str(config.get("layer_types")):
        return "it uses sliding-window attention"
    return None

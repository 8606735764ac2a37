"""Which kind of model a folder or a repository holds, and which of its files a build reads.

Only small files are looked into, so an unsupported model is refused before its weights are fetched.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.files.paths import is_safe_path
from pipeline.mnn.configs import (
    CONFIG,
    DEFAULT_NAMES,
    Configs,
    needs_dropin,
    require_file,
    unsupported,
)
from pipeline.settings import DROPIN
from pipeline.source.support import why_not_dense, why_not_plain

MNN, TRANSFORMERS, GGUF = "mnn", "transformers", "gguf"
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
COMPANIONS = (
    *TOKENIZERS, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "generation_config.json",
)  # fmt: skip
# Transformers reads these only where it finds no other tokenizer.
RARE_TOKENIZERS = ("tekken.json", "tiktoken.model", "spiece.model", "vocab.txt")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
EMBEDDING_MODEL_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
# Where `dequantize` keeps a download's tokenizer and configs, in MNN's own formats, for `export`.
SIDECAR = "mnn"
SIDECAR_TOKENIZERS = (f"{SIDECAR}/tokenizer.txt", f"{SIDECAR}/tokenizer.mtok")
SIDECAR_CONFIGS = (f"{SIDECAR}/config.json", f"{SIDECAR}/llm_config.json")
CARD = "README.md"
SPLIT_GGUF = re.compile(r"-\d{5}-of-(?!00001)\d{5}(?=\.gguf$)")


def select_files(
    place: str,
    present: Collection[str],
    fetch: Callable[[str], Path],
    pinned: Collection[str] = (),
    layout: str = DROPIN,
) -> tuple[str, list[str]]:
    """The kind and the file names. `fetch` gives a file's local path; `pinned` chooses among GGUF files."""

    def need(name: str) -> str:
        if name not in present:
            raise BadInput(f"{place}/{name} is missing. Download the whole model again.")
        return name

    def get(name: str) -> Path:
        return require_file(fetch(need(name)))

    ggufs = sorted(name for name in present if name.lower().endswith(".gguf"))
    adapter = [name for name in ADAPTER_FILES if name in present]
    if chosen := sorted(name for name in pinned if name.lower().endswith(".gguf")):
        return GGUF, [_whole(place, need(chosen[0]))]
    if any(DEFAULT_NAMES[key] in present for key in ("llm_model", "llm_weight", "llm_config")):
        return MNN, _mnn_files(place, present, get, need, layout)
    weights = [name for name in present if name.endswith((".safetensors", ".safetensors.index.json"))]
    if any("/" not in name and name not in adapter for name in weights):
        return TRANSFORMERS, _checkpoint_files(place, present, get, need, layout)
    if adapter:
        base = ADAPTER_CONFIG in present and read_json(get(ADAPTER_CONFIG)).get("base_model_name_or_path")
        raise BadInput(
            f"{place} holds an adapter ({adapter[0]}) without the checkpoint that it changes. Put the "
            f"{CONFIG}, {WEIGHTS} and tokenizer of {base or 'its base model'} into one folder with it, "
            "and name that folder."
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
    place: str,
    present: Collection[str],
    fetch: Callable[[str], Path],
    need: Callable[[str], str],
    layout: str,
) -> list[str]:
    path = fetch(CONFIG)
    fetch(Configs(path.parent, read_json(path), {}).name("llm_config"))
    configs = Configs.read(path.parent)
    configs.require_dense(place)
    for name in ("lora.mnn", *ADAPTER_FILES):
        if name in present:
            raise BadInput(
                f"{place} is not supported: it comes with {name}, an adapter that cannot be merged into an "
                "MNN download. Build from the checkpoint with the adapter beside it, or move it away."
            )
    if layout != DROPIN:
        configs.require_plain(place)
        for name in ("visual.mnn", "audio.mnn"):
            if name in present:
                raise needs_dropin(place, f"it comes with {name}")
    return sorted({*map(need, configs.file_names()), *(set(configs.optional_names()) & set(present))})


def _checkpoint_files(
    place: str,
    present: Collection[str],
    fetch: Callable[[str], Path],
    need: Callable[[str], str],
    layout: str,
) -> list[str]:
    config = read_json(fetch(CONFIG))
    marks = [f"it is an embedding model (it has {name})" for name in EMBEDDING_MODEL_FILES if name in present]
    if reason := marks[0] if marks else why_not_dense(config):
        raise unsupported(place, reason)
    if layout != DROPIN and (reason := why_not_plain(config)):
        raise needs_dropin(place, reason)
    weights = [WEIGHTS]
    if WEIGHTS not in present:
        places = read_json(fetch(WEIGHT_INDEX)).get("weight_map")
        shards = list(places.values()) if isinstance(places, dict) else []
        if not shards or not all(isinstance(name, str) and is_safe_path(name) for name in shards):
            raise BadInput(f"{place}/{WEIGHT_INDEX} does not list the weight files. Download it again.")
        weights = [WEIGHT_INDEX, *shards]
    weights += _adapter_files(place, present)
    if sidecar := [name for name in SIDECAR_TOKENIZERS if name in present]:
        return sorted(set(map(need, [CONFIG, *weights, *SIDECAR_CONFIGS, sidecar[0]])))
    text = [name for name in COMPANIONS if name in present]
    if not any(name in present for name in TOKENIZERS):
        text.append(need(next((name for name in RARE_TOKENIZERS if name in present), TOKENIZERS[0])))
    return sorted({CONFIG, *map(need, weights), *text})


def _adapter_files(place: str, present: Collection[str]) -> list[str]:
    if ADAPTER_FILES[2] in present and ADAPTER_WEIGHTS not in present:
        raise BadInput(
            f"{place}/{ADAPTER_FILES[2]} is an adapter in a format that can run code when it is read. "
            f"Save it as {ADAPTER_WEIGHTS}, or move it away to build the model without it."
        )
    return [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if any(name in present for name in ADAPTER_FILES) else []

"""Merge an adapter, such as a LoRA, into the checkpoint that it lies beside. For workers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json, read_json
from pipeline.source.convert.loading import load_checkpoint, one_line
from pipeline.source.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_INDEX


def merge_adapter(source: Path, staged: Path) -> None:
    """Replaces the staged links to the weights by weights with the adapter of `source` in them."""
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict

    settings, model = read_json(source / ADAPTER_CONFIG), load_checkpoint(staged, source)
    stored = set(safe_open(source / ADAPTER_WEIGHTS, "pt").keys())  # type: ignore[no-untyped-call]
    adapter = staged.with_name("adapter")
    adapter.mkdir()
    (adapter / ADAPTER_CONFIG).write_bytes(dump_json(settings | {"base_model_name_or_path": None}))
    (adapter / ADAPTER_WEIGHTS).symlink_to(source / ADAPTER_WEIGHTS)
    if not settings.get("ensure_weight_tying") and any("lm_head" in key or "embed" in key for key in stored):
        _untie(model)
    try:
        config = PeftConfig.from_pretrained(str(adapter))
        if config.is_prompt_learning:
            raise ValueError("it adds to the prompt and not to the weights")
        if config.task_type not in (None, "CAUSAL_LM"):
            raise ValueError(f"it is for the task {config.task_type}, and not for writing text")
        adapted = PeftModel.from_pretrained(model, str(adapter))
        # peft passes over a tensor that it has no place for, and leaves a missing one at its first value.
        needed, known = (
            set(get_peft_model_state_dict(adapted, save_embedding_layers=too)) for too in (False, True)
        )
        if odd := sorted(needed - stored) + sorted(stored - known):
            raise ValueError(f"{odd[0]} is {'missing' if odd[0] in needed else 'for another model'}")
        merged = adapted.merge_and_unload(safe_merge=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise BadInput(
            f"The {settings.get('peft_type', 'unnamed')} adapter in {source / ADAPTER_CONFIG} cannot be "
            f"merged into the checkpoint beside it: {one_line(error)}. Put it beside the model that it was "
            "trained on, or move it away to build the model without it."
        ) from None
    for link in (*staged.rglob("*.safetensors"), staged / WEIGHT_INDEX):
        link.unlink(missing_ok=True)
    # The staged generation_config.json stays as the source has it.
    merged.can_generate = lambda: False
    merged.save_pretrained(staged, max_shard_size="1GB")


def _untie(model: Any) -> None:
    """An adapter changes the embedding or lm_head alone, and a merge into shared weights changes both."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False

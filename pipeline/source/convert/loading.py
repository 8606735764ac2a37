"""Load a staged checkpoint with Transformers, and refuse one whose tensors are wrong. For workers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from pipeline.errors import BadInput, CheckFailed
from pipeline.files.documents import read_json
from pipeline.mnn.configs import CONFIG, degenerate, unsupported

# Training leaves single zeros and pruning leaves whole rows or columns. Neither gives a longer run
# than this that starts or ends inside a row.
LONGEST_ZERO_RUN = 1024


def one_line(error: Exception) -> str:
    """A library's message, to stand inside a sentence."""
    return " ".join(str(error).split())[:300].rstrip(".")


def load_checkpoint(checkpoint: Path, shown_as: Path) -> Any:
    """The model in its own number type, with every tensor of the files in its place."""
    if (family := read_json(checkpoint / CONFIG).get("model_type")) not in CONFIG_MAPPING_NAMES:
        raise BadInput(
            f"{shown_as} is not supported: Transformers does not know the model type {family}, and npupack "
            "runs no code that comes with a checkpoint. Build an MNN download of the model instead."
        )
    try:
        sees = getattr(AutoConfig.from_pretrained(checkpoint), "vision_config", None) is not None
        model, loading = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            checkpoint, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
        )
    except Exception as error:
        raise BadInput(
            f"Transformers cannot load {shown_as}: {one_line(error)}. "
            "Correct its config.json or download it again."
        ) from None
    if extra := sorted(loading["unexpected_keys"]):
        raise unsupported(shown_as, f"the tensor {extra[0]} would be left unused")
    if lacking := sorted(loading["missing_keys"]) + sorted(key[0] for key in loading["mismatched_keys"]):
        raise BadInput(f"{shown_as} has no {lacking[0]} that fits its config.json. Download it again.")
    return model.requires_grad_(False)


def require_living_weights(model: Any, shown_as: Path) -> None:
    """A download that was cut short or never filled in holds zeros, and loads without complaint."""
    for name, value in model.named_parameters():
        if not all(bound.isfinite() for bound in torch.aminmax(value)):
            raise CheckFailed(
                f"{shown_as}: {name} holds a NaN or an infinite value. Download the model again."
            )
    faults = [f"{name}.weight {fault}" for name, module in model.named_modules() if (fault := _fault(module))]
    if faults:
        raise degenerate(shown_as, "; ".join(faults[:3]))


def _fault(module: Any) -> str | None:
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
        return _matrix_fault(module.weight)
    is_norm = "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None
    return _norm_fault(module) if is_norm else None


def _matrix_fault(weight: Any) -> str | None:
    lowest, highest = torch.aminmax(weight, dim=1)
    if lowest.min() == highest.max():
        return f"is {float(highest.max()):g} throughout"
    empty = (lowest == 0) & (highest == 0)
    if empty.float().mean() > 0.75:
        return f"is zero in {int(empty.sum())} of its {len(empty)} rows"
    values, columns, half = weight.flatten(), weight.shape[1], LONGEST_ZERO_RUN // 2
    # Such a run holds a multiple of `half`, which spares a look at most values.
    stop = 0
    for place in (values[::half] == 0).nonzero().flatten().mul(half).tolist():
        if place >= stop and not values[place : place + half].any():
            start, stop = place - _leading_zeros(values[max(place - half, 0) : place].flip(0)), place
            while (more := _leading_zeros(values[stop : stop + (1 << 16)])) > 0:
                stop += more
            if stop - start >= max(LONGEST_ZERO_RUN, columns) and _is_ragged(weight, start, stop):
                return f"holds {stop - start} zeros in a row"
    return None


def _leading_zeros(values: Any) -> int:
    others = values.nonzero()
    return int(others[0]) if len(others) else len(values)


def _is_ragged(weight: Any, start: int, stop: int) -> bool:
    """Whether a run covers part of a row, other than a few chance zeros or columns that are all zero."""
    columns = weight.shape[1]
    before, after = -start % columns, stop % columns
    return any(
        part.shape[1] > 16 and part.any() for part in (weight[:, columns - before :], weight[:, :after])
    )


def _norm_fault(norm: Any) -> str | None:
    """By its effect, since some families store the factor less one."""
    signs = torch.ones_like(norm.weight)
    signs[..., ::2] = -1
    try:
        factors = norm(signs[None]).flatten()
    except (TypeError, RuntimeError, AttributeError):  # It takes a gate, or more dimensions.
        return None
    dead = _leading_zeros(factors.flip(0))
    return f"ends in {dead} zeros, of {len(factors)} values" if dead > max(16, len(factors) // 16) else None


def sliding_window(config: Any) -> tuple[int, list[int]]:
    """The size of a text model's attention window, and the layers that have it."""
    size, layers = getattr(config, "sliding_window", None), range(config.num_hidden_layers)
    if not size or size >= getattr(config, "max_position_embeddings", size + 1):
        return 0, []
    if kinds := getattr(config, "layer_types", None):
        return size, [layer for layer in layers if kinds[layer] == "sliding_attention"]
    # A config keeps keys that its family's code does not read.
    return size, list(layers) if hasattr(type(config), "sliding_window") else []

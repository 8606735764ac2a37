"""A GGUF file as a Transformers checkpoint. For worker processes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.integrations.gguf.reader import load_gguf_state_dict
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from pipeline.errors import BadInput
from pipeline.mnn.configs import unsupported
from pipeline.source.convert.checkpoint import fit_rope
from pipeline.source.convert.gguf_tokenizer import write_tokenizer
from pipeline.source.gguf_header import ROPE_FACTORS, Header, read_header
from pipeline.source.selection import WEIGHTS


def gguf_to_checkpoint(file: Path, folder: Path) -> None:
    """Fills `folder`. In float32, since any narrower type would change the dequantized weights."""
    header = read_header(file, file, file.stat().st_size)
    config = header.skeleton.config
    config.architectures = [type(header.skeleton).__name__]
    config.rope_parameters = _rope_parameters(header, file)
    config.save_pretrained(folder)
    write_tokenizer(file, folder, header.metadata)
    try:
        loaded = load_gguf_checkpoint(str(file), True, header.skeleton, torch.float32)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise BadInput(
            f"{file} cannot be loaded: {error}. Download it again, or take the model in F16 or Q8_0."
        ) from None
    save_file(loaded["tensors"], folder / WEIGHTS, {"format": "pt"})


def _rope_parameters(header: Header, file: Path) -> dict[str, Any]:
    """Llama 3's scaling comes as a tensor of divisors for the frequencies, which Transformers ignores."""
    rope, tensors = header.skeleton.config.rope_parameters, load_gguf_state_dict(header.table)
    if ROPE_FACTORS not in tensors:
        return rope
    divisors = tensors[ROPE_FACTORS][...].double().numpy() * rope.get("factor", 1)
    plain = rope["rope_theta"] ** -(np.arange(len(divisors)) / len(divisors))
    if fitted := (divisors >= 1).all() and fit_rope(plain / divisors):
        return fitted
    raise unsupported(file, f"its {ROPE_FACTORS} holds another rope scaling than Llama 3's")

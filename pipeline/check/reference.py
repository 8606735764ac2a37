"""The reference: a download run in float32 by Transformers' own layers, one layer at a time."""

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AutoConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pipeline import architecture as names
from pipeline.check.algebra import project
from pipeline.graph.ir import Array
from pipeline.graph.parts import Part
from pipeline.source.checkpoint import checkpoint_config
from pipeline.source.model import Model

# What one layer computed: Q, K, V, attention and hidden, each as [tokens, values].
Trace = dict[str, Array]


def _recording_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    result = sdpa_attention_forward(module, q, k, v, mask, **options)
    seen = {"Q": q * options["scaling"], "K": k, "V": v}
    module.seen = {name: value.transpose(1, 2) for name, value in seen.items()} | {"attention": result[0]}
    return result


AttentionInterface.register("recording", _recording_attention)


class _Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, weight: Callable[[], Array], bias: Array | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, 0 if bias is None else torch.tensor(bias)

    def forward(self, x: Any) -> Any:
        return project(x, torch.from_numpy(self.weight())) + self.bias


class Reference:
    """Shares nothing with the pack's graphs but the reader of the download."""

    def __init__(self, model: Model) -> None:
        self.model, family = model, model.arch.family
        self.config = AutoConfig.for_model(**checkpoint_config(model), attn_implementation="recording")
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        self.layer_class, self.norm_class, rotary_class = (
            getattr(module, family.capitalize() + name)
            for name in ("DecoderLayer", "RMSNorm", "RotaryEmbedding")
        )
        self.rotary = rotary_class(self.config)
        self.rotary.inv_freq = torch.tensor(model.frequencies)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def layer(self, index: int, hidden: Array, positions: Array, weight: Callable[[str], Array]) -> Trace:
        """One layer over a whole sequence. `weight` gives a linear's float32 matrix by name."""
        tensors, prefix = self.model.tensors.of(Part(index)), names.in_layer(index, "")
        with torch.device("meta"):
            layer = self.layer_class(self.config, index).eval()
        for name, matrix in tensors.linears.items():
            layer.set_submodule(name.removeprefix(prefix), _Linear(partial(weight, name), matrix.bias))
        for name, gamma in tensors.norms.items():
            layer.get_submodule(name.removeprefix(prefix)).weight = torch.nn.Parameter(torch.tensor(gamma))
        x = torch.tensor(hidden)[None]
        result = layer(x, position_embeddings=self.rotary(x, torch.tensor(positions)[None]))
        seen = layer.self_attn.seen | {"hidden": result}
        return {name: value.reshape(len(hidden), -1).numpy() for name, value in seen.items()}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def final_norm(self, hidden: Array) -> Array:
        norm = self.norm_class(self.model.arch.hidden, self.model.arch.eps)
        norm.weight = torch.nn.Parameter(torch.tensor(self.model.tensors.norms[names.FINAL_NORM]))
        return norm(torch.tensor(hidden)).numpy()

    def logits(self, hidden: Array, head: Iterable[Array] | None = None) -> Array:
        """The final norm and the head, whose float32 rows come in blocks. By default, the download's."""
        x = torch.from_numpy(self.final_norm(hidden))
        blocks = head or (values for _, values in self.model.tensors.linears[names.HEAD].blocks(1 << 21))
        return np.hstack([project(x, torch.from_numpy(block)).numpy() for block in blocks])

    def forward(self, hidden: Array, positions: Array, layers: Iterable[int]) -> Array:
        """The hidden state after some layers, with the download's own weights."""
        for index in layers:
            hidden = self.layer(
                index, hidden, positions, lambda name: self.model.tensors.linears[name].dense()
            )["hidden"]
        return hidden

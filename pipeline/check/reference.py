"""The reference: a download run in float32 by Transformers' own layers, one layer at a time."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AutoConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pipeline import architecture as names
from pipeline.graph.interpreter import project
from pipeline.graph.ir import Array
from pipeline.mnn.model import Model
from pipeline.mnn.weights import Matrix
from pipeline.source.convert.checkpoint import checkpoint_config

# What one layer computed: Q, K, V, attention and hidden, each as [tokens, values].
Trace = dict[str, Array]
# Some rows of a linear's weights in float32, by the linear's name.
WeightRows = Callable[[str, slice], Array]

BLOCK_ROWS = 512


@dataclass(frozen=True)
class Branch:
    """`count` tokens that go on from earlier ones, whose K and V are given as [tokens, values]."""

    count: int
    keys: Array
    values: Array


def _recording_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    counts, results = [branch.count for branch in module.branches], []

    def by_head(x: Array) -> Any:
        return torch.tensor(x).view(1, len(x), k.shape[1], k.shape[3]).transpose(1, 2)

    read = (q, *(map(by_head, module.history) if module.history else (k, v)))
    pieces = zip(*(x.split([q.shape[2] - sum(counts), *counts], 2) for x in read), strict=True)
    for branch, (query, *new) in zip([None, *module.branches], pieces, strict=True):
        if branch:
            past = map(by_head, (branch.keys, branch.values))
            new = [torch.cat(pair, 2) for pair in zip(past, new, strict=True)]
            mask = torch.ones(1, 1, branch.count, new[0].shape[2], dtype=torch.bool).tril(len(branch.keys))
        if query.numel():
            results.append(sdpa_attention_forward(module, query, *new, mask, **options)[0])
    seen = {"Q": q * options["scaling"], "K": k, "V": v}
    module.seen = {name: value.transpose(1, 2) for name, value in seen.items()} | {
        "attention": torch.cat(results, 1)
    }
    return module.seen["attention"], None


AttentionInterface.register("recording", _recording_attention)


class _Linear(torch.nn.Module):  # type: ignore[misc]
    """Takes its weights a block of rows at a time, so that they are multiplied while in the CPU's cache."""

    def __init__(self, rows: Callable[[slice], Array], matrix: Matrix) -> None:
        super().__init__()
        self.rows, self.matrix = rows, matrix

    def forward(self, x: Any) -> Any:
        result, count = x.new_empty(*x.shape[:-1], self.matrix.rows), self.matrix.rows
        for start in range(0, count, BLOCK_ROWS):
            block = slice(start, min(start + BLOCK_ROWS, count))
            result[..., block] = project(x, torch.from_numpy(self.rows(block)))
        return result if self.matrix.bias is None else result + torch.tensor(self.matrix.bias)


class _OnTokens(torch.nn.Module):  # type: ignore[misc]
    """A module that treats each token alone, run for some of them."""

    def __init__(self, module: Any, tokens: Array | slice) -> None:
        super().__init__()
        self.module, self.tokens = module, tokens

    def forward(self, x: Any) -> Any:
        some = self.module(x[:, self.tokens])
        result = x.new_zeros(*x.shape[:-1], some.shape[-1])
        result[:, self.tokens] = some
        return result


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

    def download_rows(self, name: str, rows: slice) -> Array:
        """The weights that are used unless a caller gives others."""
        return self.model.tensors.linears[name].decode(rows.start, rows.stop)

    def _linear(self, name: str, weights: WeightRows | None) -> _Linear:
        return _Linear(partial(weights or self.download_rows, name), self.model.tensors.linears[name])

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def layer(
        self,
        index: int,
        hidden: Array,
        positions: Array,
        weights: WeightRows | None = None,
        finished: Array | slice = slice(None),
        branches: Sequence[Branch] = (),
        history: Sequence[Array] = (),
    ) -> Trace:
        """One layer over a whole sequence. Only the `finished` tokens go on from attention to a "hidden".

        The last rows of `hidden` belong to the `branches`, in their order, and not to the sequence.
        With a `history`, attention reads that K and V in place of the sequence's own.
        """
        tensors, prefix = self.model.tensors.of(index), names.in_layer(index, "")
        with torch.device("meta"):
            layer = self.layer_class(self.config, index).eval()
        for name in tensors.linears:
            layer.set_submodule(name.removeprefix(prefix), self._linear(name, weights))
        for name, gamma in tensors.norms.items():
            layer.get_submodule(name.removeprefix(prefix)).weight = torch.nn.Parameter(torch.tensor(gamma))
        for name in (names.O, "mlp"):
            layer.set_submodule(name, _OnTokens(layer.get_submodule(name), finished))
        layer.self_attn.branches, x = branches, torch.tensor(hidden)[None]
        layer.self_attn.history = history
        result = layer(x, position_embeddings=self.rotary(x, torch.tensor(positions)[None]))
        seen = layer.self_attn.seen | {"hidden": result[:, finished]}
        return {name: value[0].flatten(1).numpy() for name, value in seen.items()}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def final_norm(self, hidden: Array) -> Array:
        norm = self.norm_class(self.model.arch.hidden, self.model.arch.eps)
        norm.weight = torch.nn.Parameter(torch.tensor(self.model.tensors.norms[names.FINAL_NORM]))
        return norm(torch.tensor(hidden)).numpy()

    def logits(self, hidden: Array, weights: WeightRows | None = None) -> Array:
        """The final norm and the head."""
        return self._linear(names.HEAD, weights)(torch.from_numpy(self.final_norm(hidden))).numpy()

    def forward(self, hidden: Array, positions: Array, layers: Iterable[int]) -> Array:
        """The hidden state after some layers, with the download's own weights."""
        for index in layers:
            hidden = self.layer(index, hidden, positions)["hidden"]
        return hidden

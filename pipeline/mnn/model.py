"""An MNN download as a model: its shape, and its tensors by their Transformers names."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline import architecture as names
from pipeline.architecture import Architecture
from pipeline.errors import BadInput
from pipeline.graph.ir import Array
from pipeline.mnn.configs import Configs, needs_dropin
from pipeline.mnn.decoder_tensors import DecoderTensors
from pipeline.mnn.download import damaged_graph, read_download
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.net import Net
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Matrix


@dataclass(frozen=True)
class Tensors:
    """Some or all of a model's linears and norms."""

    linears: dict[str, Matrix]
    norms: dict[str, Array]

    def of(self, layer: int | None) -> "Tensors":
        """Those of one layer, or for None the final norm and lm_head."""
        own = (names.HEAD, names.FINAL_NORM) if layer is None else names.in_layer(layer, "")
        return Tensors(
            {name: matrix for name, matrix in self.linears.items() if name.startswith(own)},
            {name: gamma for name, gamma in self.norms.items() if name.startswith(own)},
        )

    def digests(self) -> dict[str, str]:
        linears = {name: matrix.digest() for name, matrix in self.linears.items()}
        return linears | {name: hashlib.sha256(gamma.data).hexdigest() for name, gamma in self.norms.items()}


@dataclass(frozen=True)
class Model:
    """The weights stay on disk until they are decoded."""

    configs: Configs
    arch: Architecture
    tensors: Tensors
    embedding: Matrix
    frequencies: Array

    @property
    def tied(self) -> bool:
        return self.embedding.data == self.tensors.linears[names.HEAD].data

    def embed(self, tokens: Iterable[int]) -> Array:
        """One float32 row per token."""
        return np.concatenate([self.embedding.decode(token, token + 1) for token in tokens])


def read_model(folder: Path) -> Model:
    """Read a download from its own files alone, refusing whatever a pack would not compute exactly."""
    configs = Configs.read(folder)
    configs.require_dense(folder)
    configs.require_plain(folder)
    download = read_download(folder)
    try:
        decoder = DecoderTensors(download.net, Records(configs.path("llm_weight"))).read()
        arch = _architecture(configs, decoder)
    except Unsupported as reason:
        raise needs_dropin(folder, str(reason)) from None
    except DAMAGE:
        raise damaged_graph(configs.path("llm_model")) from None
    tensors = Tensors(decoder.linears, decoder.norms)
    return Model(configs, arch, tensors, download.embedding, decoder.frequencies)


def _architecture(configs: Configs, decoder: DecoderTensors) -> Architecture:
    linears, head_dim = decoder.linears, 2 * len(decoder.frequencies)
    q, k, gate = (linears[names.in_layer(0, name)] for name in (names.Q, names.K, names.GATE))
    if len(decoder.epsilons) != 1 or not 0 < min(decoder.epsilons) < 1:
        raise Unsupported(f"its norms need one positive epsilon, and have {sorted(decoder.epsilons)}")
    if not head_dim or q.rows % head_dim or k.rows % head_dim or q.rows % k.rows:
        raise Unsupported("its rotary embedding does not span whole heads")
    has_head_norms = names.in_layer(0, names.Q_NORM) in decoder.norms
    qwen2_bias = q.bias is not None and linears[names.in_layer(0, names.O)].bias is None
    arch = Architecture(
        family="qwen3" if has_head_norms else "qwen2" if qwen2_bias else "llama",
        layers=decoder.layers,
        hidden=q.columns,
        heads=q.rows // head_dim,
        kv_heads=k.rows // head_dim,
        head_dim=head_dim,
        intermediate=gate.rows,
        vocabulary=linears[names.HEAD].rows,
        eps=float(f"{min(decoder.epsilons):.6g}"),
    )
    for name, (_, columns) in arch.layer_shapes.items():
        if columns % 4:
            raise Unsupported(
                f"{name} has {columns} inputs, and compiles wrongly unless that is a multiple of 4"
            )
    _require_shapes(arch, decoder)
    _require_agreement(arch, configs, decoder.net)
    return arch


def _require_shapes(arch: Architecture, decoder: DecoderTensors) -> None:
    """The graph has exactly the tensors of this architecture."""
    per_layer = {**arch.layer_shapes, names.INPUT_NORM: (arch.hidden,), names.MLP_NORM: (arch.hidden,)}
    if arch.family == "qwen3":
        per_layer |= dict.fromkeys((names.Q_NORM, names.K_NORM), (arch.head_dim,))
    expected = {
        names.in_layer(i, name): shape for i in range(arch.layers) for name, shape in per_layer.items()
    }
    expected |= {names.HEAD: (arch.vocabulary, arch.hidden), names.FINAL_NORM: (arch.hidden,)}
    found = {name: (matrix.rows, matrix.columns) for name, matrix in decoder.linears.items()}
    found |= {name: gamma.shape for name, gamma in decoder.norms.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise Unsupported(
                f"{name} has shape {found.get(name)} where its decoder has {expected.get(name)}"
            )
    biased = {name for name, matrix in decoder.linears.items() if matrix.bias is not None}
    allowed = [
        {names.in_layer(i, name) for i in range(arch.layers) for name in group}
        for group in names.BIASES[arch.family]
    ]
    if biased not in allowed:
        odd = min((biased ^ group for group in allowed), key=len)
        raise Unsupported(f"the bias of {min(odd)} does not fit a {arch.family} decoder")


def _require_agreement(arch: Architecture, configs: Configs, net: Net) -> None:
    """Whatever else the download says of its heads agrees with the shape that was recovered."""
    cache_shape = configs.get("key_value_shape")
    stated = [cache_shape[-1]] if isinstance(cache_shape, list) and cache_shape else []
    stated += [op.params.scalar(slot) for op in net.of_kind(OpType.ROPE) for slot in (0, 3)]
    if any(size not in (0, arch.head_dim) for size in stated):
        raise Unsupported("its rotary embedding covers only part of each head")
    if isinstance(cache_shape, list) and cache_shape[-2:-1] not in ([], [arch.kv_heads]):
        raise BadInput(
            f"{configs.path('llm_config')} gives key_value_shape {cache_shape}, and the weights have "
            f"{arch.kv_heads} key heads. The files are from different models: download them again."
        )
    scales = [configs.get("attn_scale"), *(op.params.scalar(6, "f") for op in net.of_kind(OpType.ATTENTION))]
    for scale in filter(None, scales):
        if not isinstance(scale, float) or not math.isclose(scale, arch.head_dim**-0.5, rel_tol=1e-4):
            raise Unsupported(f"it scales attention by {scale} instead of 1 / sqrt({arch.head_dim})")

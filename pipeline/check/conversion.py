"""Compare an MNN model that llmexport made with the checkpoint that it was made from."""

from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch

from pipeline.check.measures import kl_divergence, relative_error, require_alive, rounded, top1_agreement
from pipeline.check.reference import Reference
from pipeline.errors import CheckFailed, CouldNotFinish
from pipeline.graph.interpreter import project
from pipeline.graph.ir import Array
from pipeline.jobs.workers import Crashed, Workers, time_limit
from pipeline.mnn.configs import NeedsDropin, unsupported
from pipeline.mnn.download import MnnDownload, read_download
from pipeline.mnn.model import Model, read_model
from pipeline.mnn.net import Net
from pipeline.mnn.runtime import open_llm
from pipeline.mnn.schema import COSINE, OpType
from pipeline.mnn.weights import Matrix
from pipeline.source.convert.exporter import Origins
from pipeline.source.convert.loading import load_checkpoint, require_living_weights, sliding_window

TOKENS = 64
# A wrong rotary frequency shows only far out. So half of the tokens stand this far out, or, where MNN
# counts the positions itself, each token stands this many after the last.
FAR_POSITION, STRIDE = 2016, 32
# Both sides get this window in place of a wider one, which the tokens would never fill.
WINDOW = 24
# With the same weights on both sides, only float32's rounding is left.
ARITHMETIC_LIMIT = 0.005
KL_LIMITS = {8: 0.15, 4: 1.5}
# MNN holds all weights in float32. Above this many, it keeps them in a file that it maps.
WEIGHTS_IN_MEMORY = 500_000_000


class Original:
    """A checkpoint as Transformers loads it. It stays in its own type; each product is taken in float32."""

    def __init__(self, checkpoint: Path, shown_as: Path) -> None:
        self.shown_as, self.model = shown_as, load_checkpoint(checkpoint, shown_as)
        self.config = self.model.config.get_text_config()
        require_living_weights(self.model, shown_as)
        self._embedding = self.model.get_input_embeddings().weight
        for module in self.model.modules():
            if not isinstance(module, torch.nn.Linear) and module is not self.model.get_input_embeddings():
                for value in module.parameters(recurse=False):
                    value.data = value.data.float()
        self._frequencies = {
            (module, name): value.float()
            for module in self.model.get_decoder().modules()
            for name, value in module.named_buffers(recurse=False)
            if name.endswith("inv_freq")
        }

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logits(
        self, tokens: list[int], positions: Array, converted: tuple[MnnDownload, Origins] | None = None
    ) -> Array:
        """With `converted`, that model's dequantized weights stand in for the linears and embeddings.

        The rotary frequencies stay the checkpoint's own, cut to the six decimals that an MNN file holds.
        """
        download, origins = converted or (None, {})
        for (module, name), value in self._frequencies.items():
            setattr(module, name, value.double().round(decimals=6).float() if download else value)
        pieces: dict[str, list[Matrix]] = {}
        for op, (name, _) in sorted(origins.items(), key=lambda item: item[1]):
            if download and op in download.linears:
                pieces.setdefault(name, []).append(download.linears[op])
        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = _in_blocks(module, pieces.get(name))
        # Only these tokens' rows of the table ever take memory.
        table = torch.from_numpy(np.zeros(self._embedding.shape, np.float32))
        for token in set(tokens):
            own = self._embedding[token].float()
            table[token] = torch.from_numpy(download.embedding.decode(token, token + 1)) if download else own
        self.model.get_input_embeddings().weight = torch.nn.Parameter(table, requires_grad=False)
        # Without a mask, Transformers takes a jump in the positions for the start of a second sequence.
        inputs = {"attention_mask": torch.ones(1, len(tokens)), "position_ids": torch.tensor(positions)[None]}
        return self.model(torch.tensor([tokens]), use_cache=False, **inputs).logits[0].numpy()

    def compare(self, folder: Path, origins: Origins, tokens: list[int], work: Path) -> dict[str, Any]:
        """Tightly on the converted weights, to show dropped arithmetic, and loosely on the original ones."""
        tokens = np.resize(tokens, TOKENS).tolist()
        positions = np.concatenate([np.arange(TOKENS // 2), FAR_POSITION + np.arange(TOKENS // 2)])
        original = self.logits(tokens, positions)
        # A value that overflows also drowns the text. The pack's stricter check names that layer.
        require_alive(original, self.shown_as, least_change=1e-4)
        download = read_download(folder)
        quantized = self.logits(tokens, positions, (download, origins))
        try:
            found, expected = _reference_logits(read_model(folder), tokens, positions), quantized
        except NeedsDropin:
            found, expected = self._both_with_mnn(download, origins, tokens, work)
        error = float(relative_error(found, expected).max())
        if error > ARITHMETIC_LIMIT:
            reason = f"llmexport's model computes something else (its logits are off by {error:.1%})"
            raise unsupported(self.shown_as, reason)
        kl, bits = (
            float(kl_divergence(quantized, original).mean()),
            min(m.bits for m in download.linears.values()),
        )
        if kl > KL_LIMITS[bits]:
            raise CheckFailed(
                f"{self.shown_as} loses too much at {bits} bits: the KL divergence is {kl:.2g} (at most "
                f"{KL_LIMITS[bits]}). In a recipe's [cpu] table, choose more bits or a smaller block."
            )
        figures = {"arithmetic_error": error, "kl": kl, "top1": top1_agreement(quantized, original)}
        limits = self._limits(download)
        return {name: rounded(value) for name, value in figures.items()} | (
            {"limits": limits} if limits else {}
        )

    def _both_with_mnn(
        self, download: MnnDownload, origins: Origins, tokens: list[int], work: Path
    ) -> tuple[Array, Array]:
        """The logits of MNN's own CPU runtime and of Transformers, for a model of any family."""
        (window, sliding), changes = sliding_window(self.config), {}
        if sliding and download.configs.get("sliding_window") != window:
            raise unsupported(
                self.shown_as, f"llmexport's model lacks the attention window of {window} tokens"
            )
        if window > WINDOW:
            self.config.sliding_window = WINDOW
            changes = {"sliding_window": WINDOW} if sliding else {}
        graph = bytearray(download.configs.path("llm_model").read_bytes())
        _quicken_rotary(Net(graph))
        try:
            found = Workers("fork").run(
                "MNN's CPU runtime",
                _mnn_logits,
                download,
                graph,
                changes,
                tokens,
                work,
                time_limit=time_limit(),
            )
        except Crashed as error:
            raise CouldNotFinish(
                f"The MNN model that was made from {self.shown_as} does not run: {error}"
            ) from None
        if found is None:
            raise unsupported(self.shown_as, "MNN cannot run the model that llmexport makes of it")
        return found, self.logits(tokens, STRIDE * np.arange(TOKENS), (download, origins))

    def _limits(self, download: MnnDownload) -> list[str]:
        """What the MNN model does not do as the checkpoint does."""
        rope, limits = getattr(self.config, "rope_parameters", None) or {}, []
        if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
            length = rope["original_max_position_embeddings"]
            limits.append(f"Past {length} tokens it keeps the rotary frequencies of short texts.")
        if hasattr(self.model.config, "vision_config"):
            kept = download.configs.get("is_visual")
            limits.append(
                "Its vision half was converted, but not compared with the source's."
                if kept
                else "It reads text only, because llmexport cannot export this model's vision half."
            )
        return limits


def _in_blocks(linear: Any, pieces: list[Matrix] | None) -> Any:
    def run(x: Any) -> Any:
        if pieces:
            blocks = (torch.from_numpy(rows) for piece in pieces for _, rows in piece.blocks(1 << 21))
        else:
            blocks = (rows.float() for rows in linear.weight.split(2048))
        bias = 0 if linear.bias is None else linear.bias.float()
        return torch.cat([project(x, block) for block in blocks], -1) + bias

    return run


def _reference_logits(model: Model, tokens: list[int], positions: Array) -> Array:
    """A plain decoder goes a layer at a time, in a fraction of the memory that MNN would take."""
    reference = Reference(model)
    return reference.logits(reference.forward(model.embed(tokens), positions, range(model.arch.layers)))


def _quicken_rotary(net: Net) -> None:
    """Multiplies the frequencies, the float constants that the graph's cosines depend on, by `STRIDE`."""
    waiting, seen = [op for op in net.ops if op.is_a(OpType.UNARY, COSINE)], set()
    while waiting:
        for op in (net.producers[int(tensor)] for tensor in waiting.pop().inputs):
            if op not in seen:
                seen.add(op)
                waiting.append(op)
                if op.kind == OpType.CONST:
                    op.params.array(7, "<f4")[:] *= STRIDE


def _mnn_logits(
    download: MnnDownload, graph: bytearray, changes: dict[str, Any], tokens: list[int], work: Path
) -> Array | None:
    large = sum(matrix.rows * matrix.columns for matrix in download.linears.values()) > WEIGHTS_IN_MEMORY
    own = {"all_logits": True, "use_mmap": large, "use_cached_mmap": False, "tmp_path": "."}
    llm = open_llm(download.configs, graph, Path(mkdtemp(dir=work)), **changes, **own)
    if llm.context.status.name != "RUNNING":
        return None
    logits = llm.forward(tokens)
    values = logits.read()
    # MNN crashes if the model is freed before its logits.
    result = None if values is None else np.array(values, np.float32).reshape(len(tokens), -1)
    del logits, values
    return result

"""Any dense CPU model, read from its graph alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.errors import BadInput
from pipeline.graph.ir import Array
from pipeline.jobs.workers import Crashed, Workers, time_limit
from pipeline.layouts.dropin.cut import Cut, Cutter
from pipeline.mnn.configs import Configs
from pipeline.mnn.download import MAX_GRAPH_BYTES, read_download
from pipeline.mnn.embedding import read_embedding
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.program import Node, Program, needed, unfused
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Matrix

LOGITS = "logits"
ENGINE_INPUTS = ("input_ids", "attention_mask", "position_ids", "logits_index", "deepstack_embeds")
# With a third of the weights left on the CPU, a prompt is read at most three times as fast.
LEAST_SHARE = 2 / 3


@dataclass(frozen=True)
class CutModel:
    """`layers` counts the ops that keep a history, and `layer_weights` all weights but lm_head's."""

    configs: Configs
    cut: Cut
    embedding: Matrix
    layers: int
    layer_weights: int

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def share(self) -> float:
        """Of the layers' weights, on the NPU."""
        return sum(stretch.weights for stretch in self.cut.stretches) / max(self.layer_weights, 1)

    def embed(self, tokens: Iterable[int]) -> Array:
        """One float32 row per token."""
        return np.concatenate([self.embedding.decode(token, token + 1) for token in tokens])


def read_cut_model(folder: Path) -> CutModel:
    """Refuses a model that a pack would get wrong, or make little faster."""
    configs = read_download(folder).configs
    damaged = BadInput(
        f"{configs.path('llm_model')} is truncated, damaged or not an MNN language model. Download it again."
    )
    try:
        with TemporaryDirectory() as work:
            model = Workers("fork").run(
                "MNN's shape inference", _read, configs, Path(work), time_limit=time_limit()
            )
    except Crashed:
        raise damaged from None
    if model is None:
        raise damaged
    if model.share < LEAST_SHARE:
        raise _refusal(
            folder,
            f"a pack would gain little, since the NPU could take only {model.share:.0%} of its layers' "
            "weights, and "
            f"at least {LEAST_SHARE:.0%} are needed. The NPU takes a projection only if it has a multiple "
            "of 4 inputs and llmexport stored it",
        )
    return model


def _refusal(folder: Path, reason: object) -> BadInput:
    return BadInput(f"{folder} is not supported: {reason}. Choose another model, or run this one on the CPU.")


def _read(configs: Configs, work: Path) -> CutModel | None:
    graph, records = configs.path("llm_model"), Records(configs.path("llm_weight"))
    try:
        if graph.stat().st_size > MAX_GRAPH_BYTES:
            raise Unsupported(f"{graph.name} is over {MAX_GRAPH_BYTES >> 20} MiB, so its weights are inline")
        program = Program.read(graph.read_bytes())
        nodes = [member for node in needed(program.main.nodes, [LOGITS]) for member in unfused(node)]
        _require_dense(program, nodes)
        *projections, head = [node for node in nodes if node.kind == OpType.CONVOLUTION]
        _require_whole_file(program, records)
        embedding = read_embedding(configs, records.linear(head.name, head.params))
        if configs.get("hidden_size") != embedding.columns:
            raise BadInput(
                f"{configs.path('llm_config')} gives hidden_size {configs.get('hidden_size')}, and the "
                "weights "
                f"have {embedding.columns}. The files are from different models: download them again."
            )
        weights = sum(
            node.params.table(0).scalar(10) * node.params.table(0).scalar(11) for node in projections
        )
        cut = Cutter(program, head, configs, records, work).cut()
    except Unsupported as reason:
        raise _refusal(configs.folder, reason) from None
    except DAMAGE:
        return None
    layers = sum(node.kind in (OpType.ATTENTION, OpType.LINEAR_ATTENTION) for node in nodes)
    return CutModel(configs, cut, embedding, layers, weights)


def _require_dense(program: Program, nodes: list[Node]) -> None:
    kinds = {node.kind for node in program.nodes}
    if OpType.PLUGIN in kinds:
        raise Unsupported("its graph drives an NPU pack already")
    if OpType.MOE in kinds or program.subgraphs:
        raise Unsupported("it is a mixture of experts")
    if "sentence_embeddings" in program.main.outputs:
        raise Unsupported("it is an embedding model")
    if nodes and kinds.isdisjoint((OpType.ATTENTION, OpType.LINEAR_ATTENTION)):
        raise Unsupported("it has no fused attention op")
    for node in nodes:
        if node.kind == OpType.INPUT and node.outputs[0] not in ENGINE_INPUTS:
            raise Unsupported(f"it takes the extra input {node.outputs[0]}")
        if node.kind == OpType.ATTENTION and node.params.scalar(3, default=-1) >= 0:
            raise Unsupported("its layers share their history, which MNN cannot do across an If")


def _require_whole_file(program: Program, records: Records) -> None:
    """The weight file is the one that this graph was exported with."""
    for node in (member for each in program.main.nodes for member in unfused(each)):
        if node.kind == OpType.CONVOLUTION and len(node.params.array(6, "<i8")):
            records.linear(node.name, node.params)
        elif node.kind == OpType.LAYER_NORM:
            records.norm_vectors(node.params)
        elif node.kind == OpType.CONST and len(node.params.array(9, "<i8")):
            records.constant(node.params)
    records.require_all_read()

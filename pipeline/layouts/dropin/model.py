"""Any dense CPU model, read from its graph alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.graph.ir import Array
from pipeline.jobs.workers import Crashed, Workers, time_limit
from pipeline.layouts.dropin.cut import Cut, Cutter
from pipeline.mnn.configs import Configs, unsupported
from pipeline.mnn.download import MnnDownload, damaged_graph, read_download
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.program import Node, Program, needed, unfused, weights_of
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import ATTENTIONS, OpType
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
    download = read_download(folder)
    try:
        with TemporaryDirectory() as work:
            model = Workers("fork").run(
                "MNN's shape inference", _read, download, Path(work), time_limit=time_limit()
            )
    except Crashed:
        raise damaged_graph(download.configs.path("llm_model")) from None
    if model.share < LEAST_SHARE:
        raise unsupported(
            folder,
            f"a pack would gain little, since the NPU could take only {model.share:.0%} of its layers' "
            "weights "
            f"and needs {LEAST_SHARE:.0%}. It takes a projection only if that has a multiple of 4 inputs",
        )
    return model


def _read(download: MnnDownload, work: Path) -> CutModel:
    configs = download.configs
    graph, records = configs.path("llm_model"), Records(configs.path("llm_weight"))
    try:
        program = Program.read(graph.read_bytes())
        nodes = [member for node in needed(program.main.nodes, [LOGITS]) for member in unfused(node)]
        *projections, head = [node for node in nodes if node.kind == OpType.CONVOLUTION]
        layers = _count_layers(nodes)
        _require_whole_file(program, records)
        cut = Cutter(program, head, configs, records, work).cut()
    except Unsupported as reason:
        raise unsupported(configs.folder, str(reason)) from None
    except DAMAGE:
        raise damaged_graph(graph) from None
    return CutModel(configs, cut, download.embedding, layers, sum(map(weights_of, projections)))


def _count_layers(nodes: list[Node]) -> int:
    """Refuses layers that would not work between If ops."""
    for node in nodes:
        if node.kind == OpType.INPUT and node.outputs[0] not in ENGINE_INPUTS:
            raise Unsupported(f"it takes the extra input {node.outputs[0]}")
        if node.kind == OpType.ATTENTION and node.params.scalar(3, default=-1) >= 0:
            raise Unsupported("its layers share their history, which MNN cannot do across an If")
    if not (layers := sum(node.kind in ATTENTIONS for node in nodes)):
        raise Unsupported("it has no fused attention op")
    return layers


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

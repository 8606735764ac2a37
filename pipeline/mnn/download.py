"""Any dense model's MNN download, with its configs and weights checked against its graph.

MNN believes its configs and its weights, and answers with garbage when they are wrong. Nothing here needs
MNN itself, so it also covers downloads that the pinned MNN cannot load, and builds without the check.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.architecture import FAMILIES
from pipeline.errors import BadInput
from pipeline.mnn.configs import Configs, require_file, unsupported
from pipeline.mnn.damage import require_living_matrix, require_living_norms
from pipeline.mnn.embedding import read_embedding
from pipeline.mnn.flat import DAMAGE, Table
from pipeline.mnn.net import Net
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import BLOB_TYPES, MULTIPLY_SILU, OpType
from pipeline.mnn.weights import Matrix
from pipeline.settings import STANDALONE

MAX_GRAPH_BYTES = 64 << 20
HEAD_OP = "/lm/lm_head/Linear"
# A FusedLinear op is named after the first of its members.
FUSED_NAMES = {
    "q_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_proj": ("gate_proj", "up_proj"),
}
# The first release after 3.6.1, the newest that was out. MNN's main branch has what it stands for.
UNRELEASED = (3, 6, 2)
FIRST_IN = {OpType.ROPE: (3, 6, 1)} | dict.fromkeys(range(OpType.FUSED_LINEAR, OpType.EXTRA), UNRELEASED)


@dataclass(frozen=True)
class MnnDownload:
    """`linears` goes by the names of the graph's ops, with a fused op's members under names of their own."""

    configs: Configs
    net: Net
    linears: dict[str, Matrix]
    embedding: Matrix


def damaged_graph(graph: Path) -> BadInput:
    return BadInput(f"{graph} is truncated, damaged or not an MNN language model. Download it again.")


def read_download(folder: Path) -> MnnDownload:
    """Refuses what no layout builds, and files that are damaged or do not belong together."""
    configs = Configs.read(folder)
    configs.require_dense(folder)
    for name in configs.file_names():
        require_file(folder / name)
    graph, records = configs.path("llm_model"), Records(configs.path("llm_weight"))
    if graph.stat().st_size > MAX_GRAPH_BYTES:
        raise unsupported(
            folder, f"{graph.name} is over {MAX_GRAPH_BYTES >> 20} MiB, so its weights are inline"
        )
    try:
        net = Net(graph.read_bytes())
        _require_language_model(net)
        linears = {name: records.linear(name, table) for name, table in _convolutions(net).items()}
        if HEAD_OP not in linears:
            raise Unsupported("it has no lm_head")
        if configs.get("is_visual") and configs.get("is_mrope") is None and _position_rows(net) > 1:
            # MNN's engine for vision models sees this in the graph, so older exporters leave it out.
            configs = replace(configs, llm_config=configs.llm_config | {"is_mrope": True})
        _require_fitting_configs(configs, net, linears[HEAD_OP])
        require_living_norms(net, records)
    except Unsupported as reason:
        raise unsupported(folder, str(reason)) from None
    except DAMAGE:
        raise damaged_graph(graph) from None
    embedding = read_embedding(configs, linears[HEAD_OP])
    separate = {} if embedding.data == linears[HEAD_OP].data else {"the embedding table": embedding}
    for name, matrix in (linears | separate).items():
        require_living_matrix(name, matrix)
    _require_known_ids(configs.path("tokenizer_file"), embedding.rows)
    for name in configs.optional_names()[1:]:
        _require_weights_of(folder / name.removesuffix(".weight"), folder / name)
    return MnnDownload(configs, net, linears, embedding)


def _require_language_model(net: Net) -> None:
    if net.of_kind(OpType.PLUGIN) or net.of_kind(OpType.IF):
        raise Unsupported("its graph drives an NPU pack, and is not the download itself")
    if net.of_kind(OpType.MOE) or net.has_subgraphs:
        raise Unsupported("it is a mixture of experts")
    if "sentence_embeddings" in net.outputs:
        raise Unsupported("it is an embedding model")


def _convolutions(net: Net) -> dict[str, Table]:
    """Those that llmexport made of linear layers. A small one of another kind lies in the graph file."""
    found = {op.name: op.params for op in net.of_kind(OpType.CONVOLUTION) if op.name.endswith("/Linear")}
    for op in net.of_kind(OpType.FUSED_LINEAR):
        first = op.name.split("/")[-2]
        members = FUSED_NAMES.get(first, (first,))
        for index, table in enumerate(op.params.tables(0)):
            member = members[index] if index < len(members) else f"{first}.{index}"
            found[op.name.replace(f"/{first}/", f"/{member}/")] = table
    return found


def _position_rows(net: Net) -> int:
    """A vision model may give each token a position in time, height and width."""
    shape = {op.name: op.params.array(0) for op in net.of_kind(OpType.INPUT)}["position_ids"]
    return int(shape[0]) if len(shape) == 2 else 1


def _require_fitting_configs(configs: Configs, net: Net, head: Matrix) -> None:
    """Each key that decides what MNN feeds to the graph, against the graph's own inputs."""
    inputs = {op.name: op.params for op in net.of_kind(OpType.INPUT)}
    mask = inputs["attention_mask"]
    floats = BLOB_TYPES["float32"][0]
    masks = ["float"] if mask.scalar(1, default=floats) == floats else ["int"]
    masks += ["glm", "glm2"] * str(configs.get("model_type")).startswith("chatglm")
    layers = len(net.of_kind(OpType.ATTENTION, OpType.LINEAR_ATTENTION))
    mixed, window = len(mask.array(0)) == 5, configs.get("sliding_window") or 0
    axes = _position_rows(net)
    # Linear attention shares the form of a windowed mask, and reads none of it.
    least = mixed and not net.of_kind(OpType.LINEAR_ATTENTION)
    # The key, MNN's default for it, and the values that fit.
    rules: list[tuple[str, Any, list[Any]]] = [
        ("hidden_size", 4096, [head.columns]),
        ("layer_nums", layers, [layers] if layers else [configs.get("layer_nums", 0)]),
        ("attention_mask", "int", masks),
        ("attention_type", "full", ["mix"] if mixed else ["full", "sliding"]),
        ("sliding_window", 0, [window] if type(window) is int and window >= least else ["a number above 0"]),
        ("is_mrope", False, [axes > 1]),
        ("mrope_axes", 3, [axes if axes > 1 else configs.get("mrope_axes", 3)]),
        ("has_deepstack", False, [True] if "deepstack_embeds" in inputs else [False, True]),
        ("is_single", True, [True]),
    ]
    for key, default, fitting in rules:
        value = default if configs.get(key) is None else configs.get(key)
        if value not in fitting or isinstance(value, float):
            file = configs.path("llm_config") if key not in configs.config else configs.folder / "config.json"
            raise BadInput(
                f"{file} gives {key} {value!r}, and {configs.name('llm_model')} needs {fitting[0]!r}, so MNN "
                "would compute something else. It was edited or is from another model: download it again."
            )
    if ("ple_embeddings" in inputs) != bool(configs.get("ple_embed_file")):
        raise BadInput(
            f"{configs.path('llm_config')} and {configs.name('llm_model')} disagree about ple_embed_file. "
            "They are from different models: download them again."
        )


def _require_known_ids(tokenizer: Path, vocabulary: int) -> None:
    """The stop and start ids, which follow the special ones in the file's third line."""
    with tokenizer.open("rb") as file:
        _, counts, ids = (file.readline(1 << 20).split() for _ in range(3))
    if len(counts) != 3 or not all(word.isdigit() for word in counts + ids):
        raise BadInput(f"{tokenizer} is damaged or from another model. Download it again.")
    if (highest := max(map(int, ids[int(counts[0]) :]), default=0)) >= vocabulary:
        raise BadInput(
            f"{tokenizer} names the stop or start token {highest}, and vocab_size is {vocabulary}. "
            "It is damaged or from another model: download it again."
        )


def _require_weights_of(graph: Path, weights: Path) -> None:
    """A vision or audio half keeps its weights in its graph file, or in a file beside it."""
    if graph.stat().st_size > MAX_GRAPH_BYTES:
        return
    try:
        records = [op.params.array(6, "<i8") for op in Net(graph.read_bytes()).of_kind(OpType.CONVOLUTION)]
    except DAMAGE:
        raise damaged_graph(graph) from None
    end = max((int(record[:4].sum()) for record in records), default=0)
    if end and require_file(weights).stat().st_size < end:
        raise BadInput(f"{weights} is truncated: it needs {end} bytes or more. Download it again.")


def minimum_mnn(configs: Configs, cpu_model: Path, layout: str) -> str:
    """The oldest MNN release that runs a pack with these configs. Every layout needs 3.5.0.

    In every layout but standalone, the phone also runs the ops of the CPU model in the folder `cpu_model`.
    """
    needs, tie = [(3, 5, 0)], configs.get("tie_embeddings")
    if tie and (isinstance(tie, dict) or len(tie) > 5):
        needs.append((3, 6, 0))
    if configs.tie.get("quant_bit") in (2, 3):
        needs.append(UNRELEASED)
    if layout != STANDALONE:
        net = Net(Configs.read(cpu_model).path("llm_model").read_bytes())
        needs += [FIRST_IN[op.kind] for op in net.ops if op.kind in FIRST_IN]
        needs += [(3, 6, 1) for op in net.of_kind(OpType.LAYER_NORM) if len(op.inputs) == 2]
        needs += [(3, 6, 1) for op in net.ops if op.is_a(OpType.BINARY, MULTIPLY_SILU)]
        for op in net.of_kind(OpType.ATTENTION):
            needs += [(3, 6, 1)] * bool(op.params.scalar(5, "?") or op.params.scalar(6, "f"))
            needs += [(3, 6, 0)] * (op.params.scalar(3, default=-1) >= 0)
        needs += [UNRELEASED for op in net.of_kind(OpType.LINEAR_ATTENTION) if op.params.scalar(6, "?")]
        half_scales = any(table.table(3).scalar(15, "b") for table in _convolutions(net).values())
        # A plain decoder's attn_scale is the one that every release uses.
        own_scale = configs.get("attn_scale") and configs.get("model_type") not in FAMILIES
        needs += [(3, 6, 0)] * bool(half_scales or own_scale or configs.get("ple_embed_file"))
    return ".".join(map(str, max(needs)))

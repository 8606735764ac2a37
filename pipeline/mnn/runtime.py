"""MNN's own CPU runtime on a download: the one witness that does not go through npupack's reader.

MNN crashes on what it cannot load, so each call forks the worker that makes it.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import architecture as names
from pipeline.errors import CouldNotFinish
from pipeline.files.atomic import scratch
from pipeline.files.documents import dump_json
from pipeline.graph.ir import Array
from pipeline.jobs.workers import Workers, time_limit
from pipeline.mnn.configs import DEFAULT_NAMES, Configs
from pipeline.mnn.decoder_tensors import linear_ops
from pipeline.mnn.model import Model
from pipeline.mnn.net import Net, NetOp
from pipeline.mnn.schema import OpType

# MNN gets at most about this many of the layers' weights at a time, which it holds in float32.
WINDOW_WEIGHTS = 320_000_000
# MNN loads the tokenizer before it looks at the graph, so this will do where only text is wanted.
NO_GRAPH = bytes(64)
# The keys that describe a model, and not how an app wants it run.
MODEL_KEYS = (
    "hidden_size", "layer_nums", "attention_mask", "attention_type", "sliding_window", "attn_scale",
    "is_mrope", "key_value_shape", "tie_embeddings", "ple_embed_dim", "ple_embed_scale", "ple_quant", "jinja",
    "system_prompt",
)  # fmt: skip


def open_llm(configs: Configs, graph: bytes | bytearray, folder: Path, **changes: Any) -> Any:
    """MNN's `Llm` on the download's files and this graph, computing in float32 on one thread."""
    import MNN.llm

    own = {"llm_model": "llm.mnn", "precision": "high", "memory": "high", "thread_num": 1}
    keys = ["llm_weight", "tokenizer_file", "embedding_file", "context_file"]
    keys += ["ple_embed_file"] * bool(configs.get("ple_embed_file"))
    kept = {key: configs.get(key) for key in MODEL_KEYS if configs.get(key)}
    if b"deepstack_embeds" in graph:
        # Only the engine for vision models feeds that input.
        kept, keys = kept | {"is_visual": True, "has_deepstack": True}, [*keys, "visual_model"]
    files = {key: f"download/{configs.name(key)}" for key in keys}
    (folder / "download").symlink_to(configs.folder.absolute())
    (folder / "llm.mnn").write_bytes(graph)
    (folder / DEFAULT_NAMES["llm_config"]).write_bytes(dump_json(kept | changes))
    (folder / "config.json").write_bytes(dump_json(own | files))
    os.chdir(folder)
    llm = MNN.llm.create("./config.json")
    llm.load()
    return llm


def why_not_runnable(model: Model) -> str | None:
    """Why the pinned MNN cannot load this download."""
    fused = Net(model.configs.path("llm_model").read_bytes()).of_kind(OpType.FUSED_LINEAR)
    return "the download has FusedLinear ops, which no MNN release on PyPI loads" if fused else None


def window_input(model: Model, tokens: Sequence[int], layers: range) -> Array:
    """What `run_window` feeds to the first of these layers."""
    return model.embed(tokens) * (2 if layers.start else 1)


def run_window(model: Model, tokens: Sequence[int], layers: range, work: Path, *, head: bool) -> Array:
    """MNN's logits for the last token, or without `head` the final norm's output, from only these layers.

    MNN holds all weights in float32, too much for a large model. So a copy of the graph is rewired,
    and MNN drops the layers that the logits no longer depend on.
    """
    graph = bytearray(model.configs.path("llm_model").read_bytes())
    net = Net(graph)
    linears = linear_ops(net)

    def sum_after(layer: int, projection: str) -> NetOp:
        """The op that adds a projection's result to the residual stream."""
        return net.after(linears[names.in_layer(layer, projection)][0].outputs[0])[0]

    sum_after(model.arch.layers - 1, names.DOWN).inputs[:] = sum_after(layers[-1], names.DOWN).inputs
    if layers.start:
        # The sum that feeds the window becomes the embeddings plus themselves.
        first_output = linears[names.in_layer(0, names.O)][0]
        embeddings = next(t for t in sum_after(0, names.O).inputs if net.before(t) is not first_output)
        sum_after(layers.start - 1, names.DOWN).inputs[:] = embeddings
    width = model.arch.vocabulary if head else model.arch.hidden
    if not head:
        lm_head = linears[names.HEAD][0]
        (op,) = net.consumers[int(lm_head.outputs[0])]
        op.inputs[0] = lm_head.inputs[0]
        while op.kind != OpType.RESHAPE:
            (op,) = net.consumers[int(op.outputs[0])]
        op.params.array(0)[-1] = width
    with scratch(work) as folder:
        arguments = (model, graph, tokens, folder)
        return Workers("fork").run("MNN's CPU runtime", _forward, *arguments, time_limit=time_limit())[
            None, -width:
        ]


def _forward(model: Model, graph: bytearray, tokens: Sequence[int], folder: Path) -> Array:
    llm = open_llm(model.configs, graph, folder)
    if llm.context.status.name != "RUNNING":
        raise CouldNotFinish(
            f"MNN's own runtime cannot load {model.configs.path('llm_model')}. Download it again."
        )
    logits = llm.forward(list(tokens))
    result = np.array(logits.read(), np.float32).ravel()
    # MNN crashes if the model is freed before its logits.
    del logits
    return result

"""Drive a pack by what its own llm.mnn says, feeding it as MNN's LLM engine does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.check.history import causal_mask
from pipeline.check.plugin import Call, Plugin
from pipeline.graph.ir import Array
from pipeline.mnn import schema
from pipeline.mnn.net import Net, Op, read_blob
from pipeline.mnn.schema import OpType

# Runs one binary on each of its calls in turn, and returns each call's outputs by name.
RunPlugin = Callable[[Plugin, list[Call]], list[dict[str, Array]]]


def _slice(op: Op, data: Array, begin: Array, end: Array, axes: Array, steps: Array) -> Array:
    axis = int(axes[0])
    return data.take(np.arange(data.shape[axis])[begin[0] : end[0] : steps[0]], axis)


CPU_OPS: dict[int, Callable[..., Any]] = {
    OpType.CONST: lambda op: read_blob(op.params),
    OpType.RESHAPE: lambda op, x: x.reshape(op.params.array(0)),
    OpType.GATHER: lambda op, table, indices: table[indices],
    OpType.BINARY: lambda op, a, b: {schema.MAXIMUM: np.maximum}[op.params.scalar(0)](a, b),
    OpType.CONCAT: lambda op, *parts: np.concatenate(parts, op.params.scalar(0)),
    OpType.STRIDED_SLICE: _slice,
}


@dataclass(frozen=True)
class Answer:
    """What the engine has after a chunk of `count` real tokens from `position` on.

    `logits` are those of the chunk's last tokens, the sampler's being the last row.
    `kv` is [2 * layers, KV heads, count, head size].
    """

    position: int
    count: int
    logits: Array
    kv: Array


def cut_into_chunks(turns: Sequence[Array], chunk_limits: Sequence[int]) -> list[Call]:
    """A turn is the embeddings of a prompt or of one token. A tail takes the smallest size that holds it."""
    calls, position = [], 0
    for turn in turns:
        for first in range(0, len(turn), max(chunk_limits)):
            real = turn[first : first + max(chunk_limits)]
            rows = min(size for size in chunk_limits if size >= len(real))
            feeds = {
                "input_ids": np.pad(real, ((0, rows - len(real)), (0, 0)))[:, None],
                "attention_mask": causal_mask(rows, float(np.finfo(np.float32).min)),
                "position_ids": np.arange(position, position + rows, dtype=np.int32)[None],
                "logits_index": np.array([-1 if rows == len(real) else 0], np.int32),
            }
            calls.append(Call(feeds, position, len(real)))
            position += len(real)
    return calls


def drive(net: Net, calls: list[Call], run_plugin: RunPlugin) -> list[Answer]:
    """One op at a time over all calls, so that only one binary is loaded at once."""
    values: list[dict[int, Array]] = [{} for _ in calls]
    for op in net.ops:
        inputs = [[known[int(tensor)] for tensor in op.inputs] for known in values]
        if op.kind == OpType.PLUGIN:
            plugin = Plugin.read(op)
            feeds = (dict(zip(plugin.inputs, given, strict=True)) for given in inputs)
            named = run_plugin(
                plugin, [Call(f, call.position, call.count) for f, call in zip(feeds, calls, strict=True)]
            )
            results = [[outputs[name] for name in plugin.outputs] for outputs in named]
        elif op.kind == OpType.INPUT:
            results = [[call.feeds[op.name]] for call in calls]
        else:
            results = [[CPU_OPS[op.kind](op, *given)] for given in inputs]
        for known, result in zip(values, results, strict=True):
            known.update(zip(op.outputs.tolist(), result, strict=True))

    answers = []
    for call, known in zip(calls, values, strict=True):
        logits, kv = (known[net.tensors.index(name)] for name in ("logits", "hidden_states"))
        # After a padded chunk the sampler reads the last real row. After any other it reads row 0.
        rows = call.count if call.feeds["logits_index"][0] == 0 else 1
        answers.append(Answer(call.position, call.count, logits[0, :rows], kv[:, :, : call.count]))
    return answers

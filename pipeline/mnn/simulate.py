"""Run a pack by what its own driver says, feeding it and keeping its history as MNN's LLM engine does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.errors import CheckFailed
from pipeline.graph import interface
from pipeline.graph.ir import Array, Graph
from pipeline.mnn import schema
from pipeline.mnn.driver import Plugin
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.net import Net, NetOp, read_blob
from pipeline.mnn.schema import OpType

Feeds = dict[str, Array]


class DriverFault(CheckFailed):
    """MNN could not run this driver, or would hand a binary something else than it takes."""


@dataclass(frozen=True)
class Call:
    """The inputs for a chunk of `count` real tokens from `position` on."""

    feeds: Feeds
    position: int
    count: int


# Runs one binary on each of its calls in turn, and returns each call's outputs by name.
RunPlugin = Callable[[Plugin, list[Call]], list[Feeds]]
# Runs one graph on a call whose feeds hold the history too.
Execute = Callable[[Graph, Call], Feeds]


def _slice(op: NetOp, data: Array, begin: Array, end: Array, axes: Array, steps: Array) -> Array:
    return data[(slice(None),) * int(axes[0]) + (slice(begin[0], end[0], steps[0]),)]


BINARY_OPS = {schema.ADD: np.add, schema.MULTIPLY: np.multiply, schema.MAXIMUM: np.maximum}
CPU_OPS: dict[int, Callable[..., Any]] = {
    OpType.CONST: lambda op: read_blob(op.params),
    OpType.RESHAPE: lambda op, x: x.reshape(op.params.array(0)),
    OpType.GATHER: lambda op, table, indices: table[indices],
    OpType.BINARY: lambda op, a, b: BINARY_OPS[op.params.scalar(0)](a, b),
    OpType.CONCAT: lambda op, *parts: np.concatenate(parts, op.params.scalar(0)),
    OpType.STRIDED_SLICE: _slice,
}


def causal_mask(rows: int) -> Array:
    """The engine's mask within one chunk."""
    return np.triu(np.full((rows, rows), np.finfo(np.float32).min), 1)[None, None]


def engine_call(embeddings: Array, rows: int, position: int) -> Call:
    """The driver's inputs for some tokens, padded to a chunk of `rows`."""
    feeds = {
        "input_ids": np.pad(embeddings, ((0, rows - len(embeddings)), (0, 0)))[:, None],
        "attention_mask": causal_mask(rows),
        "position_ids": np.arange(position, position + rows, dtype=np.int32)[None],
        "logits_index": np.array([-1 if rows == len(embeddings) else 0], np.int32),
    }
    return Call(feeds, position, len(embeddings))


def cut_into_chunks(turns: Sequence[Array], chunk_limits: Sequence[int]) -> list[Call]:
    """A turn is the embeddings of a prompt or of one token. A tail takes the smallest size that holds it."""
    calls, position = [], 0
    for turn in turns:
        for first in range(0, len(turn), max(chunk_limits)):
            real = turn[first : first + max(chunk_limits)]
            calls.append(engine_call(real, min(size for size in chunk_limits if size >= len(real)), position))
            position += len(real)
    return calls


def drive(net: Net, calls: list[Call], run_plugin: RunPlugin) -> list[Feeds]:
    """Each call's outputs by name. One op at a time over all calls, so that one part is loaded at once."""
    values: list[dict[int, Array]] = [{} for _ in calls]
    last_use = {int(t): op for op in net.ops for t in op.inputs if net.tensors[t] not in net.outputs}
    for op in net.ops:
        try:
            inputs = [[known[int(tensor)] for tensor in op.inputs] for known in values]
            if op.kind == OpType.INPUT:
                results = [[call.feeds[op.name]] for call in calls]
            elif op.kind != OpType.PLUGIN:
                results = [[CPU_OPS[op.kind](op, *given)] for given in inputs]
            else:
                plugin = Plugin.read(op)
                feeds = [dict(zip(plugin.inputs, given, strict=True)) for given in inputs]
        except (*DAMAGE, TypeError) as error:
            raise DriverFault(f"its op {op.name} cannot run ({error!r:.100})") from None
        if op.kind == OpType.PLUGIN:
            named = run_plugin(
                plugin, [replace(call, feeds=own) for call, own in zip(calls, feeds, strict=True)]
            )
            results = [[outputs[name] for name in plugin.outputs] for outputs in named]
        for known, result in zip(values, results, strict=True):
            known.update(zip(op.outputs.tolist(), result, strict=True))
            for tensor in op.inputs.tolist():
                if last_use.get(tensor) is op:
                    known.pop(tensor, None)
    return [{name: known[net.tensors.index(name)] for name in net.outputs} for known in values]


class History:
    """A Plugin's zeroed buffers, and which of their slots are filled. MNN gives their bytes no meaning."""

    def __init__(self, plugin: Plugin) -> None:
        self.axis, self.slots = plugin.state_axis, plugin.history
        self.buffers = [np.zeros(shape, np.float16) for shape in plugin.state_shapes]
        self.mask = np.full((1, 1, 1, self.slots), interface.EMPTY_SLOT, np.float16)

    def feeds(self) -> Feeds:
        states = {
            interface.STATE_IN.format(index): buffer.copy() for index, buffer in enumerate(self.buffers)
        }
        return {interface.HISTORY_MASK: self.mask.copy(), **states} if states else {}

    def append(self, outputs: Mapping[str, Array], rows: int, call: Call) -> None:
        """Keep a chunk's real rows in the slots of their positions."""
        before, slots = (slice(None),) * self.axis, slice(call.position, call.position + call.count)
        for index, buffer in enumerate(self.buffers):
            shape = (*buffer.shape[: self.axis], rows, *buffer.shape[self.axis + 1 :])
            new = outputs[interface.STATE_OUT.format(index)].ravel().view(np.float16).reshape(shape)
            buffer[(*before, slots)] = new[(*before, slice(call.count))]
        self.mask[..., slots] = 0


def call_plugin(
    plugin: Plugin, graphs: Sequence[Graph], calls: Sequence[Call], execute: Execute
) -> list[Feeds]:
    """As MNN calls a binary that holds these graphs: it chooses one by shape, and passes plain bytes."""
    by_name, history, results = {graph.name: graph for graph in graphs}, History(plugin), []
    for call in calls:
        dims = [dim for name in plugin.inputs for dim in call.feeds[name].shape]
        if dims not in plugin.input_dims:
            raise DriverFault(f"it has no graph in {plugin.path} for the input shapes {dims}")
        chosen = plugin.input_dims.index(dims)
        if call.position == 0:
            history = History(plugin)
        try:
            graph, given = by_name[plugin.graphs[chosen]], call.feeds | history.feeds()
            feeds = {t.name: given[t.name].ravel().view(t.dtype).reshape(t.shape) for t in graph.inputs}
        except (KeyError, ValueError):
            raise DriverFault(f"it passes other inputs than {plugin.path} takes") from None
        outputs = execute(graph, replace(call, feeds=feeds))
        try:
            declared = zip(plugin.outputs, plugin.output_shapes[chosen], strict=True)
            results.append({name: outputs[name].reshape(shape) for name, shape in declared})
            if plugin.state_shapes:
                history.append(outputs, plugin.rows[chosen], call)
        except (KeyError, ValueError, IndexError):
            raise DriverFault(f"it declares other outputs than {plugin.path} gives") from None
    return results

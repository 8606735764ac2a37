"""The check of graphs that compute in integers counts clipped values, and allows for rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.graph.ir import MOVES, Array, Graph, Tensor

if TYPE_CHECKING:
    from pipeline.graph.interpreter import Run

INTEGERS = "integers"


def count_integers(graph: Graph, runs: Sequence["Run"]) -> dict[str, Any]:
    """A part's figures, from one of its graphs and all its runs. Nothing for a part in float16."""
    if not any(op.outputs[0].encoding for op in graph.ops):
        return {}
    weights = [(prod(op.inputs[1].shape), op.outputs[0]) for op in graph.ops if op.kind == "FullyConnected"]
    figures = {
        "weights": sum(count for count, _ in weights),
        "weights_in_float16": sum(count for count, result in weights if not result.encoding),
    }
    for dtype, name in (("uint16", "clipped_activations"), ("uint8", "clipped_keys_and_values")):
        figures[name] = sum(run.clipped.get(dtype, 0) for run in runs)
    figures["keys_and_values"] = sum(
        v.size for run in runs for v in run.outputs.values() if v.dtype == "uint8"
    )
    return {INTEGERS: figures}


def sum_integers(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The whole pack's figures, from those of its parts."""
    own = [part[INTEGERS] for part in parts if INTEGERS in part]
    return {INTEGERS: {name: sum(figures[name] for figures in own) for name in own[0]}} if own else {}


def host_outputs(graph: Graph, feeds: Mapping[str, Array], emulated: Mapping[str, Array]) -> dict[str, Array]:
    """The host's outputs, to compare with the emulator's.

    A value halfway between two 8-bit codes may get either, and attention would pass that whole step on.
    So where the emulator's code is next to the host's, the host goes on from the emulator's.
    """
    from pipeline.graph.interpreter import interpret

    outputs, pinned = interpret(graph, feeds).outputs, dict[Tensor, Array]()
    producers = {op.outputs[0]: op for op in graph.ops}

    def pin(tensor: Tensor, codes: Array) -> None:
        if (op := producers[tensor]).kind not in MOVES:
            pinned[tensor] = codes
            return
        # The heads were joined and reshaped, which keeps their order.
        for piece, own in zip(op.inputs, np.split(codes.ravel(), len(op.inputs)), strict=True):
            pin(piece, own)

    for state in (tensor for tensor in graph.outputs if tensor.dtype == "uint8"):
        ours, theirs = outputs[state.name], emulated[state.name]
        pin(state, np.where(np.abs(ours.astype(int) - theirs) <= 1, theirs, ours))
    if not pinned:
        return outputs
    rest = replace(
        graph, inputs=[*graph.inputs, *pinned], ops=[op for op in graph.ops if op.outputs[0] not in pinned]
    )
    return interpret(rest, {**feeds, **{tensor.name: codes for tensor, codes in pinned.items()}}).outputs

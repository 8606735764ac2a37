"""Compare npupack's reader with MNN's own runtime. The pack and the reference would share its mistakes."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.architecture import Architecture
from pipeline.check import verdict
from pipeline.check.measures import relative_error, rounded
from pipeline.check.reference import Reference
from pipeline.graph.ir import Array
from pipeline.mnn.model import Model
from pipeline.mnn.runtime import WINDOW_WEIGHTS, run_window, why_not_runnable, window_input
from pipeline.mnn.tokenizer import tokenize_passage

TOKENS = 16
# Two float32 runs of the same weights.
RUNTIME_LIMIT = 0.002


def plan_windows(arch: Architecture) -> list[range]:
    """A small model runs whole. In a large one the head, which MNN loads twice over, gets only one layer."""
    size, last = max(1, WINDOW_WEIGHTS // arch.layer_weights), arch.layers - 1
    if size >= arch.layers:
        return [range(arch.layers)]
    return [range(*ends) for ends in pairwise([*range(0, last, size), last, arch.layers])]


def compare_with_mnn(model: Model, work: Path) -> dict[str, Any]:
    """The logits, and for a large model the hidden state after each window of layers."""
    if reason := why_not_runnable(model):
        return {"ran": False, "reason": reason}
    arch, tokens, reference = model.arch, tokenize_passage(model, work)[:TOKENS], Reference(model)

    def error_of(layers: range, theirs: Array, *, head: bool) -> float:
        hidden = reference.forward(window_input(model, tokens, layers), np.arange(len(tokens)), layers)[-1:]
        ours = reference.logits(hidden) if head else reference.final_norm(hidden)
        return float(relative_error(ours, theirs)[0])

    def is_wrong_alone(layer: int) -> bool:
        alone = range(layer, layer + 1)
        return error_of(alone, run_window(model, tokens, alone, work, head=False), head=False) > RUNTIME_LIMIT

    windows, errors = plan_windows(arch), []
    # Back to back and the largest first, so that each gets the memory that the last one freed. Memory
    # that lay unused for seconds costs a virtual machine more than MNN's run does.
    results = {w: run_window(model, tokens, w, work, head=w == windows[-1]) for w in reversed(windows)}
    for window in windows:
        errors.append(error_of(window, results[window], head=window == windows[-1]))
        if errors[-1] > RUNTIME_LIMIT:
            wrong = (f"layer {layer}, tensor hidden" for layer in window if is_wrong_alone(layer))
            raise verdict.failure(
                next(wrong, f"layers {window[0]} to {window[-1]} or lm_head, tensor logits"),
                f"npupack's reading of the download is off by {errors[-1]:.2%} against MNN's own CPU runtime",
                "the reader: a weight or a norm taken for another, or arithmetic that a pack lacks",
                "No pack can be made of this download yet. Please report it.",
            )
    return {"ran": True, "tokens": len(tokens), "windows": len(errors), "error": rounded(max(errors))}

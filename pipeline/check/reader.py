"""Hold npupack's reader to MNN's own runtime. The pack and the reference would share its mistakes."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check import verdict
from pipeline.check.measures import RUNTIME_LIMIT, relative_error, rounded
from pipeline.check.reference import Reference
from pipeline.check.runtime import why_not_runnable, window_input, window_logits
from pipeline.source.model import Model

TOKENS = 16
# MNN gets at most about this many of the layers' weights at a time, which it holds in float32.
WINDOW_WEIGHTS = 320_000_000


def hold_to_mnn(model: Model, tokens: list[int], work: Path) -> dict[str, Any]:
    """Every layer is covered: a small model runs whole, a large one in windows of layers."""
    if reason := why_not_runnable(model):
        return {"ran": False, "reason": reason}
    arch, tokens, reference = model.arch, tokens[:TOKENS], Reference(model)

    def errors(windows: list[range]) -> list[float]:
        positions = np.arange(len(tokens))
        hidden = [
            reference.forward(window_input(model, tokens, layers), positions, layers)[-1]
            for layers in windows
        ]
        expected = reference.logits(np.array(hidden))
        found = (window_logits(model, tokens, layers, work) for layers in windows)
        return [
            float(relative_error(ours[None], theirs).max())
            for ours, theirs in zip(expected, found, strict=True)
        ]

    count = min(arch.layers, -(-arch.layers * arch.layer_weights // WINDOW_WEIGHTS))
    windows = list(
        itertools.starmap(range, itertools.pairwise(arch.layers * i // count for i in range(count + 1)))
    )
    measured = errors(windows)
    for window, error in zip(windows, measured, strict=True):
        if error > RUNTIME_LIMIT:
            singles = [range(layer, layer + 1) for layer in window]
            wrong = [
                layers
                for layers, alone in zip(singles, errors(singles), strict=True)
                if alone > RUNTIME_LIMIT
            ]
            place = f"layer {wrong[0].start}" if wrong else f"layers {window[0]} to {window[-1]}"
            raise verdict.failure(
                f"{place}, tensor logits",
                f"npupack's reading of the download is off by {error:.2%} against MNN's own CPU runtime",
                "the reader: a weight or a norm taken for another, or arithmetic that the "
                "download has and a pack lacks",
                "No pack can be made of this download yet. Please report it.",
            )
    return {"ran": True, "tokens": len(tokens), "windows": count, "error": rounded(max(measured))}

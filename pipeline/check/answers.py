"""Hold what a driven pack answered to the download in float32."""

from typing import Any

import numpy as np

from pipeline.check import measures, verdict
from pipeline.check.engine import Answer
from pipeline.check.reference import Reference
from pipeline.mnn.model import Model

CAUSE = "llm.mnn, or a binary that is not this download's"
WAY_OUT = "Build the pack again."


def hold_answers(model: Model, tokens: list[int], answers: list[Answer]) -> dict[str, Any]:
    """Every layer's K and V as the CPU would receive them, and all logits that came back."""
    reference, hidden, positions = Reference(model), model.embed(tokens), np.arange(len(tokens))
    kv, drift = np.concatenate([answer.kv for answer in answers], 2), 0.0
    for layer in range(model.arch.layers):
        expected = reference.layer(layer, hidden, positions)
        hidden = expected["hidden"]
        for index, name in enumerate("KV", 2 * layer):
            error = float(
                measures.relative_error(measures.by_token(kv[index : index + 1]), expected[name]).mean()
            )
            if error > measures.DRIFT_LIMIT:
                finding = f"the driven pack is off by {error:.0%} against the download"
                raise verdict.failure(f"layer {layer}, tensor {name}", finding, CAUSE, WAY_OUT)
            drift = max(drift, error)

    ends = [(answer.position + answer.count, len(answer.logits)) for answer in answers]
    rows = [row for end, count in ends for row in range(end - count, end)]
    found, wanted = np.vstack([answer.logits for answer in answers]), reference.logits(hidden[rows])
    kl = float(measures.kl_divergence(found, wanted).mean())
    if kl > measures.KL_LIMIT:
        finding = f"the driven pack's KL divergence from the download is {kl:.2g}"
        raise verdict.failure("lm_head, tensor logits", finding, CAUSE, WAY_OUT)
    figures = {
        "kv_drift": drift,
        "kl": kl,
        "top1": measures.top1_agreement(found, wanted),
        "largest_logit_error": float(np.abs(found - wanted).max()),
    }
    return {"logit_rows": len(rows), **{name: measures.rounded(value) for name, value in figures.items()}}

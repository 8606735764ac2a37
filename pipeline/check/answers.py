"""Compare what a driven pack answered with the CPU model in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.check import measures, verdict
from pipeline.check.reference import Reference
from pipeline.graph import interface
from pipeline.graph.ir import Array, by_token
from pipeline.layouts.decoder import KEYS_AND_VALUES
from pipeline.mnn.simulate import Call, Feeds
from pipeline.settings import STANDALONE, Limits
from pipeline.spec import PackSpec

CAUSE = "llm.mnn, or a binary that is not this CPU model's"


def handed_over(calls: Sequence[Call], outputs: Sequence[Feeds]) -> list[Array]:
    """What the CPU receives, without padding: each layer's K and then its V, as [tokens, values]."""
    real = [answer[KEYS_AND_VALUES][:, :, : call.count] for call, answer in zip(calls, outputs, strict=True)]
    return [by_token(states[None]) for states in np.concatenate(real, 2)]


def sampled_rows(call: Call) -> int:
    """How many of a chunk's last tokens get logits. After a padded chunk all do, and otherwise one."""
    return call.count if call.feeds["logits_index"][0] == 0 else 1


def compare_answers(
    spec: PackSpec, limits: Limits, tokens: list[int], calls: list[Call], outputs: list[Feeds]
) -> dict[str, Any]:
    """Every layer's K and V as the CPU would receive them, and all logits that came back."""
    model, states, drift = spec.model, handed_over(calls, outputs), 0.0
    reference, hidden, positions = Reference(model), model.embed(tokens), np.arange(len(tokens))
    for layer in range(model.arch.layers):
        expected = reference.layer(layer, hidden, positions)
        hidden = expected["hidden"]
        for index, name in enumerate("KV", 2 * layer):
            error = float(measures.relative_error(states[index], expected[name]).mean())
            if error > limits.drift:
                finding = f"the driven pack is off by {error:.0%} against the CPU model"
                raise verdict.failure(f"layer {layer}, tensor {name}", finding, CAUSE, verdict.AGAIN)
            drift = max(drift, error)
    if spec.settings.layout != STANDALONE:
        return {"logit_rows": 0, "kv_drift": measures.rounded(drift)}

    rows = [
        row
        for call in calls
        for row in range(call.position, call.position + call.count)[-sampled_rows(call) :]
    ]
    found = np.vstack(
        [out[interface.LOGITS][0, : sampled_rows(call)] for call, out in zip(calls, outputs, strict=True)]
    )
    wanted = reference.logits(hidden[rows])
    kl = float(measures.kl_divergence(found, wanted).mean())
    if kl > limits.kl:
        finding = f"the driven pack's KL divergence from the CPU model is {kl:.2g}"
        raise verdict.failure("lm_head, tensor logits", finding, CAUSE, verdict.AGAIN)
    figures = {
        "kv_drift": drift,
        "kl": kl,
        "top1": measures.top1_agreement(found, wanted),
        "largest_logit_error": float(np.abs(found - wanted).max()),
    }
    return {"logit_rows": len(rows), **{name: measures.rounded(value) for name, value in figures.items()}}

"""Put a failed comparison into words: the first tensor that went wrong, and the likely cause."""

import numpy as np

from pipeline.check.measures import FLOAT16_MAX, GRAPH_LIMIT, HEADROOM_LIMIT, relative_error
from pipeline.errors import CheckFailed
from pipeline.graph.ir import Array

OURS = "This is a fault in npupack, not in the model: please report it."
OVERFLOW_CAUSES = {
    "RmsNorm": "a norm whose output overflows",
    "ElementWiseAdd": "a residual stream that outgrows float16",
    "FullyConnected": "a projection whose output overflows",
    "MatMul": "attention scores that overflow",
}


def failure(place: str, finding: str, cause: str, way_out: str = OURS) -> CheckFailed:
    """The one form of every verdict."""
    return CheckFailed(
        f"The numerical check failed at {place}: {finding}.\nLikely cause: {cause}.\n{way_out}"
    )


def require_headroom(place: str, peaks: dict[str, float]) -> None:
    """`peaks` is in the order of the ops, so the first overflow is the one that is named."""
    for name, peak in peaks.items():
        if not peak * HEADROOM_LIMIT <= FLOAT16_MAX:
            cause = next(
                (cause for kind, cause in OVERFLOW_CAUSES.items() if kind in name), "a product that overflows"
            )
            raise failure(
                f"{place}, tensor {name}",
                f"it reaches {peak:.0f}, and float16 ends at {FLOAT16_MAX:.0f} (the limit is "
                f"{FLOAT16_MAX / HEADROOM_LIMIT:.0f})",
                cause,
                "This model cannot run with float16 activations. Choose another model or "
                "another export of it.",
            )


def graph_fault(
    layer: int,
    found: dict[str, Array],
    expected: dict[str, Array],
    errors: dict[str, Array],
    positions: Array,
    head_dim: int,
) -> CheckFailed:
    """For a layer in which at least one tensor is over the limit."""
    wrong = [name for name, error in errors.items() if error.max() > GRAPH_LIMIT]
    name = wrong[0]
    if {"Q", "K", "V"} <= set(wrong):
        cause = "the layer's input norm"
    elif name in ("Q", "K") and _only_turned(found[name], expected[name], head_dim):
        early = errors[name][positions < 32].max() <= GRAPH_LIMIT / 5
        cause = "the rotary tables, which turn by the wrong angles: " + (
            "short positions are right, as when the angles are computed in float16"
            if early
            else "a wrong rope theta"
        )
    elif name == "attention":
        cause = "the attention mask, or which KV head each query head reads"
    elif name == "hidden":
        cause = "o_proj, the second norm or the feed-forward weights, such as two tensors swapped"
    else:
        cause = f"the weights or the norm of {name.lower()}_proj, such as two tensors swapped"
    worst = int(errors[name].argmax())
    finding = (
        f"the pack is off by {errors[name][worst]:.1%} at position {positions[worst]} against the same "
        f"integers in float32 (the limit is {GRAPH_LIMIT:.0%})"
    )
    return failure(f"layer {layer}, tensor {name}", finding, cause)


def _only_turned(found: Array, expected: Array, head_dim: int) -> bool:
    """Rotary turns pairs of values and keeps each pair's length."""
    lengths = (
        np.linalg.norm(x.reshape(len(x), -1, 2, head_dim // 2), axis=2).reshape(len(x), -1)
        for x in (found, expected)
    )
    return bool(relative_error(*lengths).max() <= GRAPH_LIMIT)

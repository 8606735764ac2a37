"""Hold figures to their limits, and put a failure into words: where it is, and its likely cause."""

import numpy as np

from pipeline.check.measures import (
    DRIFT_LIMIT,
    FLOAT16_MAX,
    GRAPH_LIMIT,
    GRAPH_MEAN_LIMIT,
    HEADROOM_LIMIT,
    KL_LIMIT,
    TOP1_LIMIT,
    is_graph_fault,
    relative_error,
)
from pipeline.errors import CheckFailed
from pipeline.graph.decoder import Linear
from pipeline.graph.ir import Array

OURS = "This is a fault in npupack, not in the model: please report it."
TOO_LARGE = "This model cannot run with float16 activations. Choose another model or another export of it."
LOSSY = (
    "outliers in the rows of the weights",
    "Per-channel 8-bit weights do not suit this download. Try another export of the model.",
)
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


def require_nearest(name: str, download: Array, linear: Linear, rows: slice) -> None:
    """Every integer of these rows is the nearest one to the download's weight."""
    integers, scales = linear.integers[rows], linear.scales[rows]
    for start in range(0, len(download), 64):
        block = slice(start, start + 64)
        steps = download[block] / scales[block, None]
        steps -= integers[block]
        if not (off := max(steps.max(), -steps.min())) <= 0.501:
            finding = f"its 8-bit weights are up to {off:.1f} steps from the download's, not half a step"
            raise failure(
                f"tensor {name}", finding, "block scales read as per-channel, or another tensor's weights"
            )


def require_headroom(place: str, peaks_by_run: list[dict[str, float]]) -> float:
    """Returns the highest peak. They come in the order of the ops, so the first overflow is the one named."""
    peaks = [each for run in peaks_by_run for each in run.items()]
    for name, peak in peaks:
        if not peak * HEADROOM_LIMIT <= FLOAT16_MAX:
            finding = (
                f"it reaches {peak:.0f}, and float16 allows {FLOAT16_MAX / HEADROOM_LIMIT:.0f} with a margin"
            )
            cause = OVERFLOW_CAUSES.get(name.partition("_")[0], "a value that overflows float16")
            raise failure(f"{place}, tensor {name}", finding, cause, TOO_LARGE)
    return max(peak for _, peak in peaks)


def require_little_drift(place: str, drift: dict[str, float]) -> None:
    for name, value in drift.items():
        if value > DRIFT_LIMIT:
            finding = f"the pack has drifted {value:.0%} from the download (the limit is {DRIFT_LIMIT:.0%})"
            raise failure(f"{place}, tensor {name}", finding, *LOSSY)


def require_logits(errors: Array, positions: Array, kl: float, top1: float) -> None:
    """`errors` are against the same integers; the last two are against the download."""
    place = "lm_head, tensor logits"
    if is_graph_fault(errors):
        raise failure(place, _off_by(errors, positions), "the final norm or the head's weights")
    if kl > KL_LIMIT or top1 < TOP1_LIMIT:
        finding = (
            f"against the download, the KL divergence is {kl:.2g} (at most {KL_LIMIT}) "
            f"and top-1 agreement is {top1:.0%} (at least {TOP1_LIMIT:.0%})"
        )
        raise failure(place, finding, *LOSSY)


def graph_fault(
    place: str,
    found: dict[str, Array],
    expected: dict[str, Array],
    errors: dict[str, Array],
    positions: Array,
    head_dim: int,
) -> CheckFailed:
    """For a layer in which at least one tensor is over the limit."""
    wrong = [name for name, error in errors.items() if is_graph_fault(error)]
    name = wrong[0]
    if {"Q", "K", "V"} <= set(wrong):
        cause = "the layer's input norm"
    elif name in ("Q", "K") and _only_turned(found[name], expected[name], head_dim):
        early = errors[name][positions < 32].max() <= GRAPH_MEAN_LIMIT / 2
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
    return failure(f"{place}, tensor {name}", _off_by(errors[name], positions), cause)


def _off_by(errors: Array, positions: Array) -> str:
    return (
        f"against the same integers in float32, the pack is off by {errors.mean():.1%} on average (at most "
        f"{GRAPH_MEAN_LIMIT:.0%}) and by {errors.max():.1%} at position {positions[errors.argmax()]} "
        f"(at most {GRAPH_LIMIT:.0%})"
    )


def _only_turned(found: Array, expected: Array, head_dim: int) -> bool:
    """Rotary turns pairs of values and keeps each pair's length."""
    lengths = (
        np.linalg.norm(x.reshape(len(x), -1, 2, head_dim // 2), axis=2).reshape(len(x), -1)
        for x in (found, expected)
    )
    return not is_graph_fault(relative_error(*lengths))

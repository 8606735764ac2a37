"""Compare figures with their limits, and put a failure into words: where it is, and its likely cause."""

import numpy as np

from pipeline.check.measures import (
    FLOAT16_MAX,
    is_graph_fault,
    kl_divergence,
    relative_error,
    rounded,
    top1_agreement,
)
from pipeline.errors import CheckFailed
from pipeline.graph.ir import Array
from pipeline.settings import Limits

AGAIN = "Build the pack again. If it has only just been built, this is a fault in npupack: please report it."
OURS = "This is a fault in npupack, not in the model: please report it."
TOO_LARGE = (
    "This model's values do not fit the NPU's float16. If it is attention that overflows, the layout dropin "
    "(--set layout=dropin) leaves that to the CPU. Otherwise, choose another model."
)
LOSSY = (
    "outliers in the rows of the weights",
    "This scheme loses too much of this model. Try the scheme exact (--set scheme=exact), or another export.",
)
# Above this, float16's steps are 0.25 or more, and each changes a weight of attention by a quarter.
COARSE_SCORES = 256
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


def driver_fault(fault: CheckFailed) -> CheckFailed:
    return failure("llm.mnn", str(fault), "a driver that is damaged, or of another pack", AGAIN)


def require_reply_kl(place: str, kl: float, limits: Limits) -> None:
    if kl > limits.reply_kl:
        finding = (
            "after the pack has read the prompt, the CPU's KL divergence from its own choice of tokens "
            f"is {kl:.2g} (at most {limits.reply_kl:g})"
        )
        raise failure(place, finding, *LOSSY)


def require_reply(found: Array, alone: Array, prompt: int, limits: Limits) -> dict[str, float]:
    """The figures for the CPU model's logits after the pack has read a prompt, against those on its own."""
    kl, top1 = float(kl_divergence(found, alone).mean()), top1_agreement(found, alone)
    require_reply_kl("the reply", kl, limits)
    return {"kl": rounded(kl), "top1": rounded(top1), "prompt_tokens": prompt, "reply_tokens": len(found)}


def require_headroom(place: str, peaks_by_run: list[dict[str, float]], limits: Limits) -> float:
    """Returns the highest peak. They come in the order of the ops, so the first overflow is the one named."""
    peaks = [each for run in peaks_by_run for each in run.items()]
    for name, peak in peaks:
        if not peak * limits.headroom <= FLOAT16_MAX:
            finding = (
                f"it reaches {peak:.0f}, and float16 allows {FLOAT16_MAX / limits.headroom:.0f} with a margin"
            )
            cause = OVERFLOW_CAUSES.get(name.partition("_")[0], "a value that overflows float16")
            raise failure(f"{place}, tensor {name}", finding, cause, TOO_LARGE)
    return max(peak for _, peak in peaks)


def require_little_drift(place: str, drift: dict[str, float], limits: Limits) -> None:
    for name, value in drift.items():
        if value > limits.drift:
            finding = (
                f"the pack has drifted {value:.0%} from the CPU model (the limit is {limits.drift * 100:g}%)"
            )
            raise failure(f"{place}, tensor {name}", finding, *LOSSY)


def require_logits(errors: Array, positions: Array, kl: float, top1: float, limits: Limits) -> None:
    """`errors` are against its own weights; the last two are against the CPU model."""
    place = "lm_head, tensor logits"
    if is_graph_fault(errors, limits):
        raise failure(place, off_by(errors, positions, limits), "the final norm or the head's weights")
    if kl > limits.kl or top1 < limits.top1:
        finding = (
            f"against the CPU model, the KL divergence is {kl:.2g} (at most {limits.kl}) "
            f"and top-1 agreement is {top1:.0%} (at least {limits.top1:.0%})"
        )
        raise failure(place, finding, *LOSSY)


def graph_fault(
    place: str,
    found: dict[str, Array],
    expected: dict[str, Array],
    errors: dict[str, Array],
    positions: Array,
    head_dim: int,
    limits: Limits,
) -> CheckFailed:
    """For a layer in which at least one tensor is over the limit."""
    wrong = [name for name, error in errors.items() if is_graph_fault(error, limits)]
    name = wrong[0]
    if {"Q", "K", "V"} <= set(wrong):
        cause = "the layer's input norm"
    elif name in ("Q", "K") and _only_turned(found[name], expected[name], head_dim, limits):
        early = errors[name][positions < 32].max() <= limits.mean_graph_error / 2
        cause = "the rotary tables, which turn by the wrong angles: " + (
            "short positions are right, as when the angles are computed in float16"
            if early
            else "a wrong rope theta"
        )
    elif name == "attention":
        scores = (
            np.linalg.norm(found["Q"].reshape(-1, head_dim), axis=1).max()
            * np.linalg.norm(found["K"].reshape(-1, head_dim), axis=1).max()
        )
        cause = "the attention mask, or which KV head each query head reads"
        if scores > COARSE_SCORES:
            cause = (
                f"attention scores of up to {scores:.0f}, which float16 holds too coarsely; or else {cause}"
            )
    elif name == "hidden":
        cause = "o_proj, the second norm or the feed-forward weights, such as two tensors swapped"
    else:
        cause = f"the weights or the norm of {name.lower()}_proj, such as two tensors swapped"
    return failure(f"{place}, tensor {name}", off_by(errors[name], positions, limits), cause)


def off_by(errors: Array, positions: Array, limits: Limits) -> str:
    return (
        f"against its own weights in float32, the pack is off by {errors.mean():.1%} on average (at most "
        f"{limits.mean_graph_error * 100:g}%) and by {errors.max():.1%} at position "
        f"{positions[errors.argmax()]} (at most {limits.graph_error * 100:g}%)"
    )


def _only_turned(found: Array, expected: Array, head_dim: int, limits: Limits) -> bool:
    """Rotary turns pairs of values and keeps each pair's length."""
    lengths = (
        np.linalg.norm(x.reshape(len(x), -1, 2, head_dim // 2), axis=2).reshape(len(x), -1)
        for x in (found, expected)
    )
    return not is_graph_fault(relative_error(*lengths), limits)

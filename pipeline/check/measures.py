"""How far apart two results are."""

import numpy as np

from pipeline.errors import CheckFailed
from pipeline.graph.ir import Array
from pipeline.settings import Limits

FLOAT16_MAX = 65504.0

# Even untrained weights spread their logits a hundred times as far.
DEAD_SPREAD = 1e-3


def relative_error(found: Array, expected: Array, before: Array | None = None) -> Array:
    """For each token, the length of the error over the length of the expected value. NaN counts as infinite.

    For a residual stream, `before` is its earlier value. The error is then held against the change
    alone, less the stream's own float16 rounding, so that one huge channel cannot hide the others.
    """
    with np.errstate(all="ignore"):
        error = np.abs(found - expected)
        if before is not None:
            error = np.maximum(error - np.maximum(np.abs(expected), np.abs(before)) / 512, 0)
            expected = expected - before
        size = np.linalg.norm(expected, axis=1)
        # A token at which the tensor all but vanishes is held against the typical token.
        ratio = np.linalg.norm(error, axis=1) / np.maximum(size, max(np.median(size) / 2, 1e-6))
    return np.where(np.isnan(ratio), np.inf, ratio)


def is_graph_fault(errors: Array, limits: Limits) -> bool:
    """For each token's error against the pack's own weights in float32."""
    return bool(errors.mean() > limits.mean_graph_error or errors.max() > limits.graph_error)


def kl_divergence(found: Array, expected: Array) -> Array:
    """For each row of logits, KL(expected, found) in nats."""
    rows = []
    for ours, theirs in zip(found, expected, strict=True):
        q, p = _log_softmax(ours), _log_softmax(theirs)
        rows.append(np.exp(p) @ (p - q))
    return np.nan_to_num(np.maximum(rows, 0), nan=np.inf)


def require_alive(logits: Array, model: object, least_change: float = DEAD_SPREAD) -> None:
    """Two dead models agree perfectly. So each row of logits must prefer some token, and not all alike."""
    if not np.isfinite(logits).all():
        fault = "are not finite"
    elif np.median(logits.std(axis=1)) < DEAD_SPREAD:
        fault = "are the same for every token of the vocabulary"
    elif len(logits) > 1 and np.ptp(logits, axis=0).max() < least_change:
        fault = "do not depend on the text"
    else:
        return
    raise CheckFailed(f"{model} is damaged: the logits of its lm_head {fault}. Download the model again.")


def top1_agreement(found: Array, expected: Array) -> float:
    """The share of rows with the same most likely token."""
    return float(np.mean(found.argmax(1) == expected.argmax(1)))


def rounded(value: float) -> float:
    """Two significant digits: what a figure can be trusted to on another CPU."""
    return float(f"{value:.2g}")


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())

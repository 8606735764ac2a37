"""Write a pack's self-test from the CPU model's values, and confirm it on the host's run of the pack."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check import verdict
from pipeline.check.measures import rounded
from pipeline.graph.ir import Array
from pipeline.pack.selftest import SELF_TEST, SelfTest

# What the job that makes a self-test leaves, and what the host's check leaves for it.
MADE, ANSWER = "selftest.txt", "prompt-answer.npz"
LIKELIEST, SPREAD, KV_PLACES = 32, 96, 48


def write_self_test(out: Path, tokens: Sequence[int], logits: Array, states: Sequence[Array] = ()) -> None:
    """`logits` follow the last token. For a hand-off, `states` has each K and V as [tokens, values]."""
    if not np.isfinite(logits).all():
        raise verdict.failure(
            "the self-test", "the CPU model's logits are not finite", "damaged weights", "Download it again."
        )
    spread = np.linspace(0, len(logits) - 1, SPREAD).astype(int)
    ids = np.union1d(np.argsort(-logits, kind="stable")[:LIKELIEST], spread)
    rows, columns = _places(len(tokens), states[0].shape[1]) if states else ([], [])
    kv = [value for values in states for value in values[rows, columns]]
    test = SelfTest(list(tokens), ids.tolist(), _short(logits[ids].tolist()), rows, columns, _short(kv))
    (out / MADE).write_bytes(test.dumps())


def _places(tokens: int, width: int) -> tuple[list[int], list[int]]:
    """Not the first token, whose values dwarf the others', nor the last, which the CPU reads."""
    rows = np.linspace(min(1, tokens - 2), tokens - 2, KV_PLACES).astype(int)
    # Steps of the golden ratio meet every head, and early and late tokens meet them alike.
    columns = (np.arange(KV_PLACES) * 0.6180339887 % 1 * width).astype(int)
    return rows.tolist(), columns.tolist()


def _short(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.3g}") for value in values]


def save_answer(out: Path, tokens: Sequence[int], logits: Array, states: Sequence[Array] = ()) -> None:
    """The same values from the host's run of the pack. Of K and V, only those at the self-test's places."""
    rows, columns = _places(len(tokens), states[0].shape[1]) if states else ([], [])
    kv = np.array([values[rows, columns] for values in states])
    np.savez(out / ANSWER, prompt=[*tokens, *rows, *columns], logits=logits, kv=kv)


def require_self_test(path: Path, answer_path: Path) -> dict[str, Any]:
    """The pack passes its self-test, and neither zeros nor its logits in another order would."""
    test, answer = SelfTest.read(path), np.load(answer_path)
    if [*test.tokens, *test.kv_rows, *test.kv_columns] != answer["prompt"].tolist():
        return {"ran": False, "reason": "its prompt is not the one that this release of npupack runs"}
    logits, kv, random = answer["logits"], answer["kv"], np.random.default_rng(0)
    if max(test.ids) >= len(logits) or len(test.kv) != kv.size:
        raise _failure("it is of a model with another vocabulary or other layers")

    def kv_errors(samples: Array) -> list[float]:
        return test.kv_errors(samples.tolist()) if kv.size else []

    error, kv_error = test.error(logits), max(kv_errors(kv), default=0)
    for name, found, limit in (("logits", error, test.tolerance), ("K and V", kv_error, test.kv_tolerance)):
        if not found <= limit:
            raise _failure(f"the pack's {name} are off by {found:.0%}, and a phone would allow {limit:.0%}")
    garbage = min(test.error(wrong.tolist()) for wrong in (0 * logits, random.permutation(logits)))
    if not garbage > test.tolerance or not all(each > test.kv_tolerance for each in kv_errors(0 * kv)):
        raise _failure("garbage would pass it")
    figures = {"ran": True, "tokens": len(test.tokens), "error": rounded(error), "tolerance": test.tolerance}
    return figures | ({"kv_error": rounded(kv_error), "kv_tolerance": test.kv_tolerance} if kv.size else {})


def _failure(finding: str) -> Exception:
    return verdict.failure(SELF_TEST, finding, "an edited self-test, or that of another pack", verdict.AGAIN)

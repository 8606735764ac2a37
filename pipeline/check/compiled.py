"""Hold compiled code, run on Qualcomm's emulator, to the host's run of the same graph."""

import os
from collections.abc import Mapping

import psutil

from pipeline.check import verdict
from pipeline.check.measures import COMPILED_LIMIT, SINGLE_TOKEN_LIMIT, by_token, relative_error, rounded
from pipeline.chips import Chip
from pipeline.graph import interface
from pipeline.graph.ir import Array
from pipeline.graph.parts import Part


def stay_on_one_core() -> None:
    """The emulator's threads wait by spinning: a second core adds CPU time and no speed."""
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})


def hold_to_host(
    part: Part,
    chip: Chip,
    feeds: Mapping[str, Array],
    found: Mapping[str, Array],
    expected: Mapping[str, Array],
    tokens: Array | slice,
) -> float:
    """The worst error of any output, over the rows that hold `tokens` and not padding."""
    rows, worst = len(feeds[interface.HIDDEN_IN]), 0.0
    for tensor, name, index in _outputs(part):
        ours, theirs = (_rows(name, side[name][index])[tokens] for side in (found, expected))
        before = by_token(feeds[interface.HIDDEN_IN])[tokens] if name == interface.HIDDEN_OUT else None
        error = float(relative_error(ours, theirs, before).max())
        limit = SINGLE_TOKEN_LIMIT if (name, rows) == (interface.HIDDEN_OUT, 1) else COMPILED_LIMIT
        if error > limit:
            raise verdict.failure(
                f"{part.label}, tensor {tensor}",
                f"compiled for {chip.name}, at chunk size {rows}, it is off by {error:.0%} "
                f"on the emulator against the host's run of the same graph (the limit is {limit:.0%})",
                "the compiler gets an op wrong at this shape",
                "Try other chunk sizes (--set chunks=...) or another QAIRT release, and please report it.",
            )
        worst = max(worst, error)
    return rounded(worst)


def _outputs(part: Part) -> list[tuple[str, str, slice]]:
    """In the order they are computed: what to call each, its output, and which slice of that."""
    whole = slice(None)
    if part.is_head:
        return [("logits", interface.LOGITS, whole)]
    states = [(name, interface.STATE_OUT.format(index), whole) for index, name in enumerate("KV")]
    handed = [(name, interface.NEW_KV, slice(index, index + 1)) for index, name in enumerate("KV")]
    return [*states, *handed, ("hidden", interface.HIDDEN_OUT, whole)]


def _rows(name: str, values: Array) -> Array:
    return by_token(values[0] if name == interface.LOGITS else values)

"""qnn/selftest.txt: a short prompt, and some of the logits that must follow it. npupack.hpp reads it too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean

from pipeline.errors import BadInput

SELF_TEST = "qnn/selftest.txt"
FORMAT, VERSION = "npupack-selftest", "1"
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class SelfTest:
    """`logits` are the CPU model's after the last of `tokens`, for the vocabulary entries in `ids`.

    `tolerance` limits `error`. `kv_tolerance` limits the relative error of each K and V in a hand-off.
    """

    tokens: Sequence[int]
    ids: Sequence[int]
    logits: Sequence[float]
    tolerance: float
    kv_tolerance: float

    def error(self, logits: Sequence[float]) -> float:
        """The relative error of a whole row of logits. A constant that all of them share does not count."""
        found = [float(logits[index]) for index in self.ids]
        if not all(map(math.isfinite, found)):
            return math.inf
        expected = _centred(self.logits)
        return math.dist(_centred(found), expected) / (math.hypot(*expected) or math.ulp(1))

    def dumps(self) -> bytes:
        lists = {"tokens": self.tokens, "ids": self.ids, "logits": self.logits}
        lines = [f"{FORMAT} {VERSION}", f"tolerance {self.tolerance}", f"kv_tolerance {self.kv_tolerance}"]
        lines += [" ".join(map(str, [name, len(values), *values])) for name, values in lists.items()]
        return "\n".join([*lines, "end", ""]).encode()

    @classmethod
    def read(cls, path: Path) -> "SelfTest":
        with path.open("rb") as file:
            words = iter(file.read(MAX_BYTES).decode(errors="replace").split())
        try:
            version, tolerance, kv_tolerance = (
                _field(words, name) for name in (FORMAT, "tolerance", "kv_tolerance")
            )
            tokens, ids = ([int(word) for word in _list(words, name)] for name in ("tokens", "ids"))
            logits = [float(word) for word in _list(words, "logits")]
            whole = next(words, "") == "end" and len(ids) == len(logits) and min(*tokens, *ids) >= 0
            if version == VERSION and whole:
                return cls(tokens, ids, logits, float(tolerance), float(kv_tolerance))
        except ValueError:
            pass
        raise BadInput(f"{path} is damaged, or from a newer npupack. Build or download the pack again.")


def _centred(values: Sequence[float]) -> list[float]:
    mean = fmean(values)
    return [value - mean for value in values]


def _field(words: Iterator[str], name: str) -> str:
    if next(words, "") != name:
        raise ValueError(name)
    return next(words, "")


def _list(words: Iterator[str], name: str) -> list[str]:
    count = int(_field(words, name))
    values = list(islice(words, count))
    if not 1 < len(values) == count:
        raise ValueError(name)
    return values

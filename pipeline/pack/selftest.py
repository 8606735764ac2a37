"""qnn/selftest.txt: a short prompt, and some values that it must give. npupack.hpp reads it too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput

SELF_TEST = "qnn/selftest.txt"
FORMAT, VERSION = "npupack-selftest", "1"
LISTS = {"tokens": int, "ids": int, "logits": float, "kv_rows": int, "kv_columns": int, "kv": float}
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class SelfTest:
    """`logits` are the CPU model's after the last of `tokens`, for the vocabulary entries in `ids`.

    For a hand-off, `kv` has each layer's K and then its V at the places in `kv_rows` (a token) and
    `kv_columns` (head * head size + channel). The two tolerances limit `error` and `kv_errors`.
    """

    tokens: Sequence[int]
    ids: Sequence[int]
    logits: Sequence[float]
    kv_rows: Sequence[int] = ()
    kv_columns: Sequence[int] = ()
    kv: Sequence[float] = ()
    # A phone's CPU, which rounds its activations to 8 bits, is itself off by up to 22% (docs/runtime.md).
    tolerance: float = 0.4
    kv_tolerance: float = 0.5

    def error(self, logits: Sequence[float]) -> float:
        """The relative error of a whole row of logits. A constant that all of them share does not count."""
        return _relative_error(_centred([float(logits[index]) for index in self.ids]), _centred(self.logits))

    def kv_errors(self, samples: Sequence[Sequence[float]]) -> list[float]:
        """The relative error of each K and V, given its values at the test's places."""
        count = len(self.kv_rows)
        expected = [self.kv[start : start + count] for start in range(0, len(self.kv), count)]
        return [_relative_error(*pair) for pair in zip(samples, expected, strict=True)]

    def dumps(self) -> bytes:
        lists = {name: getattr(self, name) for name in LISTS}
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
            lists: dict[str, Any] = {
                name: tuple(map(kind, _list(words, name))) for name, kind in LISTS.items()
            }
            test = cls(**lists, tolerance=float(tolerance), kv_tolerance=float(kv_tolerance))
            if version == VERSION and next(words, "") == "end" and test._is_whole():
                return test
        except ValueError:
            pass
        raise BadInput(f"{path} is damaged, or from a newer npupack. Build or download the pack again.")

    def _is_whole(self) -> bool:
        places = [*self.tokens, *self.ids, *self.kv_rows, *self.kv_columns]
        paired = len(self.ids) == len(self.logits) and len(self.kv_rows) == len(self.kv_columns)
        return paired and len(self.tokens) > 1 and len(self.ids) > 1 and min(places) >= 0


def _relative_error(found: Sequence[float], expected: Sequence[float]) -> float:
    error = math.dist(found, expected) / (math.hypot(*expected) or math.ulp(1))
    return math.inf if math.isnan(error) else error


def _centred(values: Sequence[float]) -> list[float]:
    mean = sum(values) / len(values)
    return [value - mean for value in values]


def _field(words: Iterator[str], name: str) -> str:
    if next(words, "") != name:
        raise ValueError(name)
    return next(words, "")


def _list(words: Iterator[str], name: str) -> list[str]:
    count = int(_field(words, name))
    values = list(islice(words, count))
    if len(values) != count:
        raise ValueError(name)
    return values

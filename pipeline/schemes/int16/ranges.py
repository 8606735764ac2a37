"""From the values that a graph computed on some text to the range of each result, or to float16.

A range is kept as a level: the whole number n of 2 ** (n / 4). On so coarse a grid, the last digits of a
machine's arithmetic rarely change one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.graph.ir import MOVES, Array, Graph, Tensor
from pipeline.schemes.int16.outliers import CHANNELS, PROJECTION, Outliers, projected, slices_of

LEVELS_PER_OCTAVE = 4
LARGEST_LEVEL = 24 * LEVELS_PER_OCTAVE
# A range is this many times the largest value that the calibration met. 16 bits can afford more than 8.
WIDE_MARGIN, NARROW_MARGIN = 3.0, 1.1
# A result stays in float16 if rounding would cost a typical token more than this share of its mean magnitude.
LARGEST_NOISE = 0.02

# One for each of `results(graph)`. None leaves a result in float16.
Levels = tuple[int | None, ...]


def level_of(value: Any) -> Array:
    """The lowest level that holds each value."""
    exact = np.log2(np.maximum(value, 2.0**-24)) * LEVELS_PER_OCTAVE
    return np.minimum(np.ceil(exact), LARGEST_LEVEL).astype(int)


def range_at(level: Any) -> Any:
    return 2.0 ** (level / LEVELS_PER_OCTAVE)


def results(graph: Graph) -> list[Tensor]:
    """What the graph computes.

    A part's graphs differ only in how they move values, so their results pair up.
    """
    return [op.outputs[0] for op in graph.ops if op.kind not in MOVES]


def families(graph: Graph) -> dict[str, str]:
    """For each tensor, one name for all that hold the same values rearranged, and so share an encoding."""
    members = {t.name: [t.name] for t in (*graph.inputs, *graph.constants, *results(graph))}
    for op in graph.ops:
        if op.kind in MOVES:
            joined = members[op.inputs[0].name]
            for tensor in (*op.inputs, *op.outputs):
                if (other := members.get(tensor.name, [tensor.name])) is not joined:
                    joined += other
                    members |= dict.fromkeys(other, joined)
    return {name: family[0] for name, family in members.items()}


class Measurements:
    """The magnitudes of a part's results, over any number of runs of its graphs."""

    def __init__(self) -> None:
        # The largest magnitude of each channel. A tensor of attention counts as one channel.
        self.peaks: dict[int, Array] = defaultdict(lambda: np.zeros(1))
        self.typical: dict[int, list[float]] = defaultdict(list)

    def add(self, place: int, values: Any) -> None:
        """One run's values of the result at this place, as a torch tensor."""
        sizes = values.abs()
        peaks = sizes.amax(0) if sizes.ndim == 2 else sizes.max()
        self.peaks[place] = np.maximum(self.peaks[place], np.nan_to_num(peaks.numpy(), nan=np.inf))
        self.typical[place].append(float(sizes.mean(-1).median()))

    def levels(self, graph: Graph) -> Levels:
        family, computed = families(graph), results(graph)
        narrow = {family[op.outputs[0].name] for op in graph.ops if op.kind == "Convert"}
        places = defaultdict(list)
        for place, tensor in enumerate(computed):
            places[family[tensor.name]].append(place)
        chosen = {name: self._level(own, narrow=name in narrow) for name, own in places.items()}
        return tuple(chosen[family[tensor.name]] for tensor in computed)

    def outliers(self, graph: Graph) -> Outliers:
        """The largest channels of each tensor that keeps a projection in float16, if they can go apart."""
        places, levels, found = {t: place for place, t in enumerate(results(graph))}, self.levels(graph), []
        for number, tensor in enumerate(projected(graph)):
            slices = slices_of(graph, tensor)
            after = [op.outputs[0] for op in graph.ops if op.kind == PROJECTION and op.inputs[0] is tensor]
            if slices and any(levels[places[each]] is None for each in (*slices, *after)):
                peaks = np.concatenate([self.peaks[places[piece]] for piece in slices])
                found.append((number, tuple(sorted(np.argsort(-peaks, kind="stable")[:CHANNELS].tolist()))))
        return tuple(found)

    def _level(self, places: Iterable[int], *, narrow: bool) -> int | None:
        peak = max(float(self.peaks[place].max()) for place in places)
        if narrow:
            return int(level_of(peak * NARROW_MARGIN))
        typical = np.mean([self.typical[place] for place in places])
        noise = peak * WIDE_MARGIN / 2**15 / math.sqrt(12)
        return int(level_of(peak * WIDE_MARGIN)) if noise < LARGEST_NOISE * typical else None

"""The check's fixed work: which tokens of the passage run in which chunk, and at which positions."""

from dataclasses import dataclass

import numpy as np

from pipeline.architecture import Architecture
from pipeline.graph.ir import Array
from pipeline.settings import Settings

TOKENS = 512
# The NPU multiplies in tiles of this many rows, however few are used.
TILE_ROWS = 32
# Above this many weights in a layer, the two costliest comparisons take only some rows of a chunk.
LARGE_LAYER = 20_000_000
# MNN gets at most about this many of the layers' weights at a time, which it holds in float32.
WINDOW_WEIGHTS = 320_000_000


@dataclass(frozen=True)
class Step:
    """`rows` tokens, from token `first` of the passage, standing at `position` and on."""

    first: int
    rows: int
    position: int

    @property
    def tokens(self) -> slice:
        return slice(self.first, self.first + self.rows)


def plan_steps(settings: Settings) -> list[Step]:
    """512 tokens in the largest chunks, as far as the history holds them, then one chunk of each other size.

    The first chunk stands at position 0 and the rest end on the last slot, so that the run meets
    the largest positions and the longest distances without the cost of filling the history.
    """
    largest, *others = settings.chunks
    sizes = [largest] * min(-(-TOKENS // largest), (settings.history - sum(others)) // largest) + others
    gap, steps, first = settings.history - sum(sizes), [], 0
    for rows in sizes:
        steps.append(Step(first, rows, first + gap if first else 0))
        first += rows
    return steps


def positions_of(steps: list[Step]) -> Array:
    """Each token's position."""
    return np.concatenate([np.arange(step.position, step.position + step.rows) for step in steps])


def chosen_rows(arch: Architecture, rows: int) -> Array:
    """All rows of a chunk, or for a large layer some in every tile and at every place within a tile."""
    tiles = rows // TILE_ROWS
    if arch.layer_weights <= LARGE_LAYER or tiles < 2:
        return np.arange(rows)
    tile, place = np.divmod(np.arange(rows), TILE_ROWS)
    return np.flatnonzero((place % tiles == tile) | (tile == tiles))

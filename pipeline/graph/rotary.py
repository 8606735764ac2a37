"""Rotary positions. Angles in float16 go wrong at long positions, so the CPU looks them up in tables."""

import numpy as np

from pipeline.graph import interface
from pipeline.graph.ir import Array
from pipeline.settings import Settings


def rotary_tables(frequencies: Array, settings: Settings) -> dict[str, Array]:
    """By input name: cosines and signed sines, for `x * cos + swapped_halves(x) * sin`.

    Positions count on through a chunk's padding, so the tables run one chunk past the history.
    """
    positions = np.arange(settings.history + settings.chunks[0], dtype=np.float32)
    # The product is rounded to float32, as the CPU model's is.
    angles = np.outer(positions, frequencies.astype(np.float32)).astype(np.float64)
    cos, sin = np.hstack([np.cos(angles)] * 2), np.hstack([-np.sin(angles), np.sin(angles)])
    tables = {interface.COS: cos, interface.SIN: sin, interface.COS_LESS_ONE: cos - 1}
    return {name: table.astype(np.float32) for name, table in tables.items()}


def slow_pairs(frequencies: Array, history: int) -> Array:
    """Whether each pair of channels turns by under 60 degrees over the whole history."""
    return frequencies * history < np.pi / 3


def key_centre(bias: Array, frequencies: Array, history: int) -> Array:
    """The part of K's bias that all keys share, as [KV heads, head size].

    Qwen2 has biases near 170 in pairs that hardly turn, which give all scores an offset that float16 cannot
    carry. Softmax ignores what is taken from every key. That shrinks a pair while it turns by under 60
    degrees.
    """
    slow = np.tile(slow_pairs(frequencies, history), 2)
    return bias.reshape(-1, len(slow)) * slow

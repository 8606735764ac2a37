"""The rotary tables. Angles in float16 go wrong at long positions, so the CPU looks them up instead."""

import numpy as np

from pipeline.graph.ir import Array
from pipeline.settings import Settings


def rotary_tables(frequencies: Array, settings: Settings) -> tuple[Array, Array]:
    """Cosines and signed sines, for `x * cos + swapped_halves(x) * sin`.

    Positions count on through a chunk's padding, so the tables run one chunk past the history.
    """
    positions = np.arange(settings.history + settings.chunks[0], dtype=np.float32)
    # The product is rounded to float32, as the CPU model's is.
    angles = np.outer(positions, frequencies.astype(np.float32)).astype(np.float64)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    return np.hstack([cos, cos]), np.hstack([-sin, sin])

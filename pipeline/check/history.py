"""What MNN's runtime keeps and feeds for a part: the K and V history, and the two masks."""

from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.graph import interface
from pipeline.graph.ir import Array, Shape


def causal_mask(rows: int, hidden_value: float) -> Array:
    """The mask within one chunk."""
    return np.triu(np.full((rows, rows), hidden_value, np.float32), 1)[None, None]


class History:
    """Zeroed float16 buffers of [1, heads, slots, size], and which of the slots are filled."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.buffers = [np.zeros(shape, np.float16) for shape in shapes]
        self.mask = np.full((1, 1, 1, shapes[0][2]), interface.EMPTY_SLOT, np.float16)

    def feeds(self) -> dict[str, Array]:
        states = {interface.STATE_IN.format(index): buffer for index, buffer in enumerate(self.buffers)}
        return {interface.HISTORY_MASK: self.mask, **states}

    def append(self, outputs: Mapping[str, Array], slot: int, count: int) -> None:
        """Keep a chunk's first `count` rows, from `slot` on."""
        for index, buffer in enumerate(self.buffers):
            buffer[:, :, slot : slot + count] = outputs[interface.STATE_OUT.format(index)][:, :, :count]
        self.mask[..., slot : slot + count] = 0

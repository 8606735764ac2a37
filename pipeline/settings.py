"""The settings of a pack's graphs, and of the MNN model that is made for a checkpoint."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    """`chunks` runs from the largest size down to 1."""

    history: int = 2048
    chunks: tuple[int, ...] = (128, 1)
    share_weights: bool = True

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Settings":
        """From validated values, any of which may be absent."""
        default = cls()
        return cls(
            int(values.get("history", default.history)),
            tuple(sorted(map(int, values.get("chunks", default.chunks)), reverse=True)),
            values.get("share_weights", default.share_weights),
        )


@dataclass(frozen=True)
class Quantization:
    """llmexport's options. A block of 0 means one scale per row."""

    bits: int = 8
    block: int = 0
    symmetric: bool = True

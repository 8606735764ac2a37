"""What both compilers are asked for."""

from dataclasses import dataclass

from pipeline.chips import Chip

OPTIMIZATION = 3
HVX_THREADS = 4


@dataclass(frozen=True)
class Target:
    """The chip, and whether the graphs of a binary store their weights once."""

    chip: Chip
    share_weights: bool

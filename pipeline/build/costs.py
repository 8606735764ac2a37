"""Rough time and memory of each kind of job: enough to order jobs, size the pool and show an estimate."""

from dataclasses import dataclass

from pipeline.architecture import Architecture
from pipeline.check.passage import TILE_ROWS, WINDOW_WEIGHTS
from pipeline.graph.parts import Part
from pipeline.settings import Settings

PROCESS_BYTES = 500_000_000


@dataclass(frozen=True)
class Cost:
    """CPU seconds, and peak bytes."""

    seconds: float
    memory: int


def compilation(arch: Architecture, part: Part, chips: int) -> Cost:
    weights = part.weights(arch)
    attention = 0 if part.is_head else 0.05 * arch.heads
    return Cost(
        0.2 + chips * (attention + weights * 4e-8), PROCESS_BYTES + weights * (8 if part.is_head else 14)
    )


def host_check(arch: Architecture) -> Cost:
    return Cost(
        3 + arch.weights * 1.8e-8,
        PROCESS_BYTES + 8 * arch.layer_weights + arch.head_weights + 5000 * arch.vocabulary,
    )


def mnn_check(arch: Architecture) -> Cost:
    return Cost(
        3 + arch.weights * 5e-9, PROCESS_BYTES + 4 * min(arch.weights, WINDOW_WEIGHTS) + 8 * arch.head_weights
    )


def emulation(arch: Architecture, part: Part, rows: int, settings: Settings) -> Cost:
    attention = 0 if part.is_head else 2 * arch.heads * arch.head_dim * (settings.history + rows)
    seconds = 0.5 + (part.weights(arch) + attention) * max(rows, TILE_ROWS) * 9.5e-9
    return Cost(seconds, compilation(arch, part, 1).memory)


def compiled_check(arch: Architecture, settings: Settings) -> Cost:
    layer = compilation(arch, Part(0), 1)
    seconds = sum(emulation(arch, Part(0), rows, settings).seconds for rows in settings.chunks)
    return Cost(layer.seconds + seconds, layer.memory)


def pack_bytes(arch: Architecture, settings: Settings) -> int:
    """The disk that one chip's folder takes."""
    return int(arch.weights * 1.05) * (1 if settings.share_weights else len(settings.chunks)) + 4_000_000

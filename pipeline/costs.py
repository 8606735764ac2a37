"""Rough time, memory and disk of each kind of job: enough to order jobs and size the pool."""

from pipeline.jobs.graph import Cost
from pipeline.spec import GraphSpec, PackSpec, Part

PROCESS_BYTES = 500_000_000
# The NPU multiplies in tiles of this many rows, however few are used.
TILE_ROWS = 32


def compilation(part: Part, *, shared: bool = True) -> Cost:
    """For one chip."""
    attends = any(graph.slots for graph in part.graphs)
    seconds = 0.2 + len(part.graphs) * (0.4 * attends + part.weights * 2e-8)
    disk = int(part.weights * 1.05) * (1 if shared else len(part.graphs))
    return Cost(seconds, PROCESS_BYTES + part.weights * (14 if attends else 8), disk)


def emulation_seconds(part: Part, graph: GraphSpec) -> float:
    """For one run of one graph."""
    return 0.5 + (part.weights + part.attention(graph)) * max(graph.rows, TILE_ROWS) * 9.5e-9


def emulation(part: Part) -> Cost:
    """Compiling a part, and running each of its graphs once."""
    compiled = compilation(part)
    return Cost(
        compiled.seconds + sum(emulation_seconds(part, graph) for graph in part.graphs), compiled.memory
    )


def calibration(spec: PackSpec, tokens: int, chips: int) -> Cost:
    """The compiles are planned only after it, so it claims their memory and disk."""
    weights = sum(part.weights for part in spec.parts if part.rows_for(2) == 2)
    memory = max(compilation(part).memory for part in spec.parts) + 300_000 * tokens
    return Cost(2 + weights * tokens * 3e-11, memory, chips * chip_bytes(spec))


def chip_bytes(spec: PackSpec) -> int:
    """The disk that one chip's folder takes."""
    return sum(compilation(part, shared=spec.settings.share_weights).disk for part in spec.parts) + 4_000_000

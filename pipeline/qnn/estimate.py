"""Qualcomm's estimate of a graph's cost: a proxy for comparing graphs, never a speed."""

from collections.abc import Iterator
from ctypes import POINTER, byref, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from pipeline.chips import Chip
from pipeline.graph.ir import Graph
from pipeline.qnn import abi
from pipeline.qnn.compiler import Target
from pipeline.qnn.htp import Context
from pipeline.qnn.library import Library

# The only SoC for which the estimator answers.
ESTIMATED_CHIP = Chip("v73", "SA8650", 52, "estimator")
DETAILED = 2
CYCLES, INPUT_FILL, SPILL, UNCOSTED_OP = 2006, 2011, 2013, 2018


@dataclass(frozen=True)
class Estimate:
    """`uncosted` names the compiled ops that the cycles leave out."""

    cycles: int
    read_bytes: int
    spill_bytes: int
    uncosted: list[str]


def estimate(libraries: Path, graph: Graph) -> Estimate:
    """Compile the graph for the estimator, and read its detailed profile."""
    context = Context(libraries, Target(ESTIMATED_CHIP, share_weights=False))
    profile = context.backend.create("profileCreate", context.backend.handle, DETAILED)
    context.compile([graph], profile)
    events = list(_events(context.backend, "profileGetEvents", profile))
    cycles, read, spill = (
        sum(e.value for e in events if e.kind == kind) for kind in (CYCLES, INPUT_FILL, SPILL)
    )
    return Estimate(cycles, read, spill, [e.name.decode() for e in events if e.kind == UNCOSTED_OP])


def _events(library: Library, function: str, parent: c_void_p | c_uint64) -> Iterator[abi.ProfileEvent]:
    ids, count = POINTER(c_uint64)(), c_uint32()
    library.call(function, parent, byref(ids), byref(count))
    for event_id in map(c_uint64, ids[: count.value]):
        event = abi.ProfileEvent()
        library.call("profileGetEventData", event_id, byref(event))
        yield event
        yield from _events(library, "profileGetSubEvents", event_id)

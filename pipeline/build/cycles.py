"""A pack's estimated cycles for a short and a long prompt, which the manifest records for `npupack inspect`.

An estimate costs a compile. So it is made once for all chips, of one part among those that are alike.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import costs
from pipeline.errors import CouldNotFinish
from pipeline.jobs.cache import Entry
from pipeline.jobs.graph import Job, Later
from pipeline.jobs.workers import Workers, time_limit
from pipeline.qnn.compiler import Compiler
from pipeline.qnn.estimate import estimate
from pipeline.spec import PackSpec, Part

PROMPTS = (512, 2000)

# By a graph's place in its part: the fields of its `Estimate`, with a count of the uncosted ops.
Estimates = dict[str, dict[str, int]]


def cycles_job(spec: PackSpec, compiler: Compiler) -> Later:
    """Its value is None if this compiler gives no estimate."""
    alike = defaultdict(list)
    for part in spec.parts:
        alike[part.weights, part.scheme.form, *((g.rows, g.slots) for g in part.graphs)].append(part)
    groups, jobs = [(parts[0], len(parts)) for parts in alike.values()], []
    for part, _ in groups:
        args = (part, sorted({n for tokens in PROMPTS for n in runs(spec, part, tokens)}), compiler)
        cost = costs.compilation(part.abridged()[0])
        jobs.append(
            Job("cycles", f"estimating the cycles of {part.label}", estimate_part, args, cost, travels=True)
        )

    def gather(entries: list[Entry]) -> list[dict[str, int]] | None:
        if any(entry.result is None for entry in entries):
            return None
        known = [(*group, entry.result) for group, entry in zip(groups, entries, strict=True)]
        return [total(spec, known, tokens) for tokens in PROMPTS]

    return Later(gather, (jobs,))


def runs(spec: PackSpec, part: Part, tokens: int) -> Counter[int]:
    """How often a prompt runs each of a part's graphs, by its place."""
    counts, position = Counter[int](), 0
    for count, rows in spec.layout.chunks(spec, tokens):
        own = part.rows_for(rows) if count == rows else rows
        # The shortest tier that holds every token before the chunk.
        fitting = (n for n, g in enumerate(part.graphs) if g.rows == own and not 0 < g.slots < position)
        counts[next(fitting)] += 1
        position += count
    return counts


def total(spec: PackSpec, known: Sequence[tuple[Part, int, Estimates]], tokens: int) -> dict[str, int]:
    """Each part in `known` stands for a number of parts. Spill is that of the graph that spills most."""
    used = [
        (estimates[str(place)], times * parts)
        for part, parts, estimates in known
        for place, times in runs(spec, part, tokens).items()
    ]
    return {
        "tokens": tokens,
        "tokens_on_npu": sum(count for count, _ in spec.layout.chunks(spec, tokens)),
        "cycles": sum(figures["cycles"] * times for figures, times in used),
        "uncosted_ops": sum(figures["uncosted"] * times for figures, times in used),
        "spill_bytes": max((figures["spill_bytes"] for figures, _ in used), default=0),
    }


def estimate_part(part: Part, places: Sequence[int], compiler: Compiler, *_: Path) -> Estimates | None:
    """A job. A pack is no worse for a compiler whose estimator fails or is silent."""
    abridged, factor = part.abridged()
    graphs, estimates = abridged.encode().graphs, dict[str, Any]()
    for place in places:
        try:
            found = Workers("fork").run(
                "The estimator", estimate, compiler.libraries, graphs[place], time_limit=time_limit()
            )
        except CouldNotFinish:
            return None
        scaled = {"cycles": round(found.cycles * factor), "uncosted": round(len(found.uncosted) * factor)}
        estimates[str(place)] = asdict(found) | scaled
    return estimates if all(figures["cycles"] for figures in estimates.values()) else None

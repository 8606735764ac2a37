"""Run a part's compiled code on Qualcomm's emulator, and compare it with the host's run of the same graph."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from pipeline.check import verdict
from pipeline.check.integers import host_outputs
from pipeline.check.measures import relative_error, rounded
from pipeline.files.hashing import sha256_file
from pipeline.graph.ir import Array, Graph
from pipeline.jobs.graph import File
from pipeline.mnn.driver import Plugin
from pipeline.mnn.simulate import Call, Feeds, call_plugin
from pipeline.qnn.compile import Compilation
from pipeline.qnn.compiler import Compiler, Target
from pipeline.qnn.htp import Context
from pipeline.spec import Part

# For each graph's name: its feeds, and the rows of them that hold tokens.
Sample = dict[str, tuple[Feeds, Array]]
TOKEN_ROWS = "rows-with-tokens"

# The hidden state of a single token, in a binary that was compiled with the coarse, fused SiLU.
FUSED_SINGLE_TOKEN_LIMIT = 0.15

# How a part was run, as the report words it.
ON_HOST = "its graph description on the host; the file was not run"
LOADED = "the file itself, on the emulator"
RECOMPILED = "recompiled to the same bytes, and that context run on the emulator"
RECOMPILED_UNSHARED = (
    "recompiled to the same bytes; its graphs, compiled without sharing, run on the emulator"
)


def sample_name(part: Part) -> str:
    return f"sample{part.index}.npz"


def save_sample(sample: Sample, path: Path) -> None:
    arrays: dict[str, Any] = {
        f"{graph} {name}": values
        for graph, (feeds, rows) in sample.items()
        for name, values in {**feeds, TOKEN_ROWS: rows}.items()
    }
    np.savez(path, **arrays)


def load_sample(path: Path) -> Sample:
    by_graph: dict[str, Feeds] = {}
    for key, values in np.load(path).items():
        graph, name = key.split()
        by_graph.setdefault(graph, {})[name] = values
    return {graph: (feeds, feeds.pop(TOKEN_ROWS)) for graph, feeds in by_graph.items()}


def compare_with_host(
    part: Part,
    target: Target,
    limit: float,
    graph: Graph,
    feeds: Feeds,
    found: Mapping[str, Array],
    tokens: Array | slice,
) -> float:
    """The worst error of any output, over the rows that hold `tokens` and not padding."""
    sides = (part.by_token(graph, feeds, side) for side in (found, host_outputs(graph, feeds, found)))
    worst = 0.0
    for (name, ours, before), (_, theirs, _) in zip(*sides, strict=True):
        error = float(
            relative_error(ours[tokens], theirs[tokens], None if before is None else before[tokens]).max()
        )
        coarse = target.fuse_activations and before is not None and len(ours) == 1
        if error > (allowed := FUSED_SINGLE_TOKEN_LIMIT if coarse else limit):
            raise verdict.failure(
                f"{part.label}, tensor {name}",
                f"compiled for {target}, at chunk size {len(ours)}, it is off by {error:.1%} "
                f"on the emulator against the host's run of the same graph (the limit is {allowed * 100:g}%)",
                "the compiler gets an op wrong at this shape",
                "Try other chunk sizes (--set chunks=...) or another QAIRT release, and please report it.",
            )
        worst = max(worst, error)
    return rounded(worst)


class Emulator:
    """A part on the emulator, which cannot load a file whose graphs share weights.

    Such a part is compiled again, and runs in the process that compiled it. `sha256` is that of the file
    which ran, or which that compile gave; the caller compares it with what ships.
    """

    def __init__(
        self, part: Part, target: Target, compiler: Compiler, binary: File | None, work: Path
    ) -> None:
        # The emulator's threads wait by spinning: a second core adds CPU time and no speed.
        os.sched_setaffinity(0, {psutil.Process().cpu_num()})
        self.part, self.target, self.graphs = part, target, part.encode().graphs
        if binary:
            self.context = Context(compiler.libraries, target).load(binary.on_disk(work))
            self.sha256, self.how = binary.sha256, LOADED
            return
        compilation, again = Compilation(compiler, self.graphs, work, part.label), work / "again.bin"
        if compilation.by_generator:
            compilation.write(target, again)
        self.context = compilation.runnable(
            target, work / "unshared.bin" if compilation.by_generator else again
        )
        self.sha256, self.how = (
            sha256_file(again),
            RECOMPILED_UNSHARED if compilation.by_generator else RECOMPILED,
        )

    def run(self, graph: Graph, feeds: Feeds, tokens: Array | slice, limit: float) -> tuple[Feeds, float]:
        """The outputs, and their worst error."""
        found = self.context.run(graph.name, feeds)
        return found, compare_with_host(self.part, self.target, limit, graph, feeds, found, tokens)


def emulate_sample(
    part: Part,
    target: Target,
    compiler: Compiler,
    binary: File | None,
    sample: File,
    limit: float,
    out: Path,
    work: Path,
) -> dict[str, Any]:
    """A job: each of the part's graphs once, on what the host's run fed it."""
    emulator, given = Emulator(part, target, compiler, binary, work), load_sample(sample.on_disk(work))
    runs = [
        {
            "rows": spec.rows,
            "tokens": len(given[graph.name][1]),
            "error": emulator.run(graph, *given[graph.name], limit)[1],
        }
        for spec, graph in zip(part.graphs, emulator.graphs, strict=True)
    ]
    return {"runs": runs, "sha256": emulator.sha256, "how": emulator.how}


def emulate_calls(
    part: Part,
    target: Target,
    compiler: Compiler,
    binary: File,
    limit: float,
    plugin: Plugin,
    calls: Sequence[Call],
    out: Path,
    work: Path,
) -> tuple[list[Feeds], str, float] | None:
    """A job: each call's outputs, how the file was run, and the worst error.

    None if it compiles to other bytes.
    """
    emulator, errors = Emulator(part, target, compiler, None if target.share_weights else binary, work), []
    if emulator.sha256 != binary.sha256:
        return None

    def execute(graph: Graph, call: Call) -> Feeds:
        found, error = emulator.run(graph, call.feeds, slice(call.count), limit)
        errors.append(error)
        return found

    return call_plugin(plugin, emulator.graphs, calls, execute), emulator.how, max(errors, default=0.0)


def interpret_calls(part: Part, plugin: Plugin, calls: Sequence[Call], *_: Path) -> list[Feeds]:
    """Also a job: the host in place of the binary."""
    from pipeline.graph.interpreter import interpret

    return call_plugin(
        plugin, part.encode().graphs, calls, lambda graph, call: interpret(graph, call.feeds).outputs
    )

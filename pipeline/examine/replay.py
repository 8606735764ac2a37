"""The worker tasks of `npupack check`: one real binary on all of its calls, and the final comparison."""

import filecmp
from pathlib import Path
from typing import Any

from pipeline.build.tasks import BINARY, PartSpec
from pipeline.check.compiled import hold_to_host, stay_on_one_core
from pipeline.check.engine import Answer
from pipeline.check.plugin import Call, Plugin
from pipeline.chips import Chip
from pipeline.errors import CheckFailed
from pipeline.graph.ir import Array, Graph
from pipeline.mnn.model import Model
from pipeline.mnn.runtime import tokenize_passage
from pipeline.qnn.compile import Compilation
from pipeline.qnn.compiler import Compiler
from pipeline.qnn.htp import Context

# How a part was run, as the report words it.
ON_HOST = "its graph description on the host; the file was not run"
LOADED = "the file itself, on the emulator"
RECOMPILED = "recompiled to the same bytes, and that context run on the emulator"
RECOMPILED_UNSHARED = (
    "recompiled to the same bytes; its graphs, compiled without sharing, run on the emulator"
)


def passage_tokens(model: Model, out: Path, work: Path) -> list[int]:
    return tokenize_passage(model, work)


def replay_part(
    spec: PartSpec,
    chip: Chip,
    compiler: Compiler,
    binary: Path | None,
    plugin: Plugin,
    calls: list[Call],
    out: Path,
    work: Path,
) -> tuple[list[dict[str, Array]], dict[str, Any]]:
    """Each call's outputs, and a line for the report. With no `binary`, the host stands in for it."""
    from pipeline.check.interpreter import interpret

    graphs = spec.graphs()
    by_name, errors = {graph.name: graph for graph in graphs}, []
    context, how = _open(spec, graphs, chip, compiler, binary, work) if binary else (None, ON_HOST)

    def execute(graph: str, feeds: dict[str, Array], count: int) -> dict[str, Array]:
        expected = interpret(by_name[graph], feeds).outputs
        if context is None:
            return expected
        found = context.run(graph, feeds)
        errors.append(hold_to_host(spec.part, chip, feeds, found, expected, slice(count)))
        return found

    outputs = plugin.run(calls, execute)
    return outputs, {
        "path": plugin.path,
        "holds": spec.part.label,
        "ran": how,
        "error": max(errors, default=None),
    }


def _open(
    spec: PartSpec, graphs: list[Graph], chip: Chip, compiler: Compiler, binary: Path, work: Path
) -> tuple[Context, str]:
    stay_on_one_core()
    target = spec.target(chip)
    if not target.share_weights:
        return Context(compiler.libraries, target).load(binary), LOADED
    compilation, again = Compilation(compiler, graphs, work, spec.part.label), work / BINARY
    context = compilation.runnable(target, work / "unshared.bin" if compiler.generator else again)
    if compiler.generator:
        compilation.write(target, again)
    if not filecmp.cmp(binary, again, shallow=False):
        raise CheckFailed(
            f"{binary} ({spec.part.label}) is not what this download compiles to, and the "
            "emulator cannot load "
            "a weight-shared file. Check it with the npupack version that built it, or build it again."
        )
    return context, RECOMPILED_UNSHARED if compiler.generator else RECOMPILED


def compare_answers(
    model: Model, tokens: list[int], answers: list[Answer], out: Path, work: Path
) -> dict[str, Any]:
    from pipeline.check.answers import hold_answers

    return hold_answers(model, tokens, answers)

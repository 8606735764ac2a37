"""The job that makes a part's binaries. Its key covers all that this file imports."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import costs
from pipeline.jobs.graph import Job
from pipeline.qnn.compile import Compilation
from pipeline.qnn.compiler import Compiler, Target
from pipeline.spec import Part

BINARY = "graph.bin"


def compile_job(part: Part, target: Target, compiler: Compiler) -> Job:
    """The jobs of one part for several chips share a process."""
    cost = costs.compilation(part, shared=target.share_weights)
    return Job(
        "binary",
        f"compiling {part.label} for {{}}",
        compile_part,
        (part, compiler),
        cost,
        target,
        travels=True,
    )


def compile_part(
    part: Part, compiler: Compiler, targets: Sequence[Target], out: Path, work: Path
) -> list[Any]:
    """Store the weights once, then compile for each target and read its binary back."""
    compilation, results = Compilation(compiler, part.encode().graphs, work, part.label), []
    for number, target in enumerate(targets):
        (out / str(number)).mkdir()
        results.append(asdict(compilation.write(target, out / str(number) / BINARY)))
    return results

"""The CPU time that Qualcomm's compiler itself takes."""

import time
from pathlib import Path
from statistics import median

from benchmarks.stock import TARGET
from pipeline.jobs.workers import Workers
from pipeline.qnn.compiler import embedded_libraries
from pipeline.qnn.htp import Context
from pipeline.spec import PackSpec, Part


def _compile_seconds(part: Part, binary: Path) -> float:
    graphs = part.encode().graphs
    start = time.process_time()
    Context(embedded_libraries(), TARGET).compile(graphs).save(binary)
    return time.process_time() - start


def compiler_seconds(spec: PackSpec, work: Path) -> float:
    """Inside Qualcomm's library alone, for one chip: the median of three layers times all, and the head."""
    parts = spec.parts
    *layers, head = (
        Workers().run("Compiling", _compile_seconds, part, work / "timed.bin")
        for part in [*parts[:3], parts[-1]]
    )
    return spec.model.arch.layers * median(layers) + head

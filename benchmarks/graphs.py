"""Qualcomm's estimated cycles for our graphs and for stock's, and the compiler's own CPU time."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.stock import TARGET, StockDecoder, stock_graphs
from pipeline.graph.decoder import Decoder
from pipeline.jobs.workers import Workers
from pipeline.qnn.compiler import embedded_libraries
from pipeline.qnn.estimate import Estimate, estimate
from pipeline.qnn.htp import Context
from pipeline.spec import PackSpec, Part
from pipeline.wording import format_size


def _estimate(part: Part, decoder: type[Decoder], number: int) -> Estimate:
    graph = part.scheme.encode(stock_graphs(part, decoder)).graphs[number]
    return estimate(embedded_libraries(), graph)


def cycles(spec: PackSpec) -> Iterator[tuple[str, str]]:
    """All layers have one shape. For a whole chunk of 128, the head computes one row."""
    totals = []
    for label, decoder in (("stock", StockDecoder), ("npupack", Decoder)):
        parts = ((spec.parts[0], 0), (spec.parts[-1], -1))
        layer, head = (
            Workers().run("Estimating", _estimate, part, decoder, number) for part, number in parts
        )
        totals.append(spec.model.arch.layers * layer.cycles + head.cycles)
        for name, part in (("each layer", layer), ("lm_head", head)):
            spill = format_size(part.spill_bytes)
            yield (
                f"estimated cycles, {name}, {label}",
                f"{part.cycles / 1e6:.2f} M, spill {spill}, {len(part.uncosted)} ops uncosted",
            )
    yield (
        "estimated cycles, whole model",
        f"{totals[1] / 1e6:.0f} M against {totals[0] / 1e6:.0f} M: {totals[0] / totals[1]:.2f}x fewer",
    )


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

"""Qualcomm's estimated cycles for our graphs and for stock's, and the compiler's own CPU time."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.stock import TARGET, StockDecoder
from pipeline.build.tasks import PartSpec
from pipeline.graph.decoder import Decoder
from pipeline.graph.parts import Part, cut
from pipeline.jobs.workers import Workers
from pipeline.mnn.model import Model
from pipeline.qnn.compiler import embedded_libraries
from pipeline.qnn.estimate import Estimate, estimate
from pipeline.qnn.htp import Context
from pipeline.schemes.fp16 import quantize
from pipeline.settings import Settings
from pipeline.wording import format_size

SETTINGS = Settings()


def _estimate(model: Model, part: Part, decoder: type[Decoder], rows: int) -> Estimate:
    graph = decoder(model.arch, part, quantize(model.tensors.of(part)), rows, SETTINGS.history).build()
    return estimate(embedded_libraries(), graph)


def cycles(model: Model) -> Iterator[tuple[str, str]]:
    """All layers have one shape. For a whole chunk of 128, the head computes one row."""
    totals = []
    for label, decoder in (("stock", StockDecoder), ("npupack", Decoder)):
        parts = ((Part(0), SETTINGS.chunks[0]), (cut(model.arch)[-1], 1))
        layer, head = (
            Workers().run("Estimating", _estimate, model, part, decoder, rows) for part, rows in parts
        )
        totals.append(model.arch.layers * layer.cycles + head.cycles)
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


def _compile_seconds(model: Model, part: Part, binary: Path) -> float:
    graphs = PartSpec.of(model, part, SETTINGS).graphs()
    start = time.process_time()
    Context(embedded_libraries(), TARGET).compile(graphs).save(binary)
    return time.process_time() - start


def compiler_seconds(model: Model, work: Path) -> float:
    """Inside Qualcomm's library alone, for one chip: the median of three layers times all, and the head."""
    parts = cut(model.arch)
    *layers, head = (
        Workers().run("Compiling", _compile_seconds, model, part, work / "timed.bin")
        for part in [*parts[:3], parts[-1]]
    )
    return model.arch.layers * median(layers) + head

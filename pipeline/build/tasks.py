"""What the worker processes run. Each task fills `out`, may use `work`, and returns a JSON value.

The parent imports this module only to name its tasks, so torch and Transformers are imported inside them.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline.architecture import Architecture
from pipeline.check.compiled import hold_to_host, stay_on_one_core
from pipeline.check.passage import chosen_rows
from pipeline.check.sample import Sample, save_sample
from pipeline.chips import Chip
from pipeline.graph.decoder import part_graphs
from pipeline.graph.ir import Graph
from pipeline.graph.parts import Part
from pipeline.mnn.model import Model, Tensors
from pipeline.mnn.runtime import tokenize_passage
from pipeline.qnn.compile import Compilation
from pipeline.qnn.compiler import Compiler, Target
from pipeline.settings import Settings

BINARY, SAMPLE = "graph.bin", "sample.npz"


@dataclass(frozen=True)
class PartSpec:
    """All that a part's graphs are made from."""

    arch: Architecture
    part: Part
    tensors: Tensors
    settings: Settings

    @classmethod
    def of(cls, model: Model, part: Part, settings: Settings) -> "PartSpec":
        return cls(model.arch, part, model.tensors.of(part), settings)

    def graphs(self) -> list[Graph]:
        from pipeline.schemes.fp16 import quantize

        return part_graphs(self.arch, self.part, quantize(self.tensors), self.settings)

    def compilation(self, compiler: Compiler, work: Path) -> Compilation:
        return Compilation(compiler, self.graphs(), work, self.part.label)

    def target(self, chip: Chip) -> Target:
        return Target(chip, self.settings.share_weights)


def compile_part(spec: PartSpec, chips: Sequence[Chip], compiler: Compiler, out: Path, work: Path) -> Any:
    """Quantize once, then compile for each chip, into a folder of the chip's name."""
    compilation, results = spec.compilation(compiler, work), {}
    for chip in chips:
        (out / chip.name).mkdir()
        results[chip.name] = asdict(compilation.write(spec.target(chip), out / chip.name / BINARY))
    return results


def check_on_host(model: Model, settings: Settings, out: Path, work: Path) -> dict[str, Any]:
    """The host half of the check. Leaves the sample that the emulator repeats."""
    from pipeline.check.host import HostCheck

    check = HostCheck(model, settings, tokenize_passage(model, work))
    figures = check.run()
    save_sample(check.sample, out / SAMPLE)
    return figures


def check_against_mnn(model: Model, out: Path, work: Path) -> dict[str, Any]:
    """The reference, held to MNN's own CPU runtime."""
    from pipeline.check.reader import hold_to_mnn

    return hold_to_mnn(model, tokenize_passage(model, work), work)


def check_compiled(
    spec: PartSpec, chip: Chip, compiler: Compiler, sample: Sample, out: Path, work: Path
) -> dict[str, Any]:
    """One layer, compiled once for one chip, on the emulator at every chunk size."""
    from pipeline.check.interpreter import interpret

    stay_on_one_core()
    compilation = spec.compilation(compiler, work)
    context = compilation.runnable(spec.target(chip), work / BINARY)
    counts, errors = {}, {}
    for rows, graph in zip(spec.settings.chunks, compilation.graphs, strict=True):
        feeds, tokens = sample[rows], chosen_rows(spec.arch, rows)
        found, expected = context.run(graph.name, feeds), interpret(graph, feeds).outputs
        counts[str(rows)] = len(tokens)
        errors[str(rows)] = hold_to_host(spec.part, chip, feeds, found, expected, tokens)
    return {"tokens_by_chunk": counts, "error_by_chunk": errors}

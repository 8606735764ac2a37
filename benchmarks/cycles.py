"""Qualcomm's estimated cycles for whole prompts: every layout and scheme, against two baselines.

A Qwen3 shape is cut to two layers, whose first whole layer stands for all that were cut. Its random
weights have no outliers. SmolLM2 is trained, and is estimated whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import executorch, models
from benchmarks.stock import StockDecoder, stock_graphs
from pipeline.architecture import Architecture
from pipeline.build.calibrate import CALIBRATION_RESULT, calibration_job, read_text
from pipeline.build.cycles import PROMPTS, cycles_job
from pipeline.graph.ir import Graph
from pipeline.jobs.cache import Cache
from pipeline.jobs.runner import Runner
from pipeline.jobs.workers import Workers
from pipeline.layouts.calibrated import calibrated_spec
from pipeline.layouts.choose import plan_spec
from pipeline.qnn.compiler import embedded_libraries, find_compiler
from pipeline.qnn.estimate import Estimate, estimate
from pipeline.recipe import Origin
from pipeline.settings import DROPIN, FP16, HANDOFF, INT16, LAYOUTS, SCHEMES, STANDALONE, Settings
from pipeline.source.locate import locate
from pipeline.spec import CpuModel, PackSpec, Part
from pipeline.wording import format_size

LAYERS = 2
# For each of PROMPTS, what a manifest records.
Prompts = list[dict[str, int]]


def compare(name: str, kept: Path) -> Iterator[tuple[str, str]]:
    shape = models.SHAPES.get(name)
    source = locate(Origin(path=models.download(name, kept, LAYERS if shape else None)), print)
    cpu, found = CpuModel(source.folder, source.files), dict[str, Prompts]()
    with Cache().in_use() as cache:
        for layout, scheme in product(LAYOUTS, SCHEMES):
            spec = plan_spec(cpu, Settings.of({"layout": layout, "scheme": scheme}))
            found[f"{layout} {scheme}"] = of_pack(spec, shape.layers - LAYERS if shape else 0, Runner(cache))
    spec = plan_spec(cpu, Settings())
    arch, (_, factor) = shape or spec.model.arch, spec.parts[-1].abridged()
    found["stock MNN"] = _of_baseline(arch, (_stock, spec.parts[0], 0), (_stock, spec.parts[-1], -1), 1)
    short = replace(arch, vocabulary=round(arch.vocabulary / factor))
    found["ExecuTorch's style"] = _of_baseline(
        arch, (executorch.layer_graph, arch), (executorch.head_graph, short), factor
    )
    for label, prompts in found.items():
        cycles = " and ".join(f"{prompt['cycles'] / 1e6:,.0f} M" for prompt in prompts)
        spill, uncosted = format_size(prompts[-1]["spill_bytes"]), prompts[-1]["uncosted_ops"]
        yield f"cycles, {label}", f"{cycles} for 512 and 2,000 tokens, spill {spill}, {uncosted} ops uncosted"
    for ours, theirs in (
        (f"{STANDALONE} {FP16}", "stock MNN"),
        (f"{HANDOFF} {INT16}", f"{STANDALONE} {FP16}"),
        (f"{HANDOFF} {INT16}", "ExecuTorch's style"),
        (f"{DROPIN} {INT16}", f"{DROPIN} {FP16}"),
    ):
        ratios = (b["cycles"] / a["cycles"] for a, b in zip(found[ours], found[theirs], strict=True))
        yield f"{ours} against {theirs}", " and ".join(f"{ratio:.2f}x" for ratio in ratios) + " fewer"


def of_pack(spec: PackSpec, cut_layers: int, runner: Runner) -> Prompts:
    """By the jobs that a build runs."""
    if spec.scheme.calibrates:
        path = (
            runner.run(calibration_job(spec, read_text(None), 0), announce=_quiet).folder / CALIBRATION_RESULT
        )
        spec = calibrated_spec(spec, path.read_bytes(), str(path))
    whole_layer = spec.parts[spec.settings.layout == DROPIN]
    return runner.run(
        cycles_job(replace(spec, parts=spec.parts + (whole_layer,) * cut_layers), find_compiler()),
        announce=_quiet,
    )


def _quiet() -> None:
    """In place of the progress lines."""


def _stock(part: Part, number: int) -> Graph:
    return part.scheme.encode(stock_graphs(part, StockDecoder)).graphs[number]


def _estimate(build: Callable[..., Graph], *args: Any) -> Estimate:
    return estimate(embedded_libraries(), build(*args))


def _of_baseline(arch: Architecture, layer: tuple[Any, ...], head: tuple[Any, ...], heads: float) -> Prompts:
    """Chunks of 128 tokens: every layer with the whole history, and lm_head on one row."""
    found = [Workers().run("Estimating", _estimate, *job) for job in (layer, head)]
    used = list(zip(found, (arch.layers, heads), strict=True))
    return [
        {
            "cycles": round(chunks * sum(each.cycles * times for each, times in used)),
            "uncosted_ops": round(chunks * sum(len(each.uncosted) * times for each, times in used)),
            "spill_bytes": max(each.spill_bytes for each in found),
        }
        for chunks in (-(-tokens // executorch.ROWS) for tokens in PROMPTS)
    ]

"""Choose the stretches of a dropin pack that the emulator runs, and their inputs.

The emulator is the check's longest job. So this quick run of the NPU branches alone goes ahead of it, and it
need not wait for the comparison with MNN.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from pipeline.check import verdict
from pipeline.check.emulator import Sample, sample_name, save_sample
from pipeline.check.measures import rounded
from pipeline.check.passage import chosen_rows
from pipeline.graph.interpreter import interpret
from pipeline.graph.ir import Graph
from pipeline.mnn.branches import Simulation, engine_feeds
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.program import Program
from pipeline.mnn.schema import OpType
from pipeline.mnn.simulate import Call, DriverFault, Feeds, call_plugin
from pipeline.settings import Limits
from pipeline.spec import PackSpec, Part


def write_samples(
    spec: PackSpec, driver: Driver, limits: Limits, prompt: list[int], out: Path, work: Path
) -> list[Part]:
    """The parts to emulate, for each of which it leaves a sample in `out`."""
    program, peaks, first_calls = Program.read(driver.content), dict[Part, float](), dict[Part, Call]()

    def run_plugin(plugin: Plugin, calls: list[Call]) -> list[Feeds]:
        part, runs = spec.part_at(plugin.path), []

        def execute(graph: Graph, call: Call) -> Feeds:
            runs.append(interpret(graph, call.feeds))
            return runs[-1].outputs

        outputs = call_plugin(plugin, part.encode().graphs, calls, execute)
        peaks[part] = rounded(verdict.require_headroom(part.label, [run.peaks for run in runs], limits))
        first_calls[part] = calls[0]
        return outputs

    stretches = [node.outputs[0] for node in program.main.nodes if node.kind == OpType.IF]
    try:
        feeds = engine_feeds(spec.configs, spec.model.embed(prompt))
        Simulation(program, spec.configs.path("llm_weight"), work).drive([feeds], run_plugin, stretches)
        if len(peaks) != len(spec.parts):
            raise DriverFault(f"it does not send a prompt of {len(prompt)} tokens to every binary")
    except DriverFault as fault:
        raise verdict.driver_fault(fault) from None
    parts = list(_to_emulate(peaks))
    for part in parts:
        save_sample(_sample(part, first_calls[part]), out / sample_name(part))
    return parts


def _sample(part: Part, call: Call) -> Sample:
    """A call's tokens, repeated to fill each graph's chunk.

    Rows that are not chosen are zeros, which the emulator multiplies in 60% of the time.
    """
    sample = Sample()
    for graph in part.graphs:
        rows, tokens = np.arange(graph.rows), chosen_rows(part.weights, graph.rows)
        kept = np.isin(rows, tokens)[:, None]
        feeds = {name: values[rows % max(call.count, 1)] * kept for name, values in call.feeds.items()}
        sample[graph.name] = feeds, tokens
    return sample


def _to_emulate(peaks: Mapping[Part, float]) -> Iterator[Part]:
    """The part with the least headroom, and the cheapest others that add an op at a shape of its own."""
    shapes = {
        part: {(op.kind, *(t.shape for t in op.inputs)) for op in part.describe()[0].ops} for part in peaks
    }
    chosen = max(peaks, key=peaks.__getitem__)
    unseen = set().union(*shapes.values())
    while True:
        yield chosen
        if not (unseen := unseen - shapes[chosen]):
            return
        chosen = max(peaks, key=lambda part: (len(shapes[part] & unseen) / part.weights, peaks[part]))

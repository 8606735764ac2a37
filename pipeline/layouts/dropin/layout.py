"""A dropin pack's parts, one for each stretch, and its driver and config."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from pipeline.graph.ir import Array, Graph
from pipeline.layouts.dropin.cut import Cut, Stretch
from pipeline.layouts.dropin.driver import fewest_rows, write_driver
from pipeline.layouts.dropin.model import LOGITS, read_cut_model
from pipeline.layouts.dropin.steps import TokenStep, build_graph, residual_of
from pipeline.mnn.branches import Simulation, engine_feeds
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.program import Program, new_node
from pipeline.mnn.schema import OpType
from pipeline.mnn.simulate import Call, Feeds, RunPlugin
from pipeline.schemes.scheme import Scheme
from pipeline.settings import DROPIN, Settings
from pipeline.spec import CpuModel, GraphSpec, Layout, PackSpec, Part

# A driven prompt gives logits for this many of its last tokens.
LOGIT_ROWS = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class StretchPart(Part):
    """`inputs` and `outputs` give each tensor's width, and `known_as` each output's name in the CPU model."""

    steps: tuple[TokenStep, ...]
    inputs: dict[str, int]
    outputs: dict[str, int]
    known_as: dict[str, str]

    @property
    def weights(self) -> int:
        return sum(step.size for step in self.steps)

    def describe(self) -> list[Graph]:
        return [build_graph(g.name, g.rows, self.steps, self.inputs, self.outputs) for g in self.graphs]

    def by_token(
        self, graph: Graph, feeds: Mapping[str, Array], outputs: Mapping[str, Array]
    ) -> Iterator[tuple[str, Array, Array | None]]:
        for name in self.outputs:
            before = residual_of(self.steps, name)
            yield self.known_as[name], outputs[name], feeds[before] if before else None

    @cached_property
    def _digests(self) -> list[str]:
        return [step.digest() for step in self.steps]

    def key(self) -> object:
        return self.graphs, self.scheme, self.inputs, self.outputs, self._digests

    def loaded(self) -> Self:
        return replace(self, steps=tuple(step.loaded() for step in self.steps))


def _part(cut: Cut, stretch: Stretch, index: int, settings: Settings, scheme: Scheme) -> StretchPart:
    """Its tensors get names that the compiler accepts."""
    inputs = {name: f"in{number}" for number, name in enumerate(stretch.feeds)}
    outputs = {name: f"out{number}" for number, name in enumerate(stretch.produced)}
    names = {step.output: f"t{number}" for step, number in zip(stretch.steps, count())} | inputs | outputs
    return StretchPart(
        index=index,
        label=f"stretch {index}",
        graphs=tuple(GraphSpec(f"part{index}_s{rows}", rows) for rows in settings.chunks),
        scheme=scheme,
        steps=tuple(
            replace(step, inputs=tuple(names[name] for name in step.inputs), output=names[step.output])
            for step in stretch.steps
        ),
        inputs={new: cut.rows[old].width for old, new in inputs.items()},
        outputs={new: cut.rows[old].width for old, new in outputs.items()},
        known_as={new: old for old, new in outputs.items()},
    )


@dataclass(frozen=True)
class DropinLayout(Layout):
    """The NPU has a prompt's projections. The CPU has attention, lm_head and every reply."""

    def plan(
        self, cpu: CpuModel, settings: Settings, scheme: Scheme, shipped: Driver | None = None
    ) -> PackSpec:
        model = read_cut_model(cpu.folder)
        parts = [
            _part(model.cut, each, index, settings, scheme) for index, each in enumerate(model.cut.stretches)
        ]
        return PackSpec(cpu, model.configs, settings, self, scheme, tuple(parts), model)

    def settings_of(self, driver: Driver) -> dict[str, Any] | None:
        if not driver.net.of_kind(OpType.IF):
            return None
        return {"chunks": sorted({dims[0] for dims in driver.plugins[0].input_dims})}

    def config(self, spec: PackSpec) -> dict[str, Any]:
        """With `chunk_limits`, MNN would pad replies and send them to the NPU."""
        return {"chunk_limits": None, "npupack_layout": DROPIN}

    def record(self, spec: PackSpec) -> dict[str, Any]:
        model = spec.model
        return {
            "npu": {
                "layers": model.layers,
                "weight_share": int(model.share * 1000) / 1000,
                "calls_per_chunk": len(spec.parts),
                "fewest_tokens": fewest_rows(spec.settings.chunks),
            }
        }

    def driver(self, spec: PackSpec, orders: Sequence[Sequence[str]]) -> bytes:
        plugins = []
        for part, order in zip(spec.parts, orders, strict=True):
            plugin = Plugin.calling(
                part.path, sorted(part.describe(), key=lambda graph: order.index(graph.name))
            )
            inputs, outputs = ([f"npu/{name}" for name in side] for side in (plugin.inputs, plugin.outputs))
            node = new_node(OpType.PLUGIN, inputs, outputs, plugin.parameters())
            plugins.append(replace(node, name=f"npu_part{part.index}"))
        return write_driver(spec.model.cut, spec.settings.chunks, plugins)

    def chunks(self, spec: PackSpec, tokens: int) -> list[tuple[int, int]]:
        """All of one size: a smaller one is used only for a prompt that fits it whole."""
        sizes = spec.settings.chunks
        rows = min((size for size in sizes if size >= tokens), default=sizes[0])
        return [(min(rows, tokens - first), rows) for first in range(0, tokens, rows)]

    def drive(self, spec: PackSpec, driver: Driver, calls: list[Call], run_plugin: RunPlugin) -> list[Feeds]:
        """Attention needs a prompt whole, so consecutive calls are joined, and answered as one."""
        prompts: list[list[Call]] = []
        for call in calls:
            if not prompts or call.position != prompts[-1][-1].position + prompts[-1][-1].count:
                prompts.append([])
            prompts[-1].append(call)
        feeds = []
        for own in prompts:
            embeddings = np.vstack([call.feeds["input_ids"][: call.count, 0] for call in own])
            feeds.append(
                engine_feeds(spec.configs, embeddings, own[0].position, min(LOGIT_ROWS, len(embeddings)))
            )
        with TemporaryDirectory() as work:
            simulation = Simulation(Program.read(driver.content), spec.configs.path("llm_weight"), Path(work))
            return simulation.drive(feeds, run_plugin, [LOGITS])


DROPIN_LAYOUT = DropinLayout(
    (
        "The layers' projections, with the norms and activations between them, are rewritten as fixed-shape "
        "graphs, and compiled into QNN context binaries for one chip at a time.",
        "The MNN model's graph is rearranged to call those binaries for a prompt, and its own ops otherwise.",
    )
)

"""The host's check of a dropin pack: its driver against MNN's own CPU, a stretch at a time.

Three runs go side by side. In the first, the NPU branch reads a prompt and the CPU branch the reply.
In the second, the CPU branch reads both, which bounds the loss from the scheme. In the third, MNN runs the
CPU branch with the pack's integers on the first run's input, which gates tightly and finds the wrong stretch.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check import measures, verdict
from pipeline.check.integers import count_integers
from pipeline.check.measures import relative_error, rounded
from pipeline.check.passage import Passage
from pipeline.check.selftest import save_answer
from pipeline.check.side_by_side import both_logits, followed_by, tokens_of
from pipeline.graph.interpreter import interpret
from pipeline.graph.ir import Array, Graph, PerAxis
from pipeline.layouts.dropin.cut import MEASURING
from pipeline.layouts.dropin.steps import residual_of
from pipeline.mnn.branches import Simulation, is_true
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.program import Body, Node, Program, unfused
from pipeline.mnn.records import Records
from pipeline.mnn.rewrite import with_integers
from pipeline.mnn.schema import OpType
from pipeline.mnn.simulate import Call, DriverFault, Feeds, call_plugin
from pipeline.mnn.wheel import Section, Value
from pipeline.schemes.scheme import Encoded
from pipeline.settings import Limits
from pipeline.spec import PackSpec, Part

# The pack's own logits are compared for this many of the prompt's last tokens.
PROMPT_ROWS = 64
# npupack's decoding of each matrix against MNN's, on a few tokens: two float32 runs of the same weights.
READER_TOKENS, READER_LIMIT = 4, 0.002


class StretchCheck:
    """`run` raises at the first fault."""

    def __init__(self, spec: PackSpec, driver: Driver, limits: Limits, passage: Passage, work: Path) -> None:
        self.spec, self.limits, self.passage, self.work = spec, limits, passage, work
        self.weights, self.program = spec.configs.path("llm_weight"), Program.read(driver.content)
        self.simulation = Simulation(self.program, self.weights, work)
        # The reply's last token is never read.
        self.prompt, self.count = passage.prompt, passage.prompt + passage.reply - 1
        self.layers: list[dict[str, Any]] = []
        self.shapes: set[object] = set()
        self.worst_by_position, self.drift_by_position = np.zeros((2, self.prompt))
        self.reader_error = 0.0

    def run(self, out: Path) -> dict[str, Any]:
        """The figures by stretch, by position, for the logits and the reply. Leaves its answer in `out`."""
        own = min(PROMPT_ROWS, self.prompt)
        try:
            found, alone = both_logits(
                self.spec,
                self.simulation,
                self.passage.tokens[: self.count],
                own + self.passage.reply - 1,
                self._run_if,
            )
            if len(self.layers) != len(self.spec.parts):
                raise DriverFault("its logits do not depend on every binary")
        except DriverFault as fault:
            raise verdict.driver_fault(fault) from None
        measures.require_alive(alone, self.spec.configs.folder)
        kl, top1 = (
            measures.kl_divergence(found[:own], alone[:own]),
            measures.top1_agreement(found[:own], alone[:own]),
        )
        positions = np.arange(self.prompt)
        # lm_head is the CPU model's own, so it has no error of its own.
        verdict.require_logits(np.zeros(own), positions[-own:], float(kl.mean()), top1, self.limits)
        save_answer(out, self.passage.tokens[: self.prompt], found[own - 1])
        return {
            "layers": self.layers,
            "positions": {
                "position": positions.tolist(),
                "graph_error": [rounded(error) for error in self.worst_by_position],
                "drift": [rounded(error) for error in self.drift_by_position],
            },
            "logits": {
                "kl": rounded(kl.mean()),
                "top1": rounded(top1),
                "position": positions[-own:].tolist(),
                "kl_by_position": [rounded(value) for value in kl],
            },
            "reply": verdict.require_reply(found[own - 1 :], alone[own - 1 :], self.prompt, self.limits),
            "reader_error": rounded(self.reader_error),
        }

    def _run_if(self, node: Node, given: list[list[Value]]) -> list[list[Value]]:
        if not is_true(given[0][0]) or len(self.layers) == len(self.spec.parts):
            raise DriverFault(f"its op {node.name} does not send a prompt of {self.count} tokens to the NPU")
        part, (mixed, alone) = self.spec.parts[len(self.layers)], given
        encoded, (body, places) = part.encode(), self.simulation.body_of(node, then=False)
        nodes = [member for each in body.nodes if each.kind != OpType.INPUT for member in unfused(each)]
        body = replace(body, nodes=nodes)

        def feeds(values: Sequence[Value], rows: Array | slice) -> dict[str, Value]:
            return {
                n: tokens_of(values[at], self.count, rows) for n, at in zip(body.inputs, places, strict=True)
            }

        prompt, choices = slice(self.prompt), self._ways_in(encoded)
        figures, found = self._run_npu(part, encoded, node, mixed, choices)
        taps = [
            name
            for each in nodes
            if each.kind == OpType.CONVOLUTION
            for name in (*each.inputs, *each.outputs)
        ]
        cpu = Section(nodes, list(dict.fromkeys([*body.outputs, *taps])), self.weights, self.work)
        self._require_weights(encoded, nodes, cpu(feeds(mixed, slice(READER_TOKENS))))
        on_its_own = list(cpu(feeds(alone, slice(None)), body.outputs).values())
        replied = cpu(feeds(mixed, slice(self.prompt - 1, None)), body.outputs).values()
        integers = {
            name: (tensor.data, tensor.encoding.scales)
            for name, tensor in encoded.weights.items()
            if tensor.data is not None and isinstance(tensor.encoding, PerAxis)
        }
        # Any other encoding holds the CPU model's own values.
        if integers:
            del cpu
            changed = with_integers(nodes, integers, self.weights, self.work / "integers")
            cpu = Section(changed, body.outputs, self.work / "integers", self.work)
        inputs = feeds(mixed, prompt)
        expected = list(cpu(inputs, body.outputs).values())
        self._compare(
            part,
            body,
            inputs,
            choices,
            found,
            expected,
            [tokens_of(v, self.count, prompt) for v in on_its_own],
        )
        self.layers[-1] |= figures

        reply = [tokens_of(value, self.passage.reply, slice(1, None)) for value in replied]
        return [list(map(followed_by, found[0], reply)), on_its_own]

    def _ways_in(self, encoded: Encoded) -> list[Array]:
        """The prompt, then tokens of it that reach every other graph, and that need more than one chunk.

        Stretches of one shape share the ops that cut and join chunks, so the first stands for all.
        """
        chunks, graph = self.spec.settings.chunks, encoded.graphs[0]
        reached = min((size for size in chunks if size >= self.prompt), default=chunks[0])
        counts = [self.prompt, *(size for size in chunks if size != reached)]
        if (shape := tuple(tensor.shape for tensor in (*graph.inputs, *graph.outputs))) not in self.shapes:
            self.shapes.add(shape)
            counts.append(chunks[0] + chunks[0] // 2)
        return [np.resize(np.arange(self.prompt), count) for count in counts]

    def _run_npu(
        self, part: Part, encoded: Encoded, node: Node, given: Sequence[Value], ways: Sequence[Array]
    ) -> tuple[dict[str, Any], list[list[Value]]]:
        """Figures such as the highest peak, and the branch's outputs for each way in."""
        runs, called = [], set()

        def execute(graph: Graph, call: Call) -> Feeds:
            called.add(graph.name)
            runs.append(interpret(graph, call.feeds))
            return runs[-1].outputs

        def run_plugin(plugin: Plugin, calls: list[Call]) -> list[Feeds]:
            if plugin.path != part.path:
                raise DriverFault(f"it calls {plugin.path} in the place of {part.path}")
            return call_plugin(plugin, encoded.graphs, calls, execute)

        choices = [(True, [given[0], *(tokens_of(v, self.count, way) for v in given[1:])]) for way in ways]
        found = self.simulation.branches(node, choices, run_plugin)
        if len(called) != len(part.graphs):
            raise DriverFault(f"it does not call every graph of {part.path}")
        peak = verdict.require_headroom(part.label, [run.peaks for run in runs], self.limits)
        return {"peak": rounded(peak), **count_integers(encoded.graphs[0], runs)}, found

    def _require_weights(self, encoded: Encoded, nodes: Sequence[Node], taps: dict[str, Value]) -> None:
        """npupack decodes each matrix as MNN does, and the pack's integers are those of that matrix."""
        records = Records(self.weights)
        for node in (each for each in nodes if each.kind == OpType.CONVOLUTION):
            matrix, stored = records.linear(node.name, node.params), encoded.weights.get(node.name)
            x, theirs = (
                taps[side[0]].array.reshape(READER_TOKENS, -1) for side in (node.inputs, node.outputs)
            )
            ours = np.empty_like(theirs)
            for rows, values in matrix.blocks():
                ours[:, rows] = x @ values.T + (0 if matrix.bias is None else matrix.bias[rows])
                if stored and (finding := self.spec.scheme.misstored(stored, rows, values)):
                    cause = "block scales read as per-channel, or another tensor's weights"
                    raise verdict.failure(f"tensor {node.name}", finding, cause)
            error = float(
                relative_error(
                    np.maximum(ours, 0) if node.params.table(0).scalar(12, "?") else ours, theirs
                ).max()
            )
            if error > READER_LIMIT:
                finding = f"npupack's reading of it is off by {error:.2%} against MNN's own CPU runtime"
                raise verdict.failure(f"tensor {node.name}", finding, "an encoding that npupack misreads")
            self.reader_error = max(self.reader_error, error)

    def _compare(
        self,
        part: Part,
        body: Body,
        inputs: dict[str, Value],
        ways: Sequence[Array],
        found: list[list[Value]],
        expected: list[Value],
        alone: list[Value],
    ) -> None:
        stretch, read = self.spec.model.cut.stretches[part.index], self._read_outside(body)
        errors: dict[str, list[Array]] = {}
        drifts: dict[str, list[Array]] = {}
        for place, name in enumerate(body.outputs):
            earlier = inputs.get(residual_of(stretch.steps, stretch.results.get(name, "")) or "")
            for way, outputs in zip(ways, found, strict=True):
                ours, theirs = outputs[place], tokens_of(expected[place], self.prompt, way)
                if (ours.array.shape, ours.layout) != (theirs.array.shape, theirs.layout):
                    raise DriverFault(f"its two branches give {name} in different shapes")
                if name not in read:
                    continue
                before = earlier.array.reshape(self.prompt, -1)[way] if earlier else None
                error = relative_error(
                    ours.array.reshape(len(way), -1), theirs.array.reshape(len(way), -1), before
                )
                if measures.is_graph_fault(error, self.limits):
                    cause = "an op translated wrongly, two tensors swapped, or the driver's padding"
                    raise verdict.failure(
                        f"{part.label}, tensor {name}", verdict.off_by(error, way, self.limits), cause
                    )
                if outputs is found[0]:
                    kind = "hidden" if earlier else "projections"
                    sides = (side.array.reshape(self.prompt, -1) for side in (ours, alone[place]))
                    errors.setdefault(kind, []).append(error)
                    drifts.setdefault(kind, []).append(drift := relative_error(*sides))
                    verdict.require_little_drift(part.label, {name: drift.mean()}, self.limits)
        every = np.vstack([error for own in errors.values() for error in own])
        self.worst_by_position = np.maximum(self.worst_by_position, every.max(axis=0))
        self.drift_by_position = np.max([drift for own in drifts.values() for drift in own], axis=0)
        kinds = ("projections", "hidden")
        self.layers.append(
            {
                "graph_error": {kind: rounded(np.max(errors.get(kind, 0))) for kind in kinds},
                "mean_graph_error": rounded(every.mean(axis=1).max()),
                "drift": {
                    kind: rounded(max((d.mean() for d in drifts.get(kind, [])), default=0)) for kind in kinds
                },
            }
        )

    def _read_outside(self, body: Body) -> set[str]:
        """The outputs whose values are used, and not only their shapes."""
        main, read = self.program.main, set(self.program.main.outputs)
        for node in main.nodes:
            if node.kind != OpType.IF or not set(node.inputs).isdisjoint(body.outputs):
                inside = (
                    self.simulation.body_of(node, then=False)[0].nodes if node.kind == OpType.IF else [node]
                )
                read.update(name for each in inside if each.kind not in MEASURING for name in each.inputs)
        return read

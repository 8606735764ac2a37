"""The host half of the check: a pack's driver and graphs against its CPU model, a part at a time.

Three runs go side by side. The pack runs freely, fed by its own driver. The CPU model runs freely, which
bounds the loss from the scheme. The pack's weights run in float32 on the pack's own input to each layer,
which gates tightly, and finds the first layer that is wrong.
"""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check import measures, verdict
from pipeline.check.answers import handed_over, sampled_rows
from pipeline.check.emulator import Sample, sample_name, save_sample
from pipeline.check.integers import count_integers
from pipeline.check.measures import relative_error, require_alive, rounded
from pipeline.check.passage import Passage, chosen_rows, plan_steps, positions_of
from pipeline.check.reference import Branch, Reference, Trace, WeightRows
from pipeline.check.selftest import save_answer
from pipeline.graph import interface
from pipeline.graph.decoder import Role
from pipeline.graph.interpreter import Run, interpret
from pipeline.graph.ir import Array, Graph, PerTensor
from pipeline.layouts.decoder import KEYS_AND_VALUES, DecoderPart, decoder_parts
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.simulate import Call, DriverFault, Feeds, call_plugin, drive, engine_call
from pipeline.schemes.scheme import Encoded
from pipeline.settings import Limits
from pipeline.spec import PackSpec

LOGIT_ROWS = 128
# On the mask's diagonal, this makes a row attend to itself alone.
SELF_ONLY = 1000.0
PER_TOKEN = (interface.HIDDEN_IN, interface.COS, interface.SIN, interface.COS_LESS_ONE)


class HostCheck:
    """`run` raises at the first fault."""

    def __init__(self, spec: PackSpec, driver: Driver, limits: Limits, passage: Passage) -> None:
        self.spec, self.driver, self.limits, self.passage = spec, driver, limits, passage
        self.parts, self.reference, self.steps = (
            decoder_parts(spec),
            Reference(spec.model),
            plan_steps(spec.settings),
        )
        self.positions = positions_of(self.steps)
        weights = spec.model.arch.layer_weights
        self.chosen = np.concatenate([step.first + chosen_rows(weights, step.count) for step in self.steps])
        self.pack_hidden = self.cpu_hidden = spec.model.embed(passage.tokens)
        # The tokens whose logits choose the reply: the CPU reads them itself, after the pack's K and V.
        self.reply = slice(passage.prompt - 1, passage.prompt - 1 + passage.reply)
        self.reply_hidden = self.cpu_hidden[self.reply]
        self.worst_by_position, self.drift_by_position = np.zeros((2, len(self.positions)))
        self.layers: list[dict[str, Any]] = []
        self.logits: dict[str, Any] | None = None
        self.states: list[Array] = []
        self.samples: dict[Role, tuple[float, DecoderPart, Sample]] = {}

    def run(self, out: Path) -> dict[str, Any]:
        """The figures by layer, by position, for the logits and for the reply. Leaves samples in `out`."""
        calls = [engine_call(self.pack_hidden[step.tokens], step.rows, step.position) for step in self.steps]
        # The sampler's rows are asked for in one way after a whole chunk, and in another after a padded one.
        calls[0].feeds["logits_index"][:] = 0
        try:
            outputs = drive(self.driver.net, calls, self._run_plugin)
            self._require_outputs(calls, outputs)
        except DriverFault as fault:
            raise verdict.driver_fault(fault) from None
        for _, part, sample in self.samples.values():
            save_sample(sample, out / sample_name(part))
        reply, alone = np.split(
            self.reference.logits(np.vstack([self.reply_hidden, self.cpu_hidden[self.reply]])), 2
        )
        require_alive(alone, self.spec.configs.folder)
        save_answer(out, self.passage.tokens[: self.passage.prompt], reply[0], self.states)
        return {
            "layers": self.layers,
            "positions": {
                "position": self.positions.tolist(),
                "graph_error": [rounded(error) for error in self.worst_by_position],
                "drift": [rounded(error) for error in self.drift_by_position],
            },
            "logits": self.logits,
            "reply": verdict.require_reply(reply, alone, self.passage.prompt, self.limits),
            "samples": [part.index for _, part, _ in self.samples.values()],
        }

    def _run_plugin(self, plugin: Plugin, calls: list[Call]) -> list[Feeds]:
        part = self.parts[len(self.layers)]
        if plugin.path != part.path:
            raise DriverFault(f"it calls {plugin.path} in the place of {part.path}")
        check = self._check_head if part.piece.role == Role.HEAD else self._check_layer
        return check(part, part.encode(), plugin, calls)

    def _sides(self, encoded: Encoded) -> tuple[WeightRows, WeightRows]:
        """The CPU model's weights, with which the pack's are compared as they pass, and the pack's."""

        def cpu_rows(name: str, rows: slice) -> Array:
            values, stored = self.reference.download_rows(name, rows), encoded.weights.get(name)
            if stored and (finding := self.spec.scheme.misstored(stored, rows, values)):
                cause = "block scales read as per-channel, or another tensor's weights"
                raise verdict.failure(f"tensor {name}", finding, cause)
            return values

        def pack_rows(name: str, rows: slice) -> Array:
            stored = encoded.weights.get(name)
            return stored.values(rows) if stored else self.reference.download_rows(name, rows)

        return cpu_rows, pack_rows

    def _check_layer(
        self, part: DecoderPart, encoded: Encoded, plugin: Plugin, calls: list[Call]
    ) -> list[Feeds]:
        ran: list[tuple[Graph, Call, Run]] = []

        def execute(graph: Graph, call: Call) -> Feeds:
            ran.append((graph, call, interpret(graph, call.feeds)))
            return ran[-1][2].outputs

        results = call_plugin(plugin, encoded.graphs, calls, execute)
        found, (cpu_rows, pack_rows) = _trace(part, ran), self._sides(encoded)
        centre = 0 if part.piece.centre is None else part.piece.centre.ravel()
        sink = np.ravel(np.float32(part.piece.value_centre))
        found |= {name: found[name] + sink for name in ("V", "8-bit V") if name in found}
        self.states += [found["K"] + centre, found["V"]]
        cpu = self._run_cpu_model(part.index, cpu_rows)
        peak = verdict.require_headroom(part.label, [run.peaks for _, _, run in ran], self.limits)
        finished = self.chosen if "hidden" in found else self.chosen[:1]
        # Like the weights, 8-bit K and V are the scheme's loss, which the limits on drift and replies bound.
        history = [found.pop("8-bit K") + centre, found.pop("8-bit V")] if "8-bit K" in found else []
        expected = self.reference.layer(
            part.index, self.pack_hidden, self.positions, pack_rows, finished, history=history
        )
        # Both without the centre, which would hide an error in the rest of K.
        expected["K"], cpu["K"] = expected["K"] - centre, cpu["K"] - centre

        errors = self._errors(found, expected)
        if any(measures.is_graph_fault(error, self.limits) for error in errors.values()):
            raise verdict.graph_fault(
                part.label, found, expected, errors, self.positions, part.piece.arch.head_dim, self.limits
            )
        drifts = {
            name: relative_error(found[name], cpu[name]) for name in ("K", "V", "hidden") if name in found
        }
        verdict.require_little_drift(
            part.label, {name: drift.mean() for name, drift in drifts.items()}, self.limits
        )

        self.pack_hidden, self.cpu_hidden = found.get("hidden", self.pack_hidden), cpu["hidden"]
        self.worst_by_position = np.maximum(
            self.worst_by_position, np.ma.stack(list(errors.values())).max(axis=0)
        )
        self.drift_by_position = list(drifts.values())[-1]
        if peak > self.samples.get(part.piece.role, (-1,))[0]:
            self.samples[part.piece.role] = (peak, part, _sample(part, ran))
        self.layers.append(
            {
                "graph_error": {name: rounded(error.max()) for name, error in errors.items()},
                "mean_graph_error": rounded(max(error.mean() for error in errors.values())),
                "drift": {name: rounded(drift.mean()) for name, drift in drifts.items()},
                "peak": rounded(peak),
                **count_integers(encoded.graphs[0], [run for _, _, run in ran]),
            }
        )
        return results

    def _run_cpu_model(self, layer: int, weights: WeightRows) -> Trace:
        """On the passage alone, and on the reply after the pack's K and V, in one pass over the weights."""
        count, (keys, values) = (
            len(self.positions),
            (states[: self.reply.start] for states in self.states[-2:]),
        )
        hidden = np.vstack([self.cpu_hidden, self.reply_hidden])
        positions = np.concatenate([self.positions, self.positions[self.reply]])
        trace = self.reference.layer(
            layer, hidden, positions, weights, branches=[Branch(self.passage.reply, keys, values)]
        )
        self.reply_hidden = trace["hidden"][count:]
        return {name: rows[:count] for name, rows in trace.items()}

    def _errors(self, found: Trace, expected: Trace) -> dict[str, Array]:
        """By tensor and token. The hidden state's are masked at the tokens that were not chosen."""
        errors = {
            name: relative_error(found[name], expected[name])
            for name in expected
            if name in found.keys() - {"hidden"}
        }
        if "hidden" in found:
            errors["hidden"], chosen = np.ma.array(np.zeros(len(self.positions)), mask=True), self.chosen
            errors["hidden"][chosen] = relative_error(
                found["hidden"][chosen], expected["hidden"], self.pack_hidden[chosen]
            )
        return errors

    def _check_head(
        self, part: DecoderPart, encoded: Encoded, plugin: Plugin, calls: list[Call]
    ) -> list[Feeds]:
        """Its arithmetic on tokens from all over the passage, and then the driver's way into it."""
        cpu_rows, pack_rows = self._sides(encoded)
        count, (largest, *others) = len(self.positions), self.spec.settings.chunks
        sizes = [largest] * max(1, min(LOGIT_ROWS, count) // largest) + others
        spread = np.linspace(0, count - 1, sum(sizes)).round().astype(int)
        hidden, graphs = (
            self.pack_hidden[spread],
            dict(zip(self.spec.settings.chunks, encoded.graphs, strict=True)),
        )
        pieces = np.split(hidden, np.cumsum(sizes)[:-1])
        runs = [interpret(graphs[len(piece)], {interface.HIDDEN_IN: piece}) for piece in pieces]
        found = np.vstack([run.outputs.pop(interface.LOGITS)[0] for run in runs])

        cpu = self.reference.logits(self.cpu_hidden[spread], cpu_rows)
        verdict.require_headroom(part.label, [run.peaks for run in runs], self.limits)
        kl, top1 = measures.kl_divergence(found, cpu), measures.top1_agreement(found, cpu)
        del cpu
        expected = self.reference.logits(hidden, pack_rows)
        # Row by row, since the logits of a large vocabulary are large.
        errors = np.concatenate(
            [relative_error(a[None], b[None]) for a, b in zip(found, expected, strict=True)]
        )
        verdict.require_logits(errors, self.positions[spread], float(kl.mean()), top1, self.limits)
        self.logits = {
            "graph_error": rounded(errors.max()),
            "kl": rounded(kl.mean()),
            "top1": rounded(top1),
            "position": self.positions[spread].tolist(),
            "kl_by_position": [rounded(value) for value in kl],
        }

        def echo(graph: Graph, call: Call) -> Feeds:
            """Each row's input in place of its logits, which shows the rows that the driver picks."""
            logits = np.zeros(graph.outputs[0].shape, np.float32)
            width = min(logits.shape[-1], hidden.shape[-1])
            logits[0, :, :width] = call.feeds[interface.HIDDEN_IN][:, 0, :width]
            return {interface.LOGITS: logits}

        return call_plugin(plugin, encoded.graphs, calls, echo)

    def _require_outputs(self, calls: list[Call], outputs: list[Feeds]) -> None:
        """The driver's own outputs are the values that were just checked, each in its place."""
        if (
            len(self.layers) + bool(self.logits) < len(self.parts)
            or not {interface.LOGITS, KEYS_AND_VALUES} <= outputs[0].keys()
        ):
            raise DriverFault("it leaves out a part or an output")
        handed = handed_over(calls, outputs)
        for index, states in enumerate(self.states):
            if len(handed) != len(self.states) or not np.array_equal(handed[index], states):
                place, finding = (
                    f"layer {index // 2}, tensor {'KV'[index % 2]}",
                    "the CPU would be handed other values",
                )
                raise verdict.failure(
                    place, finding, f"the output {KEYS_AND_VALUES} of llm.mnn", verdict.AGAIN
                )
        for step, call, answer in zip(self.steps, calls, outputs, strict=True) if self.logits else ():
            rows, width = sampled_rows(call), min(self.spec.model.arch.vocabulary, self.pack_hidden.shape[1])
            if not np.array_equal(
                answer[interface.LOGITS][0, :rows, :width], self.pack_hidden[step.tokens][-rows:, :width]
            ):
                raise DriverFault("the sampler would read the logits of another token")


def _trace(part: DecoderPart, ran: list[tuple[Graph, Call, Run]]) -> Trace:
    """What a layer computed over all steps. Its two copies of K and V must be the same."""
    steps = []
    for graph, call, run in ran:
        step = run.taps | {name: values for name, values, _ in part.by_token(graph, call.feeds, run.outputs)}
        if (balance := part.piece.balance) and "Q" in step:
            step["Q"] = step["Q"] / balance.for_queries(balance.keys, part.piece.arch.heads).ravel()
            step["attention"] = (
                step["attention"] + balance.for_queries(balance.sink, part.piece.arch.heads).ravel()
            )
        for index, state in enumerate(t for t in graph.outputs if t.name.startswith(interface.STATE_PREFIX)):
            name, handed = "KV"[index], run.outputs[interface.NEW_KV][index, None]
            if isinstance(state.encoding, PerTensor):
                handed = state.encoding.encode(handed, state.dtype)
            if not np.array_equal(handed, run.outputs[state.name], equal_nan=True):
                finding = f"the CPU would continue from another {name} than the history holds"
                raise verdict.failure(
                    f"{part.label}, tensor {interface.NEW_KV}", finding, "the order of the outputs"
                )
        steps.append({name: values[: call.count] for name, values in step.items()})
    return {name: np.vstack([step[name] for step in steps]) for name in steps[0]}


def _sample(part: DecoderPart, ran: list[tuple[Graph, Call, Run]]) -> Sample:
    """For the emulator: each graph's last call, which has the longest history."""
    sample, first = {}, ran[0][1].feeds
    for graph, call in {graph.name: (graph, call) for graph, call, _ in ran}.values():
        feeds = {name: values.copy() for name, values in call.feeds.items()}
        rows, tokens = np.arange(len(feeds[interface.HIDDEN_IN])), chosen_rows(part.weights, call.count)
        # Zeros that attend to themselves alone stay zeros, which the emulator multiplies in 60% of the time.
        alone = np.setdiff1d(rows, tokens)
        feeds[interface.HIDDEN_IN][alone] = 0
        if len(rows) > 1:
            # Trained models put their largest values on a text's first token, which sees no history.
            alone = np.append(alone, 0)
            for name in feeds.keys() & PER_TOKEN:
                feeds[name][0] = first[name][0]
        if interface.CHUNK_MASK in feeds:
            feeds[interface.CHUNK_MASK][..., alone, alone] = SELF_ONLY
        sample[graph.name] = (feeds, tokens)
    return sample

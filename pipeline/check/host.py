"""The host half of the check: the pack's graphs against the download, a part at a time, for all chips.

Three runs go side by side. The pack runs freely. The download runs freely, which bounds the loss from
quantization. The pack's integers run in float32 on the pack's own input to each layer, which gates
tightly, and finds the first layer that is wrong.
"""

from typing import Any

import numpy as np

from pipeline.check import measures, verdict
from pipeline.check.history import History, causal_mask
from pipeline.check.interpreter import Run, interpret
from pipeline.check.measures import by_token, relative_error, rounded
from pipeline.check.passage import chosen_rows, plan_steps, positions_of
from pipeline.check.reference import Reference, Trace, WeightRows
from pipeline.check.sample import Feeds, Sample, make_sample
from pipeline.graph import decoder, interface, rotary
from pipeline.graph.decoder import Weights
from pipeline.graph.ir import Array, Graph
from pipeline.graph.parts import Part, cut
from pipeline.mnn.model import Model
from pipeline.schemes.fp16 import quantize
from pipeline.settings import Settings

LOGIT_ROWS = 128


class HostCheck:
    """`run` raises at the first fault. Afterwards `sample` is of the layer with the least headroom."""

    def __init__(self, model: Model, settings: Settings, tokens: list[int]) -> None:
        self.model, self.settings, self.reference = model, settings, Reference(model)
        self.steps = plan_steps(settings)
        self.positions = positions_of(self.steps)
        self.chosen = np.concatenate([step.first + chosen_rows(model.arch, step.rows) for step in self.steps])
        self.cos, self.sin = rotary.rotary_tables(model.frequencies, settings)
        self.pack_hidden = self.download_hidden = model.embed(np.resize(tokens, len(self.positions)).tolist())
        self.worst_by_position = np.zeros(len(self.positions))
        self.sample: Sample = {}
        self.sample_layer, self.highest_peak = 0, -1.0

    def run(self) -> dict[str, Any]:
        """The figures by layer, by position and for the logits."""
        *body, head = cut(self.model.arch)
        layers = [self._check_layer(part) for part in body]
        by_position = {
            "position": self.positions.tolist(),
            "graph_error": [rounded(error) for error in self.worst_by_position],
            "drift": [rounded(error) for error in relative_error(self.pack_hidden, self.download_hidden)],
        }
        logits = self._check_head(head)
        return {
            "layers": layers,
            "positions": by_position,
            "logits": logits,
            "sample_layer": self.sample_layer,
        }

    def _graphs(self, part: Part) -> tuple[Weights, dict[int, Graph]]:
        weights = quantize(self.model.tensors.of(part))
        graphs = decoder.part_graphs(self.model.arch, part, weights, self.settings)
        return weights, dict(zip(self.settings.chunks, graphs, strict=True))

    def _sides(self, weights: Weights) -> tuple[WeightRows, WeightRows]:
        """The download's weights, to which the pack's integers are held as they pass, and the pack's."""

        def download_rows(name: str, rows: slice) -> Array:
            values = self.reference.download_rows(name, rows)
            verdict.require_nearest(name, values, weights.linears[name], rows)
            return values

        return download_rows, lambda name, rows: weights.linears[name].dense(rows)

    def _run_pack(self, graphs: dict[int, Graph]) -> tuple[list[Feeds], list[Run]]:
        """What each step was fed, and what it computed."""
        history = History([interface.state_shape(self.model.arch, self.settings.history)] * 2)
        fed, runs = [], []
        for step in self.steps:
            feeds = {
                interface.HIDDEN_IN: self.pack_hidden[step.tokens, None],
                interface.COS: self.cos[self.positions[step.tokens]],
                interface.SIN: self.sin[self.positions[step.tokens]],
                interface.CHUNK_MASK: causal_mask(step.rows, interface.MASK_FLOOR),
                **{name: values.copy() for name, values in history.feeds().items()},
            }
            runs.append(interpret(graphs[step.rows], feeds))
            history.append(runs[-1].outputs, step.position, step.rows)
            fed.append(feeds)
        return fed, runs

    def _errors(self, found: Trace, expected: Trace) -> dict[str, Array]:
        """By tensor and token. The hidden state's are masked at the tokens that were not chosen."""
        errors = {name: relative_error(found[name], expected[name]) for name in expected if name != "hidden"}
        hidden, chosen = np.ma.array(np.zeros(len(self.positions)), mask=True), self.chosen
        hidden[chosen] = relative_error(found["hidden"][chosen], expected["hidden"], self.pack_hidden[chosen])
        return errors | {"hidden": hidden}

    def _check_layer(self, part: Part) -> dict[str, Any]:
        weights, graphs = self._graphs(part)
        download_rows, pack_rows = self._sides(weights)
        download = self.reference.layer(part.index, self.download_hidden, self.positions, download_rows)
        fed, runs = self._run_pack(graphs)
        peak = verdict.require_headroom(part.label, [run.peaks for run in runs])
        found = _trace(part, runs)
        expected = self.reference.layer(part.index, self.pack_hidden, self.positions, pack_rows, self.chosen)
        errors = self._errors(found, expected)
        worst = np.ma.stack(list(errors.values())).max(axis=0)
        if any(map(measures.is_graph_fault, errors.values())):
            raise verdict.graph_fault(
                part.label, found, expected, errors, self.positions, self.model.arch.head_dim
            )
        drift = {
            name: float(relative_error(found[name], download[name]).mean()) for name in ("K", "V", "hidden")
        }
        verdict.require_little_drift(part.label, drift)

        self.pack_hidden, self.download_hidden = found["hidden"], download["hidden"]
        self.worst_by_position = np.maximum(self.worst_by_position, worst)
        if peak > self.highest_peak:
            self.sample = make_sample(self.model.arch, fed)
            self.sample_layer, self.highest_peak = part.index, peak
        return {
            "graph_error": {name: rounded(error.max()) for name, error in errors.items()},
            "mean_graph_error": rounded(max(error.mean() for error in errors.values())),
            "drift": {name: rounded(value) for name, value in drift.items()},
            "peak": rounded(peak),
        }

    def _check_head(self, part: Part) -> dict[str, Any]:
        weights, graphs = self._graphs(part)
        download_rows, pack_rows = self._sides(weights)
        count = len(self.positions)
        largest, *others = self.settings.chunks
        sizes = [largest] * max(1, min(LOGIT_ROWS, count) // largest) + others
        spread = np.linspace(0, count - 1, sum(sizes)).round().astype(int)
        hidden = self.pack_hidden[spread]
        pieces = np.split(hidden, np.cumsum(sizes)[:-1])
        runs = [interpret(graphs[len(piece)], {interface.HIDDEN_IN: piece}) for piece in pieces]
        found = np.vstack([run.outputs.pop(interface.LOGITS)[0] for run in runs])

        download = self.reference.logits(self.download_hidden[spread], download_rows)
        verdict.require_headroom(part.label, [run.peaks for run in runs])
        kl, top1 = measures.kl_divergence(found, download), measures.top1_agreement(found, download)
        del download
        expected = self.reference.logits(hidden, pack_rows)
        # Row by row, since the logits of a large vocabulary are large.
        errors = np.concatenate(
            [relative_error(a[None], b[None]) for a, b in zip(found, expected, strict=True)]
        )
        verdict.require_logits(errors, self.positions[spread], float(kl.mean()), top1)
        return {
            "graph_error": rounded(errors.max()),
            "kl": rounded(kl.mean()),
            "top1": rounded(top1),
            "position": self.positions[spread].tolist(),
            "kl_by_position": [rounded(value) for value in kl],
        }


def _trace(part: Part, runs: list[Run]) -> Trace:
    """What a layer computed over all steps. Its two copies of K and V must be the same."""
    found = {name: np.vstack([run.taps[name] for run in runs]) for name in ("Q", "attention")}
    found["hidden"] = np.vstack([by_token(run.outputs[interface.HIDDEN_OUT]) for run in runs])
    for index, name in enumerate("KV"):
        found[name] = np.vstack([by_token(run.outputs[interface.STATE_OUT.format(index)]) for run in runs])
        handed = np.vstack([by_token(run.outputs[interface.NEW_KV][index, None]) for run in runs])
        if not np.array_equal(handed, found[name]):
            finding = f"the CPU would continue from another {name} than the history holds"
            raise verdict.failure(
                f"{part.label}, tensor {interface.NEW_KV}", finding, "the order of the outputs"
            )
    return found

"""The host half of the check: the pack's graphs against the download, a part at a time, for all chips.

Three runs go side by side. The pack runs freely. The download runs freely, which bounds the loss from
quantization. The pack's integers run in float32 on the pack's own input to each layer, which gates
tightly, and finds the first layer that is wrong.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline import architecture as names
from pipeline.check import measures, verdict
from pipeline.check.compiled import Sample
from pipeline.check.history import History, causal_mask
from pipeline.check.interpreter import Run, interpret
from pipeline.check.measures import by_token, relative_error, rounded
from pipeline.check.passage import plan_steps, positions_of
from pipeline.check.reference import Reference, Trace
from pipeline.export.quantize import quantize
from pipeline.graph import decoder, interface, rotary
from pipeline.graph.decoder import Linear, Weights
from pipeline.graph.ir import Array
from pipeline.graph.parts import Part, cut
from pipeline.settings import Settings
from pipeline.source.model import Model

LOGIT_ROWS = 256
LOSSY = "Per-channel 8-bit weights do not suit this download. Try another export of the model."


class HostCheck:
    """`run` raises at the first fault. Afterwards `sample` is of the layer with the least headroom."""

    def __init__(self, model: Model, settings: Settings, tokens: list[int]) -> None:
        self.model, self.settings, self.reference = model, settings, Reference(model)
        self.steps = plan_steps(settings)
        self.positions = positions_of(self.steps)
        self.cos, self.sin = rotary.rotary_tables(model.frequencies, settings)
        self.pack_hidden = self.download_hidden = model.embed(np.resize(tokens, len(self.positions)).tolist())
        self.layers: list[dict[str, Any]] = []
        self.worst_by_position = np.zeros(len(self.positions))
        self.sample, self.sample_layer = Sample({}, {}), 0
        self.highest_peak = -1.0

    def run(self) -> dict[str, Any]:
        """The figures by layer, by position and for the logits."""
        *body, head = cut(self.model.arch)
        for part in body:
            self._check_layers(part)
        by_position = {
            "position": self.positions.tolist(),
            "graph_error": [rounded(error) for error in self.worst_by_position],
            "drift": [rounded(error) for error in relative_error(self.pack_hidden, self.download_hidden)],
        }
        return {"layers": self.layers, "positions": by_position, "logits": self._check_head(head)}

    def _feeds(self, hidden: Array, step_index: int) -> dict[str, Array]:
        step = self.steps[step_index]
        return {
            interface.HIDDEN_IN: hidden[step.tokens, None],
            interface.COS: self.cos[self.positions[step.tokens]],
            interface.SIN: self.sin[self.positions[step.tokens]],
            interface.CHUNK_MASK: causal_mask(step.rows, interface.MASK_FLOOR),
        }

    def _check_layers(self, part: Part) -> None:
        assert part.layers is not None
        arch = self.model.arch
        weights = quantize(self.model.tensors.select(part.layers))
        graphs = dict(
            zip(self.settings.chunks, decoder.part_graphs(arch, part, weights, self.settings), strict=True)
        )
        history = History([interface.state_shape(arch, self.settings.history)] * (2 * len(part.layers)))
        runs = []
        for index, step in enumerate(self.steps):
            runs.append(interpret(graphs[step.rows], self._feeds(self.pack_hidden, index) | history.feeds()))
            history.append(runs[-1].outputs, step.position, step.rows)
        self.pack_hidden = np.vstack([by_token(run.outputs[interface.HIDDEN_OUT]) for run in runs])

        for place, layer in enumerate(part.layers):
            before, found = _trace(runs, layer, place)
            if layer == part.layers[-1]:
                found["hidden"] = self.pack_hidden
            peaks = _peaks(runs, ("in_", f"layer{layer}_") if place == 0 else (f"layer{layer}_",))
            self._check_layer(layer, weights, before, found, peaks)
            for run in runs:
                for index in (2 * place, 2 * place + 1):
                    handed, kept = (
                        run.outputs[interface.NEW_KV][index],
                        run.outputs[interface.STATE_OUT.format(index)][0],
                    )
                    if not np.array_equal(handed, kept):
                        finding = "what the CPU would continue from is not what the history holds"
                        raise verdict.failure(
                            f"layer {layer}, tensor {interface.NEW_KV}", finding, "the order of the outputs"
                        )
            if max(peaks.values()) > self.highest_peak:
                self.highest_peak = max(peaks.values())
                self.sample, self.sample_layer = self._sample(before, found), layer

    def _check_layer(
        self, layer: int, weights: Weights, before: Array, found: Trace, peaks: dict[str, float]
    ) -> None:
        def download_weight(name: str) -> Array:
            dense = self.model.tensors.linears[name].dense()
            _require_nearest(name, dense, weights.linears[name], slice(None))
            return dense

        download = self.reference.layer(layer, self.download_hidden, self.positions, download_weight)
        self.download_hidden = download["hidden"]
        verdict.require_headroom(f"layer {layer}", peaks)

        expected = self.reference.layer(
            layer, before, self.positions, lambda name: _dense(weights.linears[name], slice(None))
        )
        errors = {
            name: relative_error(found[name], expected[name], before if name == "hidden" else None)
            for name in expected
        }
        worst = np.max(list(errors.values()), axis=0)
        if worst.max() > measures.GRAPH_LIMIT:
            raise verdict.graph_fault(
                layer, found, expected, errors, self.positions, self.model.arch.head_dim
            )
        self.worst_by_position = np.maximum(self.worst_by_position, worst)

        drift = {
            name: float(relative_error(found[name], download[name]).mean()) for name in ("K", "V", "hidden")
        }
        for name, value in drift.items():
            if value > measures.DRIFT_LIMIT:
                finding = f"the pack has drifted {value:.0%} from the download (the limit is {measures.DRIFT_LIMIT:.0%})"
                raise verdict.failure(
                    f"layer {layer}, tensor {name}", finding, "outliers in the weights' rows", LOSSY
                )
        self.layers.append(
            {
                "graph_error": {name: rounded(error.max()) for name, error in errors.items()},
                "drift": {name: rounded(value) for name, value in drift.items()},
                "peak": rounded(max(peaks.values())),
            }
        )

    def _sample(self, before: Array, found: Trace) -> Sample:
        """The last step of each size, which has the longest history."""
        arch = self.model.arch
        history = History([interface.state_shape(arch, self.settings.history)] * 2)
        feeds, outputs = {}, {}
        for index, step in enumerate(self.steps):
            feeds[step.rows] = self._feeds(before, index) | {
                name: v.copy() for name, v in history.feeds().items()
            }
            k, v = (
                found[n][step.tokens].reshape(1, step.rows, arch.kv_heads, -1).transpose(0, 2, 1, 3)
                for n in "KV"
            )
            states = {interface.STATE_OUT.format(0): k, interface.STATE_OUT.format(1): v}
            hidden = found["hidden"][step.tokens, None]
            outputs[step.rows] = {**states, interface.NEW_KV: np.vstack([k, v]), interface.HIDDEN_OUT: hidden}
            history.append(states, step.position, step.rows)
        return Sample(feeds, outputs)

    def _check_head(self, part: Part) -> dict[str, Any]:
        weights = quantize(self.model.tensors.select(None))
        head, count = weights.linears[names.HEAD], len(self.positions)
        largest, *others = self.settings.chunks
        sizes = [largest] * max(1, min(LOGIT_ROWS, count) // largest) + others
        chosen = np.linspace(0, count - 1, sum(sizes)).round().astype(int)
        graphs = dict(
            zip(
                self.settings.chunks,
                decoder.part_graphs(self.model.arch, part, weights, self.settings),
                strict=True,
            )
        )
        hidden = self.pack_hidden[chosen]
        pieces = np.split(hidden, np.cumsum(sizes)[:-1])
        runs = [interpret(graphs[len(piece)], {interface.HIDDEN_IN: piece}) for piece in pieces]
        found = np.vstack([run.outputs.pop(interface.LOGITS)[0] for run in runs])

        def download_blocks() -> Iterator[Array]:
            for rows, values in self.model.tensors.linears[names.HEAD].blocks(1 << 22):
                _require_nearest(names.HEAD, values, head, rows)
                yield values

        download = self.reference.logits(self.download_hidden[chosen], download_blocks())
        verdict.require_headroom(names.HEAD, _peaks(runs, ("",)))
        kl, top1 = measures.kl_divergence(found, download), measures.top1_agreement(found, download)
        blocks = (_dense(head, slice(start, start + 2048)) for start in range(0, len(head.scales), 2048))
        error = float(relative_error(found, self.reference.logits(hidden, blocks)).max())
        place = "lm_head, tensor logits"
        if error > measures.GRAPH_LIMIT:
            finding = f"the pack is off by {error:.1%} against the same integers in float32"
            raise verdict.failure(place, finding, "the final norm or the head's weights")
        if kl.mean() > measures.KL_LIMIT or top1 < measures.TOP1_LIMIT:
            finding = (
                f"against the download, the KL divergence is {kl.mean():.2g} (at most {measures.KL_LIMIT}) "
                f"and top-1 agreement is {top1:.0%} (at least {measures.TOP1_LIMIT:.0%})"
            )
            raise verdict.failure(place, finding, "outliers in the weights' rows", LOSSY)
        return {
            "graph_error": rounded(error),
            "kl": rounded(kl.mean()),
            "top1": rounded(top1),
            "position": self.positions[chosen].tolist(),
            "kl_by_position": [rounded(value) for value in kl],
        }


def _trace(runs: list[Run], layer: int, place: int) -> tuple[Array, Trace]:
    """A layer's input, and what it computed, over all steps. `place` is the layer's number in its part."""
    found = {
        name: np.vstack([run.taps[f"layer{layer}.{name}"] for run in runs])
        for name in ("input", "Q", "attention", "hidden")
    }
    for index, name in enumerate("KV", 2 * place):
        found[name] = np.vstack([by_token(run.outputs[interface.STATE_OUT.format(index)]) for run in runs])
    return found.pop("input"), found


def _peaks(runs: list[Run], scopes: tuple[str, ...]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for run in runs:
        for name, peak in run.peaks.items():
            if name.startswith(scopes):
                peaks[name] = float(np.maximum(peak, peaks.get(name, 0)))
    return peaks


def _dense(linear: Linear, rows: slice) -> Array:
    return linear.integers[rows] * linear.scales[rows, None]


def _require_nearest(name: str, download: Array, linear: Linear, rows: slice) -> None:
    """Every integer is the nearest one to the download's weight."""
    integers, scales = linear.integers[rows], linear.scales[rows]
    for start in range(0, len(download), 64):
        block = slice(start, start + 64)
        steps = download[block] / scales[block, None]
        steps -= integers[block]
        if not (off := max(steps.max(), -steps.min())) <= 0.501:
            finding = (
                f"its 8-bit weights are up to {off:.1f} steps from the download's, where rounding gives 0.5"
            )
            raise verdict.failure(
                f"tensor {name}",
                finding,
                "block scales read as per-channel scales, or another tensor's weights",
            )

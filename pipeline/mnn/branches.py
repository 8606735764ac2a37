"""Run a driver that keeps the CPU model's own ops: MNN runs those, and npupack follows If, While and Plugin.

A stretch at a time over all prompts, so only one stretch's weights are in memory. MNN keeps no
history outside its LLM engine, so each prompt goes in whole.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from pipeline.graph.ir import Array
from pipeline.mnn import schema
from pipeline.mnn.configs import Configs
from pipeline.mnn.driver import Plugin
from pipeline.mnn.program import Body, Node, Program, needed, weights_of
from pipeline.mnn.records import Records
from pipeline.mnn.schema import ATTENTIONS, OpType
from pipeline.mnn.simulate import Call, DriverFault, Feeds, RunPlugin, causal_mask
from pipeline.mnn.wheel import Section, Value

T = TypeVar("T")
Values = dict[str, Value]
# Takes an If op of the main graph and each prompt's inputs to it, and gives each prompt's outputs.
RunIf = Callable[[Node, list[list[Value]]], list[list[Value]]]
CallPlugin = Callable[[Plugin, Feeds], Feeds]

# MNN holds a matrix twice in float32 while it loads, so npupack multiplies by a larger one itself.
LARGE_MATRIX = 100_000_000
FOLLOWED = (OpType.IF, OpType.WHILE, OpType.PLUGIN)


def engine_feeds(configs: Configs, embeddings: Array, first_position: int = 0, logits: int = 1) -> Values:
    """What MNN's engine gives a graph for a whole prompt. `logits` counts the last rows that are wanted."""
    rows, hidden = embeddings.shape
    mask, positions = causal_mask(rows), np.arange(first_position, first_position + rows, dtype=np.int32)
    if configs.get("attention_type") == "mix":
        outside = np.tri(rows, k=-configs.get("sliding_window", 0), dtype=bool)
        mask = np.stack([mask, np.where(outside, np.finfo(np.float32).min, mask)])
    feeds = {
        "input_ids": embeddings[:, None],
        "attention_mask": mask,
        "position_ids": np.tile(
            positions, (configs.get("mrope_axes", 3) if configs.get("is_mrope") else 1, 1)
        ),
        "logits_index": np.array([-logits], np.int32),
        # What a vision half adds to some layers, which is nothing for text.
        "deepstack_embeds": np.zeros((3, rows, hidden), np.float32),
    }
    return {name: Value(array) for name, array in feeds.items()}


class Simulation:
    """`weights` is the CPU model's weight file, and `work` a folder for scratch files."""

    def __init__(self, program: Program, weights: Path, work: Path) -> None:
        self.program, self.weights, self.work = program, weights, work
        self._sections: dict[Node, Section] = {}

    def drive(self, prompts: Sequence[Values], run_plugin: RunPlugin, outputs: Sequence[str]) -> list[Feeds]:
        """Each prompt's outputs, with every If deciding for itself."""

        def run_if(node: Node, given: list[list[Value]]) -> list[list[Value]]:
            return self.branches(node, [(is_true(each[0]), each) for each in given], run_plugin)

        return self.run(prompts, run_if, outputs)

    def run(self, prompts: Sequence[Values], run_if: RunIf, outputs: Sequence[str]) -> list[Feeds]:
        """The main graph, from whichever of its tensors the prompts hold."""
        nodes = needed(
            [n for n in self.program.main.nodes if prompts[0].keys().isdisjoint(n.outputs)], outputs
        )
        values = list(prompts)
        for group, later in _groups(nodes, outputs):
            node = group[0]
            if node.kind in FOLLOWED or weights_of(node) > LARGE_MATRIX:
                given = [_pick(known, node.inputs) for known in values]
                results = run_if(node, given) if node.kind in FOLLOWED else self._project(node, given)
                found = [dict(zip(node.outputs, each, strict=True)) for each in results]
            else:
                found = [self._section(group, later, known) for known in values]
            values = [
                {n: v for n, v in (a | b).items() if n in later} for a, b in zip(values, found, strict=True)
            ]
            # Those with weights or a history go. The rest serve again, since stretches share subgraphs.
            self._sections = {
                first: section
                for first, section in self._sections.items()
                if first is not node and not any(map(weights_of, section.nodes))
            }
        return [{name: known[name].array for name in outputs} for known in values]

    def branches(
        self, node: Node, choices: Sequence[tuple[bool, Sequence[Value]]], run_plugin: RunPlugin
    ) -> list[list[Value]]:
        """An If op's outputs for each choice of a branch and of inputs.

        A first pass collects the calls to the NPU, so that `run_plugin` gets them all at once.
        """
        calls: dict[bytes, Call] = {}
        plugins: list[Plugin] = []

        def collect(plugin: Plugin, feeds: Feeds) -> Feeds:
            dims = [dim for values in feeds.values() for dim in values.shape]
            if dims not in plugin.input_dims:
                raise DriverFault(f"it has no graph in {plugin.path} for the input shapes {dims}")
            plugins.append(plugin)
            is_real = np.any([values.any(axis=1) for values in feeds.values()], axis=0)
            calls[_digest(feeds)] = Call(feeds, 0, len(np.trim_zeros(is_real, "b")))
            shapes = plugin.output_shapes[plugin.input_dims.index(dims)]
            return {n: np.zeros(shape, np.float32) for n, shape in zip(plugin.outputs, shapes, strict=True)}

        results: list[list[Value] | None] = []
        for then, given in choices:
            before = len(plugins)
            outputs = self._branch(node, then, given, collect)
            results.append(outputs if len(plugins) == before else None)
        if any(plugin != plugins[0] for plugin in plugins):
            raise DriverFault(f"its op {node.name} calls more than one binary")
        answers = dict(zip(calls, run_plugin(plugins[0], list(calls.values())), strict=True)) if calls else {}
        return [
            done or self._branch(node, then, given, lambda _, feeds: answers[_digest(feeds)])
            for done, (then, given) in zip(results, choices, strict=True)
        ]

    def body_of(self, node: Node, then: bool) -> tuple[Body, list[int]]:
        """One branch of an If op, and which of the op's inputs each of its own is."""
        places = {name: at for at, aliases in enumerate(node.params.tables(2)) for name in aliases.texts(0)}
        body = self._subgraph(node.params.text(0 if then else 1))
        return body, _pick(places, body.inputs)

    def _subgraph(self, name: str) -> Body:
        return _pick(self.program.subgraphs, [name])[0]

    def _branch(self, node: Node, then: bool, given: Sequence[Value], call: CallPlugin) -> list[Value]:
        body, places = self.body_of(node, then)
        return self._body(body, [given[at] for at in places], call)

    def _body(self, body: Body, given: Sequence[Value], call: CallPlugin) -> list[Value]:
        known = dict(zip(body.inputs, given, strict=True))
        for group, later in _groups(body.nodes, body.outputs):
            if (node := group[0]).kind in FOLLOWED:
                results = self._follow(node, _pick(known, node.inputs), call)
                known |= zip(node.outputs, results, strict=True)
            else:
                known |= self._section(group, later, known)
        return _pick(known, body.outputs)

    def _follow(self, node: Node, given: list[Value], call: CallPlugin) -> list[Value]:
        if node.kind == OpType.IF:
            return self._branch(node, is_true(given[0]), given, call)
        if node.kind == OpType.PLUGIN:
            plugin = Plugin.read(node)
            outputs = call(
                plugin, {name: value.array for name, value in zip(plugin.inputs, given, strict=True)}
            )
            return [Value(outputs[name]) for name in plugin.outputs]
        # A While's body takes the step, a condition and what it carries. Its other results are stacked.
        (count, goes_on, *carried), spans = given, []
        for step in range(count.array.item()):
            if is_true(goes_on):
                inputs = [Value(np.array(step, np.int32)), given[1], *carried]
                goes_on, *results = self._body(self._subgraph(node.params.text(1)), inputs, call)
                carried = results[: len(carried)]
                spans.append([value.array for value in results[len(carried) :]])
        return [*carried, *(Value(np.stack(arrays)) for arrays in zip(*spans, strict=True))]

    def _section(self, nodes: Sequence[Node], later: set[str], known: Values) -> Values:
        if nodes[0] not in self._sections:
            outputs = [name for node in nodes for name in node.outputs if name in later]
            self._sections[nodes[0]] = Section(nodes, outputs, self.weights, self.work)
        section = self._sections[nodes[0]]
        return section(dict(zip(section.inputs, _pick(known, section.inputs), strict=True)))

    def _project(self, node: Node, given: list[list[Value]]) -> list[list[Value]]:
        matrix = Records(self.weights).linear(node.name, node.params)
        inputs = [each[0].array.reshape(-1, matrix.columns) for each in given]
        rows = np.vstack(inputs)
        result = np.empty((len(rows), matrix.rows), np.float32)
        for columns, weights in matrix.blocks():
            result[:, columns] = rows @ weights.T
        result += 0 if matrix.bias is None else matrix.bias
        pieces = np.split(result, np.cumsum(list(map(len, inputs)))[:-1])
        return [[Value(piece[..., None, None], schema.PACKED)] for piece in pieces]


def is_true(condition: Value) -> bool:
    return bool(condition.array.ravel()[0] > 0)


def _groups(nodes: Sequence[Node], outputs: Sequence[str]) -> list[tuple[list[Node], set[str]]]:
    """Runs of ops for MNN, and single ops that are not, each with the tensors that are needed after it."""
    runs: list[list[Node]] = []
    is_open = False
    for node in (each for each in nodes if each.kind != OpType.INPUT):
        is_single = node.kind in FOLLOWED or weights_of(node) > LARGE_MATRIX
        if is_single or not is_open:
            runs.append([])
        runs[-1].append(node)
        # A run ends with attention, so that a graph with no If is also loaded a layer at a time.
        is_open = not is_single and node.kind not in ATTENTIONS
    groups, later = [], set(outputs)
    for run in reversed(runs):
        groups.append((run, later))
        later = later | {name for node in run for name in node.inputs}
    return groups[::-1]


def _pick(known: Mapping[str, T], names: Sequence[str]) -> list[T]:
    if missing := [name for name in names if name not in known]:
        raise DriverFault(f"nothing in it gives {missing[0]}")
    return [known[name] for name in names]


def _digest(feeds: Feeds) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for values in feeds.values():
        digest.update(np.ascontiguousarray(values).data)
    return digest.digest()

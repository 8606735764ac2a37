"""Cut a CPU model's graph into stretches for the NPU, and the ops that stay on the CPU between them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.layouts.dropin import steps
from pipeline.layouts.dropin.steps import TokenStep
from pipeline.layouts.dropin.translate import PROBED_ROWS, Rows, Translator, rows_of
from pipeline.mnn.branches import engine_feeds
from pipeline.mnn.configs import Configs
from pipeline.mnn.program import Body, Node, Program, blob, needed, new_node, unfused
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import OpType
from pipeline.mnn.wheel import Probed, probe

# These read only their input's shape.
MEASURING = (OpType.SHAPE, OpType.RANK, OpType.SIZE)
# The types of the fused ops that MNN has added since the pinned `mnn` package. It guesses their shapes.
NEWER_OPS = range(OpType.FUSED_LINEAR, OpType.EXTRA)


@dataclass(frozen=True)
class Stretch:
    """`body` has the CPU model's own ops, and `steps` compute the same from `feeds`, some of its inputs.

    `results` says which step or input gives each output.
    """

    body: Body
    steps: Sequence[TokenStep]
    feeds: Sequence[str]
    results: Mapping[str, str]

    @property
    def weights(self) -> int:
        return sum(step.size for step in self.steps)

    @property
    def produced(self) -> list[str]:
        """The results that come from the NPU."""
        return [name for name in dict.fromkeys(self.results.values()) if name not in self.body.inputs]


@dataclass(frozen=True)
class Cut:
    """`pieces` come in the order they run. `tensors` describes those that enter or leave a stretch."""

    program: Program
    pieces: Sequence[Stretch | list[Node]]
    tensors: Mapping[str, Probed]
    rows: Mapping[str, Rows]

    @property
    def stretches(self) -> list[Stretch]:
        return [piece for piece in self.pieces if isinstance(piece, Stretch)]


class Cutter:
    """An op is fixed if it depends on nothing but constants and shapes, and flowing otherwise.

    Flowing ops are dealt out. Fixed ones are copied to wherever they are needed, since MNN
    plans its memory anew for every token if a size comes out of an If.
    """

    def __init__(self, program: Program, head: Node, configs: Configs, records: Records, work: Path) -> None:
        self.program, self.head = program, head
        self.nodes = needed(program.main.nodes, program.main.outputs)
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        # For each tensor of a fixed op, the flowing tensors whose shapes decide it.
        self.measured: dict[str, list[str]] = {}
        self.flowing = []
        for node in self.nodes:
            is_fixed = node.kind in MEASURING or all(name in self.measured for name in node.inputs)
            if is_fixed and node.kind != OpType.INPUT:
                self.measured |= dict.fromkeys(node.outputs, self._needs(node))
            else:
                self.flowing.append(node)

        read = {name for node in self.flowing for name in node.inputs if name in self.measured}
        runnable = [
            _whole(member, records) for node in needed(self.nodes, head.inputs) for member in unfused(node)
        ]
        hidden = configs.get("hidden_size")
        feeds = (engine_feeds(configs, np.zeros((rows, hidden), np.float32)) for rows in PROBED_ROWS)
        shapes = [{name: value.array.shape for name, value in each.items()} for each in feeds]
        self.tensors, other = probes = probe(Body(runnable, [], head.inputs), shapes, read, work)
        self.rows = rows_of(probes)
        constants = {
            name: tensor.values
            for name, tensor in self.tensors.items()
            if tensor.values is not None
            and name in other
            and np.array_equal(tensor.values, np.asarray(other[name].values))
        }
        self.translator = Translator(self.rows, constants, records)
        self._require_known(runnable)

    def _require_known(self, nodes: Iterable[Node]) -> None:
        """The check runs every op in the `mnn` package, so that must know them all."""
        head_only = {"logits_index"}
        for node in nodes:
            if not head_only.isdisjoint(node.inputs):
                head_only.update(node.outputs)
            elif node.outputs[0] not in self.tensors or node.kind in NEWER_OPS:
                raise Unsupported(f"the mnn package cannot run its op {node.name} (type {node.kind})")

    def _needs(self, node: Node) -> list[str]:
        """The flowing tensors that an op reads, or whose shapes it depends on."""
        return list(dict.fromkeys(n for name in node.inputs for n in self.measured.get(name, [name])))

    def cut(self) -> Cut:
        translated = {
            node: found
            for node in self.flowing
            if node.kind != OpType.INPUT
            and node is not self.head
            and (found := self.translator.translate(node))
        }
        on_npu = self._worth_moving(translated)
        groups: dict[int, list[Node]] = defaultdict(list)
        for node, turn in self._turns(on_npu).items():
            groups[turn].append(node)
        # The CPU keeps a group that has no weights, and runs it with its neighbours.
        merged: list[tuple[bool, list[Node]]] = []
        for _, nodes in sorted(groups.items()):
            moves = any(step.weights for node in nodes for step in on_npu.get(node, []))
            if moves or not merged or merged[-1][0]:
                merged.append((moves, []))
            merged[-1][1].extend(nodes)

        pieces: list[Stretch | list[Node]] = []
        read_later = set(self.program.main.outputs)
        needed_later = set(read_later)
        for number, (moves, nodes) in reversed(list(enumerate(merged))):
            complete = self._with_fixed(nodes, number)
            pieces.append(
                self._stretch(complete, nodes, on_npu, needed_later, read_later) if moves else complete
            )
            read_later.update(name for node in nodes for name in node.inputs)
            needed_later.update(name for node in nodes for name in self._needs(node))
        return Cut(self.program, pieces[::-1], self.tensors, self.rows)

    def _worth_moving(self, translated: Mapping[Node, list[TokenStep]]) -> dict[Node, list[TokenStep]]:
        """Projections, what leads up to them, and the sums and changes of layout that follow them.

        Other work before attention, such as rotary, would add to the NPU's time and take no weight off the
        CPU.
        """
        chosen, wanted = set(), set[str]()
        for node in reversed(list(translated)):
            if any(step.weights for step in translated[node]) or not wanted.isdisjoint(node.outputs):
                chosen.add(node)
                wanted.update(node.inputs)
        for node, found in translated.items():
            follows = all(self.producers[name] in chosen for name in node.inputs if name not in self.measured)
            if follows and all(step.kind in (steps.VIEW, steps.ADD) for step in found):
                chosen.add(node)
        return {node: found for node, found in translated.items() if node in chosen}

    def _turns(self, on_npu: Mapping[Node, list[TokenStep]]) -> dict[Node, int]:
        """The earliest turn in which each op can run.

        The CPU has the even turns, and the NPU the odd ones.
        """
        turns: dict[Node, int] = {}
        for node in self.flowing:
            earliest = max((turns[self.producers[name]] for name in self._needs(node)), default=0)
            turns[node] = earliest + (earliest % 2 != (node in on_npu))
        return turns

    def _with_fixed(self, nodes: Sequence[Node], number: int) -> list[Node]:
        """These flowing ops, each after its own group's copies of the fixed ops that it needs."""
        result: list[Node] = []
        copied: set[Node] = set()

        def renamed(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(f"{name}@{number}" if name in self.measured else name for name in names)

        def add(node: Node) -> None:
            for name in node.inputs:
                if name in self.measured and self.producers[name] not in copied:
                    copied.add(self.producers[name])
                    add(self.producers[name])
            result.append(replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs)))

        for node in nodes:
            add(node)
        return result

    def _stretch(
        self,
        complete: Sequence[Node],
        nodes: Sequence[Node],
        on_npu: Mapping[Node, list[TokenStep]],
        needed_later: set[str],
        read_later: set[str],
    ) -> Stretch:
        made = [name for node in nodes for name in node.outputs]
        inputs = list(dict.fromkeys(name for node in nodes for name in self._needs(node) if name not in made))
        outputs = [name for name in made if name in needed_later]
        # An output whose shape alone is read later can be any other tensor of its width.
        by_width = {self.rows[name].width: name for name in outputs if name in read_later}
        same_as = {n: n if n in read_later else by_width.get(self.rows[n].width, n) for n in outputs}
        kept, computed = steps.simplified((step for node in nodes for step in on_npu[node]), same_as.values())
        results = {name: computed[same_as[name]] for name in outputs}
        feeds = [name for name in inputs if any(name in step.inputs for step in kept)]
        return Stretch(Body(complete, inputs, outputs), kept, feeds, results)


def _whole(node: Node, records: Records) -> Node:
    """A constant with its values inside it, if they lie in the weight file."""
    if node.kind != OpType.CONST or not len(node.params.array(9, "<i8")):
        return node
    return new_node(OpType.CONST, [], node.outputs, blob(records.constant(node.params)))

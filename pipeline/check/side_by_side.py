"""A dropin pack and its CPU model side by side: the pack reads a prompt, and the CPU the reply."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pipeline.check import verdict
from pipeline.check.layout import Replies
from pipeline.check.measures import kl_divergence
from pipeline.files.atomic import scratch
from pipeline.graph.interpreter import interpret
from pipeline.graph.ir import Array, Graph
from pipeline.jobs.workers import Workers, time_limit
from pipeline.layouts.dropin.driver import fewest_rows
from pipeline.layouts.dropin.model import LOGITS
from pipeline.mnn.branches import RunIf, Simulation, engine_feeds
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.program import Body, Node, Program, for_wheel
from pipeline.mnn.rewrite import stored_constant
from pipeline.mnn.runtime import open_llm
from pipeline.mnn.schema import OpType
from pipeline.mnn.simulate import Call, Feeds, call_plugin
from pipeline.mnn.wheel import Value
from pipeline.settings import Limits
from pipeline.spec import PackSpec

# MNN's engine writes a larger model's replies as a phone does, with its weights left as they are stored.
FLOAT32_WEIGHTS = 700_000_000


def _token_axis(value: Value) -> int:
    return next(axis for axis, size in enumerate(value.array.shape) if size > 1)


def tokens_of(value: Value, count: int, chosen: Array | slice) -> Value:
    """Some tokens of a tensor that holds `count`, one after another along its first size above 1."""
    shape = list(value.array.shape)
    shape[_token_axis(value)] = -1
    return replace(value, array=value.array.reshape(count, -1)[chosen].reshape(shape))


def followed_by(first: Value, second: Value) -> Value:
    axis = min(_token_axis(first), _token_axis(second))
    return replace(first, array=np.concatenate([first.array, second.array], axis))


def both_logits(
    spec: PackSpec, simulation: Simulation, tokens: list[int], rows: int, run_if: RunIf
) -> list[Array]:
    """For the last `rows` tokens of two runs, which differ only in what `run_if` makes of them."""
    last: list[dict[str, Value]] = []

    def remember(node: Node, given: list[list[Value]]) -> list[list[Value]]:
        results = run_if(node, given)
        last[:] = [dict(zip(node.outputs, each, strict=True)) for each in results]
        return results

    feeds = engine_feeds(spec.configs, spec.model.embed(tokens), logits=rows)
    answers = [answer[LOGITS] for answer in simulation.run([feeds, feeds], remember, [LOGITS])]
    if answers[0].size < rows * spec.model.vocabulary:
        # The oldest exporters give logits for the last token alone.
        singles = [
            {name: tokens_of(value, len(tokens), slice(row, row + 1)) for name, value in outputs.items()}
            for outputs in last
            for row in range(len(tokens) - rows, len(tokens))
        ]
        answers = np.split(
            np.stack([answer[LOGITS] for answer in simulation.run(singles, run_if, [LOGITS])]), 2
        )
    return [logits.reshape(-1, spec.model.vocabulary)[-rows:] for logits in answers]


def greedy_replies(
    spec: PackSpec, driver: Driver, limits: Limits, prompt: list[int], count: int, work: Path
) -> Replies:
    """MNN's engine writes both.

    For the pack's, it gets a driver whose NPU branches repeat the host's results.
    """
    alone = _reply(spec, spec.configs.path("llm_model").read_bytes(), prompt, count, work)
    weights = shutil.copyfile(spec.configs.path("llm_weight"), work / "repeated.weight")
    with weights.open("ab") as file:
        recording = _Recording(spec, driver, limits, len(prompt), count, file, work)
        found, wanted = both_logits(spec, recording.simulation, prompt + alone[:-1], count, recording.run_if)
    with_pack = _reply(spec, recording.graph(), prompt, count, work, llm_weight=f"../{weights.name}")
    same = found.argmax(1) == wanted.argmax(1)
    return Replies(alone, with_pack, kl_divergence(found, wanted).tolist(), same.tolist(), recording.clipped)


class _Recording:
    """Runs the NPU branches on a prompt, and appends what the CPU needs of their results to a weight file."""

    def __init__(
        self,
        spec: PackSpec,
        driver: Driver,
        limits: Limits,
        prompt: int,
        reply: int,
        file: BinaryIO,
        work: Path,
    ) -> None:
        self.clipped = Counter[str]()
        self.spec, self.limits, self.prompt, self.count, self.file = (
            spec,
            limits,
            prompt,
            prompt + reply - 1,
            file,
        )
        self.program = Program.read(driver.content)
        self.simulation = Simulation(self.program, spec.configs.path("llm_weight"), work)
        self.read = {
            name for node in self.program.main.nodes if node.kind != OpType.IF for name in node.inputs
        }
        self.repeats: dict[str, Body] = {}

    def run_if(self, node: Node, given: list[list[Value]]) -> list[list[Value]]:
        (condition, *mixed), alone = given
        prompt, reply = (
            [condition, *(tokens_of(value, self.count, rows) for value in mixed)]
            for rows in (slice(self.prompt), slice(self.prompt, None))
        )
        on_npu = self.prompt >= fewest_rows(self.spec.settings.chunks)
        choices = [(on_npu, prompt), (False, reply), (False, alone)]
        read, replied, on_its_own = self.simulation.branches(node, choices, self._run_plugin)
        nodes = [
            each
            for name, value in zip(node.outputs, read, strict=True)
            for each in stored_constant(
                name, value if name in self.read else Value(np.zeros(1, np.float32)), self.file
            )
        ]
        self.repeats[node.params.text(0)] = Body(nodes, [], node.outputs)
        return [list(map(followed_by, read, replied)), on_its_own]

    def _run_plugin(self, plugin: Plugin, calls: list[Call]) -> list[Feeds]:
        part = self.spec.part_at(plugin.path)

        def execute(graph: Graph, call: Call) -> Feeds:
            run = interpret(graph, call.feeds)
            verdict.require_headroom(part.label, [run.peaks], self.limits)
            self.clipped.update(run.clipped)
            return run.outputs

        return call_plugin(plugin, part.encode().graphs, calls, execute)

    def graph(self) -> bytes:
        return replace(self.program, subgraphs={**self.program.subgraphs, **self.repeats}).write()


def _reply(
    spec: PackSpec, graph: bytes, prompt: list[int], count: int, work: Path, **changes: Any
) -> list[int]:
    def write(folder: Path) -> list[int]:
        memory = "high" if spec.model.layer_weights < FLOAT32_WEIGHTS else "low"
        llm, tokens = open_llm(spec.configs, for_wheel(graph), folder, memory=memory, **changes), list[int]()
        for _ in range(count):
            logits = np.array(llm.forward(tokens[-1:] or prompt).read())
            tokens.append(int(logits.ravel()[-spec.model.vocabulary :].argmax()))
        return tokens

    with scratch(work) as folder:
        return Workers("fork").run("MNN's CPU runtime", write, folder, time_limit=time_limit())
